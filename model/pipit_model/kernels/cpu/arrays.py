"""The C kernels' arrays, which are numpy's."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager

import numpy as np

from pipit_model.kernels.arrays import DType, HostArray, RowReduction
from pipit_model.kernels.cpu.memory import aligned_empty
from pipit_model.kernels.definitions import CPU

Convert = Callable[[HostArray, float, HostArray], None]  # csrc/convert.h

_SHORTEST_LENGTH = 1e-12  # as in torch's `normalize`, so that zeros stay zeros


class NumpyArrays:
    device = CPU
    out_of_memory: type[Exception] = MemoryError

    def __init__(self, convert: Convert) -> None:
        self._convert = convert

    def computing(self) -> AbstractContextManager[object]:
        return np.errstate(all="ignore")

    def empty(self, shape: Sequence[int], dtype: DType) -> HostArray:
        return aligned_empty(shape, dtype)

    def arange(self, count: int) -> HostArray:
        return np.arange(count, dtype=np.int32)

    def from_host(self, values: HostArray, dtype: DType = None) -> HostArray:
        out = aligned_empty(values.shape, values.dtype if dtype is None else dtype)
        if values.dtype != out.dtype and 2 in (values.itemsize, out.itemsize):
            source = values.astype(np.float32) if values.dtype == np.float64 else values
            self._convert(source.ravel(), 1, out.ravel())
        else:
            out[...] = values
        return out

    def to_host(self, x: HostArray) -> HostArray:
        return x

    def write(self, target: HostArray, values: Sequence[float]) -> None:
        target[:] = values

    def astype(self, x: HostArray, dtype: DType) -> HostArray:
        return x if x.dtype == dtype else self.from_host(x, dtype)

    def contiguous(self, x: HostArray) -> HostArray:
        return x if x.flags.c_contiguous else self.from_host(x)

    def concatenate(self, parts: Sequence[HostArray], axis: int = 0) -> HostArray:
        shape = list(parts[0].shape)
        shape[axis] = sum(part.shape[axis] for part in parts)
        return np.concatenate(parts, axis, out=aligned_empty(shape, parts[0].dtype))

    def take_rows(self, x: HostArray, rows: HostArray) -> HostArray:
        return x.take(rows, axis=0)

    def searchsorted(self, ascending: HostArray, values: HostArray) -> HostArray:
        return ascending.searchsorted(values, side="right")

    def pool_rows(
        self, x: HostArray, firsts: HostArray, ends: HostArray, reduce: RowReduction
    ) -> HostArray:
        # One sequence at a time, since `reduceat` would add its rows in another order.
        fold = np.maximum.reduce if reduce == "max" else np.add.reduce
        pooled = np.zeros((len(firsts), x.shape[1]), x.dtype)
        for row, first, end in zip(pooled, firsts.tolist(), ends.tolist(), strict=True):
            if first < end:
                fold(x[first:end], axis=0, out=row)
        return pooled

    def normalize_rows(self, x: HostArray) -> HostArray:
        lengths = np.sqrt(np.square(x, dtype=np.float64).sum(1, keepdims=True))
        normalized: HostArray = x / np.maximum(lengths, _SHORTEST_LENGTH)
        return normalized.astype(np.float32)
