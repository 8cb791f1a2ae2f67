"""Memory for weights, KV pages and kernels' outputs. Only what has been written is resident."""

import math
import mmap
from collections.abc import Sequence

import numpy as np

from pipit_model.kernels.arrays import DType, HostArray
from pipit_model.system import ask_for_huge_pages

_SLAB_BYTES = 64 << 20
_SMALL_BYTES = 256 << 10
_CACHE_LINE_BYTES, _PAGE_BYTES = 64, 4096


def aligned_empty(shape: Sequence[int], dtype: DType) -> HostArray:
    """numpy aligns only to 16 bytes, where a wider vector would straddle two cache lines."""
    memory = np.empty(math.prod(shape) * np.dtype(dtype).itemsize + _CACHE_LINE_BYTES, np.uint8)
    return np.ndarray(shape, dtype, memory, -memory.ctypes.data % _CACHE_LINE_BYTES)


class Slabs:
    """Cuts arrays from large mappings, each of which lives as long as any of its arrays.

    They are in huge pages. Small ones miss the TLB and take a fault each, which costs most of all
    in a virtual machine.
    """

    def __init__(self) -> None:
        self._rest: HostArray = np.empty(0, np.uint8)

    def empty(self, *shape: int, dtype: DType) -> HostArray:
        size = math.prod(shape) * np.dtype(dtype).itemsize
        if size < _SMALL_BYTES:
            return aligned_empty(shape, dtype)
        if size > len(self._rest):
            length = -(-size // _SLAB_BYTES) * _SLAB_BYTES
            slab = mmap.mmap(-1, length, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
            ask_for_huge_pages(slab)
            self._rest = np.frombuffer(slab, np.uint8)
        taken, self._rest = self._rest[:size], self._rest[size + -size % _PAGE_BYTES :]
        return taken.view(dtype).reshape(shape)
