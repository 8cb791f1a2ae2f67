"""The kernel interface on top of the C extension."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils.dlpack import to_dlpack  # type: ignore[attr-defined]

from pipit_model.batch import Batch
from pipit_model.kernels.cpu import _native
from pipit_model.kernels.interface import Norm, Rotary
from pipit_model.kv_cache import KVPages
from pipit_model.sampling_state import Draws, Samples, SamplingState
from pipit_model.spec import PAGE_TOKENS, Activation, pages_for

Capsule = Any  # a DLPack view, which keeps its tensor alive

# As in csrc/kernels.h.
_GROUP = 64
_ACTIVATIONS: dict[Activation | None, int] = {
    None: 0,
    "gelu_tanh": 1,
    "gelu": 2,
    "relu": 3,
    "silu": 4,
}


@dataclass(frozen=True)
class PackedMatrix:
    weights: Capsule  # [groups, inputs, _GROUP]
    bias: Capsule | None  # [outputs] float32
    inputs: int
    outputs: int


@dataclass(frozen=True)
class _Pages(KVPages):
    stored_keys: Capsule  # [pages, kv_heads, head_dim, PAGE_TOKENS]
    stored_values: Capsule  # [pages, kv_heads, PAGE_TOKENS, padded head_dim]


def variants() -> list[str]:
    """The instruction sets that this processor can run, fastest first."""
    return _native.variants()


class CpuKernels:
    device = torch.device("cpu")
    deterministic = True

    def __init__(self, dtype: torch.dtype, threads: int, variant: str) -> None:
        self.name, self.dtype = f"c-{variant}", dtype
        self._on = (variants().index(variant), threads)

    def pack(self, weight: Tensor, bias: Tensor | None) -> PackedMatrix:
        outputs, inputs = weight.shape
        whole, rest = divmod(outputs, _GROUP)
        packed = torch.empty(whole + bool(rest), inputs, _GROUP, dtype=self.dtype)
        packed[:whole] = weight[: whole * _GROUP].unflatten(0, (whole, _GROUP)).mT
        if rest:
            packed[whole] = 0
            packed[whole, :, :rest] = weight[whole * _GROUP :].T
        own_bias = None if bias is None else bias.to(torch.float32, copy=True)
        return PackedMatrix(to_dlpack(packed), _optional(own_bias), inputs, outputs)

    def new_pages(self, pages: int, kv_heads: int, head_dim: int) -> KVPages:
        padded = pages_for(head_dim) * PAGE_TOKENS
        keys = torch.empty(pages, kv_heads, head_dim, PAGE_TOKENS, dtype=self.dtype)
        values = torch.empty(pages, kv_heads, PAGE_TOKENS, padded, dtype=self.dtype)
        return _Pages(keys.mT, values[..., :head_dim], to_dlpack(keys), to_dlpack(values))

    def embed(self, table: PackedMatrix, ids: Tensor, residual: Tensor | None = None) -> Tensor:
        out = torch.empty(ids.shape[0], table.inputs, dtype=torch.float32)
        _native.embed(
            *self._on,
            to_dlpack(ids),
            table.weights,
            table.outputs,
            _optional(residual),
            to_dlpack(out),
        )
        return out

    def linear(
        self,
        x: Tensor,
        layer: PackedMatrix,
        *,
        activation: Activation | None = None,
        gate: PackedMatrix | None = None,
        residual: Tensor | None = None,
    ) -> Tensor:
        factor = None
        if gate is not None:
            factor, activation = self.linear(x, gate, activation=activation), None
        out = x.new_empty(x.shape[0], layer.outputs)
        _native.linear(
            *self._on,
            to_dlpack(x),
            layer.weights,
            layer.outputs,
            layer.bias,
            _ACTIVATIONS[activation],
            _optional(factor),
            _optional(residual),
            to_dlpack(out),
        )
        return out

    def norm(self, x: Tensor, norm: Norm) -> Tensor:
        out = torch.empty_like(x)
        _native.norm(*self._on, to_dlpack(x), _norm_params(norm), to_dlpack(out))
        return out

    def rotate_and_store(
        self, qkv: Tensor, pages: KVPages, batch: Batch, rotary: Rotary | None
    ) -> Tensor:
        _, kv_heads, _, head_dim = pages.keys.shape
        queries = qkv.new_empty(qkv.shape[0], qkv.shape[1] - 2 * kv_heads * head_dim)
        _native.store(
            *self._on,
            to_dlpack(qkv),
            *_stored(pages),
            to_dlpack(batch.positions),
            to_dlpack(batch.slots),
            to_dlpack(rotary.cos) if rotary else None,
            to_dlpack(rotary.sin) if rotary else None,
            _norm_params(rotary.query_norm) if rotary and rotary.query_norm else None,
            _norm_params(rotary.key_norm) if rotary and rotary.key_norm else None,
            to_dlpack(queries),
        )
        return queries

    def attention(self, queries: Tensor, pages: KVPages, batch: Batch, scale: float) -> Tensor:
        out = torch.empty_like(queries)
        _native.attention(
            *self._on,
            to_dlpack(queries),
            *_stored(pages),
            to_dlpack(batch.query_start),
            to_dlpack(batch.kv_len),
            to_dlpack(batch.block_table),
            scale,
            to_dlpack(out),
        )
        return out

    def sample(self, logits: Tensor, state: SamplingState, draws: Draws) -> Samples:
        out = Samples.empty(logits.shape[0], self.device)
        tensors = (
            *(logits, draws.rows, draws.positions, draws.masks),
            *(state.tokens, state.reals, state.wholes, state.bias_ids, state.bias_values),
            *(out.tokens, out.logprobs, out.top_ids, out.top_logprobs),
        )
        _native.sample(*self._on, state.drawable, *map(_optional, tensors))
        return out


def _optional(tensor: Tensor | None) -> Capsule | None:
    return None if tensor is None else to_dlpack(tensor)


def _norm_params(norm: Norm) -> tuple[bool, Capsule, Capsule | None, float]:
    return norm.kind == "layer", to_dlpack(norm.weight), _optional(norm.bias), norm.epsilon


def _stored(pages: KVPages) -> tuple[Capsule, Capsule]:
    if not isinstance(pages, _Pages):
        raise TypeError("these pages belong to another backend")
    return pages.stored_keys, pages.stored_values
