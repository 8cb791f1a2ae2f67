"""The kernel interface on Triton. An operation that has no Triton kernel stays the reference's."""

from dataclasses import replace

import torch
from torch import Tensor

from pipit_model.kernels import torch_ops
from pipit_model.kernels.arrays import HostArray
from pipit_model.kernels.batch import Adapters, Batch, Sequences
from pipit_model.kernels.cuda import low_rank, rowwise
from pipit_model.kernels.cuda.attention import attention
from pipit_model.kernels.cuda.draw import draw_tokens
from pipit_model.kernels.cuda.linear import linear
from pipit_model.kernels.cuda.logprobs import report_logprobs
from pipit_model.kernels.cuda.matrix import Matrix, pack
from pipit_model.kernels.cuda.scores import compute_scores
from pipit_model.kernels.cuda.self_attention import self_attention
from pipit_model.kernels.definitions import Activation, Device
from pipit_model.kernels.formats import ORDINARY, Role, WeightFormat
from pipit_model.kernels.interface import LowRank, Norm, Replay, Rotary, SelfAttention
from pipit_model.kernels.reference import ReferenceKernels
from pipit_model.kernels.sampling_state import Draws, Samples, SamplingState
from pipit_model.kernels.torch_arrays import as_tensor
from pipit_model.kernels.torch_attention import KVPages


class CudaKernels(ReferenceKernels):
    """The residual stream and the logits are float32. Whatever feeds a product is in `dtype`."""

    name = "triton"
    deterministic = True
    compiles_on_demand = needs_warm_up = True
    replay: Replay = "graphs"
    scan_tokens = 64

    def __init__(self, device: Device, weights: WeightFormat) -> None:
        if weights.bits:  # they are widened, so rotating would gain nothing
            weights = replace(weights, is_rotated=False, finer=None, attention_bits=0)
        super().__init__(device, weights)
        self.product_dtype = self.dtype
        torch_ops.restrain_cudnn()

    def pack(self, weight: HostArray, bias: HostArray | None, role: Role = ORDINARY) -> Matrix:
        host_bias = None if bias is None else as_tensor(bias)
        return pack(as_tensor(weight), host_bias, self.weights, self.device)

    def adapt(self, layer: Matrix, adapter: int, change: LowRank | None) -> None:
        if change is None:
            layer.changes.pop(adapter, None)
        else:
            layer.changes[adapter] = low_rank.pack_factors(change, self.weights.floats, self.device)

    def embed(self, table: Matrix, ids: Tensor, residual: Tensor | None = None) -> Tensor:
        return rowwise.embed(table, ids, residual)

    def linear(
        self,
        x: Tensor,
        layer: Matrix,
        *,
        activation: Activation | None = None,
        gate: Matrix | None = None,
        factor: Tensor | None = None,
        residual: Tensor | None = None,
        adapters: Adapters | None = None,
    ) -> Tensor:
        changes = None
        if adapters and (layer.changes or (gate and gate.changes)):
            change = low_rank.compute_change(x, layer, adapters)
            changes = change, low_rank.compute_change(x, gate, adapters) if gate else change
        y = linear(x, layer, activation, gate, residual, changes)
        return y if factor is None else y * factor

    def norm(self, x: Tensor, norm: Norm) -> Tensor:
        return rowwise.normalise(x, norm, self.dtype)

    def rotate_and_store(
        self, qkv: Tensor, pages: KVPages, batch: Batch, rotary: Rotary | None
    ) -> Tensor:
        if rotary and rotary.value_norm:
            _, kv_heads, _, head_dim = pages.keys.shape
            others, values = qkv.tensor_split([-kv_heads * head_dim], dim=1)
            normed = _normed_heads(values, head_dim, rotary.value_norm)
            qkv = torch.cat([others, normed.flatten(1)], dim=1)
        return rowwise.rotate_and_store(qkv, pages, batch, rotary)

    def rotate_queries(
        self, queries: Tensor, head_dim: int, positions: Tensor, rotary: Rotary
    ) -> Tensor:
        heads = _normed_heads(queries, head_dim, rotary.query_norm)
        return torch_ops.turned(heads, positions, rotary).flatten(1).to(self.dtype)

    def attention(
        self, queries: Tensor, pages: KVPages, batch: Batch, scale: float, window: int | None = None
    ) -> Tensor:
        return attention(queries, pages, batch, scale, window)

    def self_attention(
        self, qkv: Tensor, sequences: Sequences, rows: range, how: SelfAttention
    ) -> Tensor:
        return self_attention(qkv, sequences, how, self.dtype)[rows.start : rows.stop]

    def sample(self, logits: Tensor, state: SamplingState, draws: Draws) -> Samples:
        samples = Samples.empty(logits.shape[0], self)
        if logits.shape[0]:
            # Separate launches, so that every penalty has read the tokens before any is recorded.
            draw_tokens(compute_scores(logits, state, draws), state, draws, samples.tokens)
            report_logprobs(logits, state, draws, samples)
        return samples


def _normed_heads(x: Tensor, head_dim: int, norm: Norm | None) -> Tensor:
    """[T, heads * head_dim] -> [T, heads, head_dim]. Torch's own sums would depend on the batch."""
    heads: Tensor = x.unflatten(1, (-1, head_dim))
    if norm is None:
        return heads
    return rowwise.normalise(heads.flatten(0, 1).contiguous(), norm, torch.float32).view_as(heads)
