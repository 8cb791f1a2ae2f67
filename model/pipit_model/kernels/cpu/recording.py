"""Kernel calls that can be played again without the Python between them."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

import torch
from torch import Tensor

# An output is overwritten after so many more calls, which keeps the few buffers in the cache.
# A recording refuses a call that would read one later than that.
_OUTPUT_LIFETIME = 8


class SharedOutputs:
    """A `new_output` for recordings that are never played at the same time."""

    def __init__(self, most_rows: int) -> None:
        self._most_rows = most_rows
        self._buffers: dict[tuple[int, int], Tensor] = {}

    def __call__(self, call: int, rows: int, width: int) -> Tensor:
        place = call % _OUTPUT_LIFETIME, width
        if place not in self._buffers:
            self._buffers[place] = torch.empty(self._most_rows, width, dtype=torch.float32)
        return self._buffers[place][:rows]


@dataclass
class Recording:
    """Kernel calls, bound to their tensors. Playing them again reads what those hold by then."""

    new_output: Callable[[int, int, int], Tensor]  # from the call's number, its rows and its width
    calls: list[Callable[[], None]] = field(default_factory=list)
    _latest: dict[int, Tensor] = field(default_factory=dict)  # the outputs, by their address

    def output(self, rows: int, width: int) -> Tensor:
        out = self.new_output(len(self.calls), rows, width)
        self._latest[out.data_ptr()] = out
        return out

    def add(self, call: Callable[[], None], tensors: Iterable[Tensor]) -> None:
        if any(self._latest.get(read.data_ptr(), read) is not read for read in tensors):
            raise RuntimeError(f"call {len(self.calls)} reads an output whose memory was reused")
        self.calls.append(call)

    def play(self) -> None:
        for call in self.calls:
            call()
