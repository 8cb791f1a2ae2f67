"""The few things that the engine asks of CUDA itself. Tests put a simulation in their place."""

import gc
from collections.abc import Callable

import torch
from torch import Tensor

from pipit_model.kernels.definitions import Device
from pipit_model.kernels.torch_arrays import torch_device

Action = Callable[[], None]


class CudaQueue:
    """The default stream, where work runs in its order and the host does not wait for it."""

    def __init__(self, device: Device) -> None:
        self._device = torch_device(device)
        self._capture_stream = torch.cuda.Stream(self._device)
        # The graphs never run at once and keep nothing between runs, so they share their memory.
        self._pool = torch.cuda.graph_pool_handle()
        gc.collect()  # destroying an old graph in the middle of a capture would spoil it

    def host_buffer(self, words: int) -> Tensor:
        """int32 memory that the device can copy to and from on its own."""
        return torch.empty(words, dtype=torch.int32, pin_memory=True)

    def copy(self, target: Tensor, source: Tensor) -> None:
        target.copy_(source, non_blocking=True)

    def mark(self) -> Action:
        """The result waits for all that has been queued so far."""
        event = torch.cuda.Event()
        event.record(torch.cuda.current_stream(self._device))
        return event.synchronize

    def capture(self, work: Action) -> Action:
        """The result queues the launches that `work` made, with the very same arguments."""
        # A model may load while another thread serves. So no `torch.cuda.graph`, which waits for
        # the whole device, and the rules of capture bind this thread alone.
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.stream(self._capture_stream):
            graph.capture_begin(pool=self._pool, capture_error_mode="thread_local")
            try:
                work()
            finally:
                graph.capture_end()
        return graph.replay
