"""The arrays of every backend that runs on torch."""

from collections.abc import Sequence
from contextlib import AbstractContextManager

import ml_dtypes
import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from pipit_model.kernels.arrays import DType, HostArray, RowReduction
from pipit_model.kernels.definitions import Device


def torch_device(device: Device) -> torch.device:
    return device if isinstance(device, torch.device) else torch.device(device.type)


def torch_dtype(dtype: DType) -> torch.dtype:
    return dtype if isinstance(dtype, torch.dtype) else getattr(torch, np.dtype(dtype).name)


def as_tensor(values: HostArray) -> Tensor:
    """The same memory, on the host."""
    if values.dtype == ml_dtypes.bfloat16:  # which torch does not know in numpy's arrays
        return torch.from_numpy(values.view(np.int16)).view(torch.bfloat16)
    return torch.as_tensor(values)


class TorchArrays:
    out_of_memory: type[Exception] = torch.OutOfMemoryError

    def __init__(self, device: Device) -> None:
        self.device = torch_device(device)

    def computing(self) -> AbstractContextManager[object]:
        return torch.inference_mode()

    def empty(self, shape: Sequence[int], dtype: DType) -> Tensor:
        return torch.empty(shape, dtype=torch_dtype(dtype), device=self.device)

    def arange(self, count: int) -> Tensor:
        return torch.arange(count, dtype=torch.int32, device=self.device)

    def from_host(self, values: HostArray, dtype: DType = None) -> Tensor:
        wanted = torch_dtype(values.dtype if dtype is None else dtype)
        return as_tensor(values).to(self.device, wanted, copy=True).contiguous()

    def to_host(self, x: Tensor) -> HostArray:
        if x.dtype == torch.bfloat16:
            return np.asarray(x.cpu().view(torch.int16).numpy().view(ml_dtypes.bfloat16))
        return x.cpu().numpy()

    def write(self, target: Tensor, values: Sequence[float]) -> None:
        source = torch.tensor(values, dtype=target.dtype, pin_memory=target.is_cuda)
        target.copy_(source, non_blocking=True)

    def astype(self, x: Tensor, dtype: DType) -> Tensor:
        return x.to(torch_dtype(dtype))

    def contiguous(self, x: Tensor) -> Tensor:
        return x.contiguous()

    def concatenate(self, parts: Sequence[Tensor], axis: int = 0) -> Tensor:
        return torch.cat(list(parts), axis)

    def take_rows(self, x: Tensor, rows: Tensor) -> Tensor:
        return x.index_select(0, rows)

    def searchsorted(self, ascending: Tensor, values: Tensor) -> Tensor:
        return torch.searchsorted(ascending, values, right=True)

    def pool_rows(
        self, x: Tensor, firsts: HostArray, ends: HostArray, reduce: RowReduction
    ) -> Tensor:
        counts = ends - firsts
        offsets = counts.cumsum() - counts
        rows = np.arange(counts.sum()) + (firsts - offsets).repeat(counts)
        # A bag adds its rows in their order, so its sum does not depend on the other bags.
        return functional.embedding_bag(
            self.from_host(rows), x, self.from_host(offsets), mode=reduce
        )

    def normalize_rows(self, x: Tensor) -> Tensor:
        return functional.normalize(x.double()).float()
