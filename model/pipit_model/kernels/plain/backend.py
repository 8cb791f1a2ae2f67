"""The kernel interface on cuBLAS, cuDNN and torch's fused attention."""

from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from pipit_model.kernels import torch_ops
from pipit_model.kernels.arrays import HostArray
from pipit_model.kernels.batch import Batch, Sequences
from pipit_model.kernels.definitions import Device
from pipit_model.kernels.formats.floats import FloatFormat
from pipit_model.kernels.formats.role import ORDINARY, Role
from pipit_model.kernels.interface import SelfAttention
from pipit_model.kernels.kv_cache import KVPages
from pipit_model.kernels.plain import attention, sampling
from pipit_model.kernels.plain.self_attention import fused_self_attention
from pipit_model.kernels.reference import ReferenceKernels, TorchMatrix
from pipit_model.kernels.sampling_state import Draws, Samples, SamplingState
from pipit_model.kernels.torch_arrays import as_tensor


@dataclass(frozen=True)
class _NarrowMatrix(TorchMatrix):
    """Its weight is in the backend's dtype."""

    keeps_sums: bool = field(default=False, kw_only=True)

    def product(self, x: Tensor) -> Tensor:
        narrow = x.to(self.weight.dtype)
        if self.keeps_sums:
            y = torch.mm(narrow, self.weight.T, out_dtype=torch.float32)
        else:
            y = torch.mm(narrow, self.weight.T).float()
        return y if self.bias is None else y.add_(self.bias)


class TorchKernels(ReferenceKernels):
    """The residual stream and the logits are float32. Whatever feeds a product is in `dtype`."""

    name = "torch"
    needs_warm_up = True
    scan_tokens = 64

    def __init__(self, device: Device, weights: FloatFormat) -> None:
        super().__init__(device, weights)
        self.product_dtype, self._keeps_sums = self.dtype, _gives_float32(self.device, self.dtype)
        self._planned: dict[int | None, tuple[Batch, list[attention.Group]]] = {}  # by window
        if device.type == "cuda":
            torch_ops.restrain_cudnn()

    def pack(self, weight: HostArray, bias: HostArray | None, role: Role = ORDINARY) -> TorchMatrix:
        return _NarrowMatrix(
            self.empty(weight.shape, self.dtype).copy_(as_tensor(weight)),
            None if bias is None else self.from_host(bias, np.float32),
            keeps_sums=self._keeps_sums,
        )

    def attention(
        self, queries: Tensor, pages: KVPages, batch: Batch, scale: float, window: int | None = None
    ) -> Tensor:
        planned_for, groups = self._planned.get(window, (None, []))
        if planned_for is not batch:  # every layer of a kind needs the same
            groups = attention.plan(batch, window, pages.keys[0].numel())
            self._planned[window] = batch, groups
        return attention.attend(queries.to(self.dtype), pages, groups, scale, window)

    def self_attention(
        self, qkv: Tensor, sequences: Sequences, rows: range, how: SelfAttention
    ) -> Tensor:
        return fused_self_attention(qkv.to(self.dtype), sequences, how)[rows.start : rows.stop]

    def sample(self, logits: Tensor, state: SamplingState, draws: Draws) -> Samples:
        return sampling.sample(logits, state, draws)


def _gives_float32(device: torch.device, dtype: torch.dtype) -> bool:
    """Since 2.8, torch can hand over cuBLAS's sums unrounded, which large logits need."""
    one = torch.ones(8, 8, dtype=dtype, device=device)
    try:
        torch.mm(one, one, out_dtype=torch.float32)
    except (RuntimeError, TypeError):
        return False
    return dtype != torch.float32
