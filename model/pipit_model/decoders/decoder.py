"""The forward pass of a pre-norm transformer decoder over a paged cache."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Generic

from torch import Tensor

from pipit_model.checkpoint.lora_pairs import LowRankPairs
from pipit_model.checkpoint.parts import Part
from pipit_model.checkpoint.weights import load_norm, rotary_tables, with_progress
from pipit_model.decoders.layout import BlockLayout, DecoderLayout
from pipit_model.decoders.roles import find_roles
from pipit_model.decoders.spec import DecoderSpec, LayerSpec
from pipit_model.kernels.batch import Adapters, Batch
from pipit_model.kernels.formats.role import Role
from pipit_model.kernels.interface import Kernels, Norm, Packed, Rotary
from pipit_model.kernels.kv_cache import KVCache
from pipit_model.kernels.sampling_state import Draws, Samples, SamplingState
from pipit_model.weight_cache.matrices import Packing, pack_now


@dataclass(frozen=True)
class Block(Generic[Packed]):
    spec: LayerSpec
    attention_norm: Norm
    qkv: Packed
    rotary: Rotary | None
    attention_out: Packed
    attention_out_norm: Norm | None
    ffn_norm: Norm
    ffn_gate: Packed | None
    ffn_up: Packed
    ffn_down: Packed
    ffn_out_norm: Norm | None


class Decoder(Generic[Packed]):
    def __init__(
        self,
        spec: DecoderSpec,
        layout: DecoderLayout,
        kernels: Kernels[Packed],
        *,
        generates: bool = True,
        packing: Packing = pack_now,
    ) -> None:
        self.spec, self.kernels, self._packing = spec, kernels, packing
        self.adapters: set[int] = set()
        self._matrices: list[tuple[Part, Packed]] = []
        self._roles = find_roles(spec, layout)
        role = self._roles[head := layout.head or layout.tokens]
        self._roles[head] = (
            replace(role, is_drawn_from=True) if generates else Role(role.sensitive_outputs)
        )
        self._tokens = self._matrix(layout.tokens)
        self._positions = self._matrix(layout.positions) if layout.positions else None
        tables = {
            own: rotary_tables(kernels, own, spec.context_length, spec.short_length)
            for own in {layer.rotation for layer in spec.layers}
            if own
        }
        self._blocks = [
            self._block(layer, block, tables[layer.rotation] if layer.rotation else None)
            for layer, block in zip(with_progress(spec.layers), layout.blocks, strict=True)
        ]
        self._final_norm = self._norm(layout.final_norm)
        self._head = self._matrix(layout.head) if layout.head else self._tokens

    def add_adapter(self, number: int, pairs: LowRankPairs) -> None:
        """Safe while another thread runs steps that do not name this number."""
        changes = pairs.read([part for part, _ in self._matrices])
        try:
            for (_, matrix), change in zip(self._matrices, changes, strict=True):
                self.kernels.adapt(matrix, number, change)
        except BaseException:
            self.remove_adapter(number)
            raise
        self.adapters.add(number)

    def remove_adapter(self, number: int) -> None:
        self.adapters.discard(number)
        for _, matrix in self._matrices:
            self.kernels.adapt(matrix, number, None)

    def new_cache(self, pages: int) -> KVCache:
        spec = self.spec
        return self.kernels.new_cache(len(spec.layers), pages, spec.kv_heads, spec.head_dim)

    def forward(self, token_ids: Tensor, batch: Batch, cache: KVCache) -> Tensor:
        """Store the keys and values of token_ids [T]. Gives the states [S, width] at sample_at."""
        kernels, adapters = self.kernels, batch.adapters
        x = self._scaled(kernels.embed(self._tokens, token_ids), self.spec.embedding_scale)
        if self._positions is not None:
            x = kernels.embed(self._positions, batch.positions, residual=x)  # [T, width]
        for block, pages in zip(self._blocks, cache, strict=True):
            layer = block.spec
            normed = kernels.norm(x, block.attention_norm)
            qkv = kernels.linear(normed, block.qkv, adapters=adapters)
            queries = kernels.rotate_and_store(qkv, pages, batch, block.rotary)
            mixed = kernels.attention(queries, pages, batch, layer.attention_scale, layer.window)
            if block is self._blocks[-1] and len(batch.sample_at) != len(x):
                # The cache is complete, so nothing reads the other tokens from here on.
                x, mixed = x[batch.sample_at], mixed[batch.sample_at]
                adapters = adapters and replace(adapters, by_row=adapters.by_row[batch.sample_at])
            add = partial(self._add_branch, layer.branch_scale, adapters)
            attended = add(x, mixed, block.attention_out, block.attention_out_norm)
            normed = kernels.norm(x if layer.is_parallel else attended, block.ffn_norm)
            wide = kernels.linear(
                normed,
                block.ffn_up,
                activation=layer.activation,
                gate=block.ffn_gate,
                adapters=adapters,
            )
            x = add(attended, wide, block.ffn_down, block.ffn_out_norm)
        return x

    def logits(self, states: Tensor) -> Tensor:
        """[S, width] -> [S, vocab]"""
        return self.kernels.linear(self._head_inputs(states), self._head)

    def draw(self, states: Tensor, state: SamplingState, draws: Draws) -> Samples:
        """A token for each of states [S, width]. Apart from `forward`, so a caller can bound S."""
        return self.kernels.draw(self._head_inputs(states), self._head, state, draws)

    def _head_inputs(self, states: Tensor) -> Tensor:
        return self._scaled(self.normed(states), self.spec.logit_scale)

    def normed(self, states: Tensor) -> Tensor:
        return self.kernels.norm(states, self._final_norm)

    def _add_branch(
        self,
        scale: float,
        adapters: Adapters | None,
        stream: Tensor,
        inputs: Tensor,
        matrix: Packed,
        norm: Norm | None,
    ) -> Tensor:
        kernels = self.kernels
        if norm is None and scale == 1:
            return kernels.linear(inputs, matrix, residual=stream, adapters=adapters)
        branch = kernels.linear(inputs, matrix, adapters=adapters)
        return kernels.scale(kernels.norm(branch, norm) if norm else branch, scale, stream)

    def _scaled(self, x: Tensor, factor: float) -> Tensor:
        return x if factor == 1 else self.kernels.scale(x, factor)

    def _block(
        self, spec: LayerSpec, layout: BlockLayout, turns: tuple[Tensor, Tensor] | None
    ) -> Block[Packed]:
        def optional(part: Part | None) -> Norm | None:
            return self._norm(part) if part else None

        head_norms = optional(layout.query_norm), optional(layout.key_norm)
        return Block(
            spec=spec,
            attention_norm=self._norm(layout.attention_norm),
            qkv=self._matrix(layout.qkv),
            rotary=Rotary(*turns, *head_norms) if turns else None,
            attention_out=self._matrix(layout.attention_out),
            attention_out_norm=optional(layout.attention_out_norm),
            ffn_norm=self._norm(layout.ffn_norm),
            ffn_gate=self._matrix(layout.ffn_gate) if layout.ffn_gate else None,
            ffn_up=self._matrix(layout.ffn_up),
            ffn_down=self._matrix(layout.ffn_down),
            ffn_out_norm=optional(layout.ffn_out_norm),
        )

    def _matrix(self, part: Part) -> Packed:
        packed: Packed = self._packing(lambda: self.kernels.pack(*part.read(), self._roles[part]))
        self._matrices.append((part, packed))
        return packed

    def _norm(self, part: Part) -> Norm:
        spec = self.spec
        return load_norm(self.kernels, part, spec.norm, spec.norm_epsilon, spec.norm_offset)
