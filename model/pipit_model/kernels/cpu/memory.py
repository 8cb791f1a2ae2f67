"""Memory for weights and KV pages, in huge pages where the system has them.

Streaming through 4 KiB pages costs a TLB miss every few hundred nanoseconds, most of all in a
virtual machine. Pages that are never written take no memory.
"""

import contextlib
import math
import mmap

import torch
from torch import Tensor

_SLAB_BYTES = 64 << 20
_SMALL_BYTES = 256 << 10
_ALIGNMENT = 4096


class HugePages:
    """Cuts tensors from large mappings, each of which lives as long as any of its tensors."""

    def __init__(self) -> None:
        self._rest = torch.empty(0, dtype=torch.uint8)

    def empty(self, *shape: int, dtype: torch.dtype) -> Tensor:
        size = math.prod(shape) * dtype.itemsize
        if size < _SMALL_BYTES:
            return torch.empty(shape, dtype=dtype)
        if size > len(self._rest):
            length = -(-size // _SLAB_BYTES) * _SLAB_BYTES
            slab = mmap.mmap(-1, length, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
            with contextlib.suppress(AttributeError, OSError):  # only Linux takes this advice
                slab.madvise(mmap.MADV_HUGEPAGE)
            self._rest = torch.frombuffer(slab, dtype=torch.uint8)
        taken, self._rest = self._rest[:size], self._rest[size + -size % _ALIGNMENT :]
        return taken.view(dtype).view(shape)
