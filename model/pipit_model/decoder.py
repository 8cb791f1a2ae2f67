"""The forward pass of a pre-norm transformer decoder over a paged cache."""

from dataclasses import dataclass
from typing import Generic

from torch import Tensor

from pipit_model.batch import Batch
from pipit_model.checkpoint.layout import BlockLayout, DecoderLayout, Part
from pipit_model.kernels.interface import Kernels, Norm, Packed, Rotary
from pipit_model.kv_cache import KVCache
from pipit_model.spec import DecoderSpec, LayerSpec
from pipit_model.weights import load_norm, rotary_tables


@dataclass(frozen=True)
class Block(Generic[Packed]):
    spec: LayerSpec
    attention_norm: Norm
    qkv: Packed
    rotary: Rotary | None
    attention_out: Packed
    ffn_norm: Norm
    ffn_gate: Packed | None
    ffn_up: Packed
    ffn_down: Packed


class Decoder(Generic[Packed]):
    def __init__(self, spec: DecoderSpec, layout: DecoderLayout, kernels: Kernels[Packed]) -> None:
        self.spec, self.kernels = spec, kernels
        self._tokens = self._matrix(layout.tokens)
        self._positions = self._matrix(layout.positions) if layout.positions else None
        rotations = {layer.rotary_frequencies for layer in spec.layers}
        tables = {own: rotary_tables(kernels, own, spec.context_length) for own in rotations if own}
        self._blocks = [
            self._block(layer, block, tables.get(layer.rotary_frequencies or ()))
            for layer, block in zip(spec.layers, layout.blocks, strict=True)
        ]
        self._final_norm = self._norm(layout.final_norm)
        self._head = self._matrix(layout.head) if layout.head else self._tokens

    def new_cache(self, pages: int) -> KVCache:
        spec = self.spec
        return self.kernels.new_cache(len(spec.layers), pages, spec.kv_heads, spec.head_dim)

    def forward(self, token_ids: Tensor, batch: Batch, cache: KVCache) -> Tensor:
        """Store the keys and values of token_ids [T]. Gives the states [S, width] at sample_at."""
        kernels = self.kernels
        x = kernels.embed(self._tokens, token_ids)  # [T, width]
        if self._positions is not None:
            x = kernels.embed(self._positions, batch.positions, residual=x)
        for block, pages in zip(self._blocks, cache, strict=True):
            scale, activation = block.spec.attention_scale, block.spec.activation
            qkv = kernels.linear(kernels.norm(x, block.attention_norm), block.qkv)
            queries = kernels.rotate_and_store(qkv, pages, batch, block.rotary)
            mixed = kernels.attention(queries, pages, batch, scale)  # [T, heads * head_dim]
            if block is self._blocks[-1] and len(batch.sample_at) != len(x):
                # The cache is complete, so nothing reads the other tokens from here on.
                x, mixed = x[batch.sample_at], mixed[batch.sample_at]
            x = kernels.linear(mixed, block.attention_out, residual=x)
            normed = kernels.norm(x, block.ffn_norm)
            wide = kernels.linear(normed, block.ffn_up, activation=activation, gate=block.ffn_gate)
            x = kernels.linear(wide, block.ffn_down, residual=x)
        return x

    def logits(self, states: Tensor) -> Tensor:
        """[S, width] -> [S, vocab]. Apart from `forward`, so that a caller can bound S."""
        return self.kernels.linear(self.normed(states), self._head)

    def normed(self, states: Tensor) -> Tensor:
        return self.kernels.norm(states, self._final_norm)

    def _block(
        self, spec: LayerSpec, layout: BlockLayout, turns: tuple[Tensor, Tensor] | None
    ) -> Block[Packed]:
        query_norm = self._norm(layout.query_norm) if layout.query_norm else None
        key_norm = self._norm(layout.key_norm) if layout.key_norm else None
        return Block(
            spec=spec,
            attention_norm=self._norm(layout.attention_norm),
            qkv=self._matrix(layout.qkv),
            rotary=Rotary(*turns, query_norm, key_norm) if turns else None,
            attention_out=self._matrix(layout.attention_out),
            ffn_norm=self._norm(layout.ffn_norm),
            ffn_gate=self._matrix(layout.ffn_gate) if layout.ffn_gate else None,
            ffn_up=self._matrix(layout.ffn_up),
            ffn_down=self._matrix(layout.ffn_down),
        )

    def _matrix(self, part: Part) -> Packed:
        return self.kernels.pack(*part.read())

    def _norm(self, part: Part) -> Norm:
        return load_norm(self.kernels, part, self.spec.norm, self.spec.norm_epsilon)
