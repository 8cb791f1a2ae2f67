"""The kernels in plain torch: the specification of every backend, and the fallback."""

from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from pipit_model.kernels import reference_sampling, torch_ops
from pipit_model.kernels.arrays import HostArray
from pipit_model.kernels.batch import Adapters, Batch, Sequences
from pipit_model.kernels.definitions import PAGE_TOKENS, Activation, Device
from pipit_model.kernels.formats import ORDINARY, Role, WeightFormat
from pipit_model.kernels.interface import LowRank, Mixture, Norm, Replay, Rotary, SelfAttention
from pipit_model.kernels.recording import Recording
from pipit_model.kernels.sampling_state import Draws, Samples, SamplingState
from pipit_model.kernels.torch_arrays import TorchArrays, as_tensor, torch_dtype
from pipit_model.kernels.torch_attention import Group, KVPages, attend, plan
from pipit_model.kernels.torch_ops import turned
from pipit_model.kernels.torch_pictures import TorchPictures
from pipit_model.kernels.torch_quantise import quantise
from pipit_model.kernels.torch_recurrence import TorchRecurrence
from pipit_model.kernels.torch_self_attention import fused_self_attention


@dataclass(frozen=True)
class TorchMatrix:
    weight: Tensor  # [out, in] in the backend's `product_dtype`, rounded to its format
    bias: Tensor | None  # [out] float32
    keeps_sums: bool = False  # whether cuBLAS hands over its float32 sums unrounded
    changes: dict[int, tuple[Tensor, Tensor]] = field(default_factory=dict)  # adapters' `LowRank`

    def product(self, x: Tensor) -> Tensor:
        narrow = x.to(self.weight.dtype)
        if self.keeps_sums:
            y = torch.mm(narrow, self.weight.T, out_dtype=torch.float32)
        else:
            y = torch.mm(narrow, self.weight.T).float()
        return y if self.bias is None else y.add_(self.bias)

    def __call__(self, x: Tensor, adapters: Adapters | None) -> Tensor:
        """Every row goes through each adapter, since picking rows would wait for a GPU."""
        y = self.product(x)
        for adapter in adapters.present if adapters else ():
            if adapters and (change := self.changes.get(adapter)):
                down, up = change
                changed = torch.addmm(y, x.float() @ down.T, up.T)
                y = torch.where(adapters.by_row[:, None] == adapter, changed, y)
        return y


def shares_of(x: Tensor, mixture: Mixture) -> Tensor:
    """[T, experts]: how much each expert counts for each row, and 0 if it was not chosen."""
    # In float64, so that torch's order of summation, which depends on T, does not show.
    odds = (x.double() @ mixture.router.double().T).softmax(1)
    best, chosen = odds.topk(mixture.spec.chosen)
    if mixture.spec.renormalises:
        best = best / best.sum(1, keepdim=True)
    return torch.zeros_like(odds).scatter(1, chosen, best).float()


class ReferenceKernels(TorchArrays, TorchPictures, TorchRecurrence):
    """The GPU backends derive from it, and some pack a matrix as another type."""

    name = "reference"
    deterministic = False  # torch picks its order of summation by the batch's shape
    compiles_on_demand = needs_warm_up = False
    replay: Replay = None  # torch's operations wait for the device, so they cannot be captured
    pace = 1
    product_dtype, keeps_sums = torch.float32, False

    def __init__(self, device: Device, weights: WeightFormat) -> None:
        super().__init__(device)
        self.dtype = torch_dtype(weights.dtype)  # of the KV cache
        self.weights = weights.with_cache(weights.floats, attention_bits=0)
        self._planned: dict[int | None, tuple[Batch, list[Group]]] = {}  # by window

    def recording(self, recording: Recording) -> AbstractContextManager[None]:
        raise NotImplementedError("torch's operations cannot be recorded")

    def rounded(self, weight: Tensor, role: Role = ORDINARY) -> Tensor:
        """Integers are for checking a GPU, which neither rotates them nor heeds their role."""
        bits = self.weights.bits
        return quantise(weight, bits).restored() if bits else weight.to(self.dtype)

    def pack(self, weight: HostArray, bias: HostArray | None, role: Role = ORDINARY) -> Any:
        held = self.rounded(as_tensor(weight), role)
        return TorchMatrix(
            self.empty(weight.shape, self.product_dtype).copy_(held),
            None if bias is None else self.from_host(bias, np.float32),
            self.keeps_sums,
        )

    def adapt(self, layer: Any, adapter: int, change: LowRank | None) -> None:
        if change is None:
            layer.changes.pop(adapter, None)
        else:
            layer.changes[adapter] = self.from_host(change.down), self.from_host(change.up)

    def new_cache(self, layers: int, pages: int, kv_heads: int, head_dim: int) -> list[KVPages]:
        shape, dtype = (2, pages, kv_heads, PAGE_TOKENS, head_dim), self.dtype
        return [
            KVPages(*torch.empty(shape, dtype=dtype, device=self.device)) for _ in range(layers)
        ]

    def embed(self, table: Any, ids: Tensor, residual: Tensor | None = None) -> Tensor:
        rows: Tensor = table.weight[ids].float()
        return rows if residual is None else rows + residual

    def linear(
        self,
        x: Tensor,
        layer: Any,
        *,
        activation: Activation | None = None,
        gate: Any = None,
        factor: Tensor | None = None,
        residual: Tensor | None = None,
        adapters: Adapters | None = None,
    ) -> Tensor:
        if gate is not None:
            factor = self.linear(x, gate, activation=activation, adapters=adapters)
            activation = None
        y = torch_ops.ACTIVATIONS[activation](layer(x, adapters))
        y = y if factor is None else y * factor
        return y if residual is None else y + residual

    def mix_experts(self, x: Tensor, mixture: Mixture, residual: Tensor | None = None) -> Tensor:
        """It waits for the device once, to learn how many rows each expert has."""
        shares = shares_of(x, mixture).T  # [experts, T]
        rows_by_expert = shares.nonzero()[:, 1].split(shares.count_nonzero(1).tolist())
        out = torch.zeros_like(x, dtype=torch.float32)
        for rows, share, (gate_up, down) in zip(
            rows_by_expert, shares, mixture.matrices, strict=True
        ):
            if len(rows):
                gate, up = self.linear(x[rows], gate_up).chunk(2, 1)
                wide = torch_ops.ACTIVATIONS[mixture.spec.activation](gate) * up
                out.index_add_(0, rows, self.linear(wide, down) * share[rows, None])
        return out if residual is None else out + residual

    def norm(self, x: Tensor, norm: Norm) -> Tensor:
        x, shape = x.float(), x.shape[-1:]
        if norm.kind == "layer":
            return functional.layer_norm(x, shape, norm.weight, norm.bias, norm.epsilon)
        y = functional.rms_norm(x, shape, norm.weight, norm.epsilon)
        return y if norm.bias is None else y + norm.bias

    def scale(self, x: Tensor, factor: float, residual: Tensor | None = None) -> Tensor:
        return x.float() * factor if residual is None else torch.add(residual, x, alpha=factor)

    def rotate_and_store(
        self, qkv: Tensor, pages: KVPages, batch: Batch, rotary: Rotary | None
    ) -> Tensor:
        _, kv_heads, _, head_dim = pages.keys.shape
        all_heads = qkv.unflatten(1, (-1, head_dim))  # [T, heads + 2 * kv_heads, head_dim]
        queries, keys, values = all_heads.tensor_split([-2 * kv_heads, -kv_heads], dim=1)
        if rotary is not None:
            queries = self._rotate(queries, batch.positions, rotary, rotary.query_norm)
            keys = self._rotate(keys, batch.positions, rotary, rotary.key_norm)
            values = self.norm(values, rotary.value_norm) if rotary.value_norm else values
        page, offset = batch.slots // PAGE_TOKENS, batch.slots % PAGE_TOKENS
        pages.keys[page, :, offset] = keys.to(self.dtype)
        pages.values[page, :, offset] = values.to(self.dtype)
        return torch.flatten(queries, 1).contiguous()

    def _rotate(self, x: Tensor, positions: Tensor, rotary: Rotary, norm: Norm | None) -> Tensor:
        return turned(x if norm is None else self.norm(x, norm), positions, rotary)

    def rotate_queries(
        self, queries: Tensor, head_dim: int, positions: Tensor, rotary: Rotary
    ) -> Tensor:
        heads = queries.unflatten(1, (-1, head_dim))
        return self._rotate(heads, positions, rotary, rotary.query_norm).flatten(1)

    def attention(
        self, queries: Tensor, pages: KVPages, batch: Batch, scale: float, window: int | None = None
    ) -> Tensor:
        planned_for, groups = self._planned.get(window, (None, []))
        if planned_for is not batch:  # every layer of a kind needs the same
            groups = plan(batch, window, pages.keys[0].numel())
            self._planned[window] = batch, groups
        return attend(queries.to(self.product_dtype), pages, groups, scale, window)

    def self_attention(
        self, qkv: Tensor, sequences: Sequences, rows: range, how: SelfAttention
    ) -> Tensor:
        mixed = fused_self_attention(qkv.to(self.product_dtype), sequences, how)
        return mixed[rows.start : rows.stop]

    def logits(self, x: Tensor, head: Any, cap: float | None) -> Tensor:
        products = self.linear(x, head)
        return products if cap is None else products.tanh() * cap

    def sample(self, logits: Tensor, state: SamplingState, draws: Draws) -> Samples:
        return reference_sampling.sample(logits, state, draws)

    def draw(
        self, x: Tensor, head: Any, state: SamplingState, draws: Draws, cap: float | None = None
    ) -> Samples:
        return self.sample(self.logits(x, head, cap), state, draws)


class TorchKernels(ReferenceKernels):
    """For a GPU on which the Triton kernels cannot run.

    The residual stream and the logits are float32. Whatever feeds a product is in `dtype`.
    """

    name = "torch"
    needs_warm_up = True
    scan_tokens = 64

    def __init__(self, device: Device, floats: WeightFormat) -> None:
        super().__init__(device, floats)
        self.product_dtype, self.keeps_sums = self.dtype, _gives_float32(self.device, self.dtype)
        if device.type == "cuda":
            torch_ops.restrain_cudnn()


def _gives_float32(device: torch.device, dtype: torch.dtype) -> bool:
    """Since 2.8, torch can hand over cuBLAS's sums unrounded, which large logits need."""
    one = torch.ones(8, 8, dtype=dtype, device=device)
    try:
        torch.mm(one, one, out_dtype=torch.float32)
    except (RuntimeError, TypeError):
        return False
    return dtype != torch.float32
