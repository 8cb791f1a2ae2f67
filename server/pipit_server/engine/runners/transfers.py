"""Carries each step's input to the device and its result back, without waiting for either."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from pipit_server.engine.runners.device_queue import CudaQueue
from pipit_server.engine.runners.flat_step import Ints


@dataclass
class _Buffers:
    inputs: Tensor
    results: Tensor
    is_in_flight: bool = False


class Transfers:
    """A step is one `send` and then one `fetch`.

    The device reads and writes host memory some time after a copy was queued. So steps take turns
    with two sets of buffers, and a set is free again only once its result has been read.
    """

    def __init__(self, queue: CudaQueue) -> None:
        self._queue = queue
        self._turns = [_Buffers(queue.host_buffer(1), queue.host_buffer(1)) for _ in range(2)]

    def send(self, *parcels: tuple[Ints, Tensor]) -> None:
        """Copy each parcel's words [N] to the start of its target."""
        buffers, end = self._turns[0], 0
        if buffers.is_in_flight:
            raise RuntimeError("two steps are in flight: read the older one before launching more")
        buffers.inputs = self._with_room(buffers.inputs, sum(len(words) for words, _ in parcels))
        for words, target in parcels:
            start, end = end, end + len(words)
            buffers.inputs.numpy()[start:end] = words
            self._queue.copy(target[: len(words)], buffers.inputs[start:end])

    def fetch(self, source: Tensor) -> Callable[[], Ints]:
        """Start to copy a contiguous int32 tensor. The result waits for it and returns it."""
        buffers, count, shape = self._turns[0], source.numel(), source.shape
        self._turns.reverse()
        buffers.results, buffers.is_in_flight = self._with_room(buffers.results, count), True
        arriving = buffers.results[:count].view(shape)
        self._queue.copy(arriving, source)
        wait = self._queue.mark()

        def read() -> Ints:
            wait()
            buffers.is_in_flight = False
            words: Ints = arriving.numpy().copy()
            return words

        return read

    def _with_room(self, buffer: Tensor, words: int) -> Tensor:
        return buffer if buffer.numel() >= words else self._queue.host_buffer(2 * words)
