"""Memory for weights, KV pages and kernels' outputs. Only what has been written is resident."""

import contextlib
import math
import mmap

import numpy as np
import torch
from torch import Tensor

_SLAB_BYTES = 64 << 20
_SMALL_BYTES = 256 << 10
_ALIGNMENT = 4096
_VOCABULARY_WIDTH = 16_384  # in practice, only logits are wider


def new_output(rows: int, width: int) -> Tensor:
    """[rows, width] float32.

    Torch aligns its blocks, and glibc 2.36 will not fit one into the hole that its like has left.
    Scoring a prompt would spread its logits over several blocks, so those come from plain malloc.
    """
    if width <= _VOCABULARY_WIDTH:
        return torch.empty(rows, width, dtype=torch.float32)
    return torch.from_numpy(np.empty(rows * width, np.float32)).view(rows, width)


class Slabs:
    """Cuts tensors from large mappings, each of which lives as long as any of its tensors.

    They are in huge pages. Small ones miss the TLB and take a fault each, which costs most of all
    in a virtual machine.
    """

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
