"""Kernel calls that can be played again without the Python between them."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from pipit_model.kernels.arrays import Arrays, HostArray

# An output is overwritten after so many more calls, which keeps the few buffers in the cache.
# A recording refuses a call that would read one later than that.
_OUTPUT_LIFETIME = 8


class SharedOutputs:
    """A `new_output` for recordings that are never played at the same time."""

    def __init__(self, arrays: Arrays, most_rows: int) -> None:
        self._arrays, self._most_rows = arrays, most_rows
        self._buffers: dict[tuple[int, int], HostArray] = {}

    def __call__(self, call: int, rows: int, width: int) -> HostArray:
        place = call % _OUTPUT_LIFETIME, width
        if place not in self._buffers:
            self._buffers[place] = self._arrays.empty((self._most_rows, width), np.float32)
        return self._buffers[place][:rows]


@dataclass
class Recording:
    """Kernel calls, bound to their arrays. Playing them again reads what those hold by then."""

    new_output: Callable[[int, int, int], HostArray]  # from the call's number, rows and width
    calls: list[partial[None]] = field(default_factory=list)
    _latest: dict[int, HostArray] = field(default_factory=dict)  # the outputs, by their address

    def output(self, rows: int, width: int) -> HostArray:
        out = self.new_output(len(self.calls), rows, width)
        self._latest[out.ctypes.data] = out
        return out

    def add(self, call: partial[None]) -> None:
        arrays = (value for value in call.args if isinstance(value, np.ndarray))
        if any(self._latest.get(read.ctypes.data, read) is not read for read in arrays):
            raise RuntimeError(f"call {len(self.calls)} reads an output whose memory was reused")
        self.calls.append(call)

    def play(self) -> None:
        for call in self.calls:
            call()
