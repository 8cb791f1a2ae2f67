"""The forward pass of a transformer encoder, over whole sequences without padding."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from pipit_model.checkpoint.parts import Part
from pipit_model.checkpoint.weights import copy_to, load_norm, rotary_tables
from pipit_model.encoders.layout import EncoderBlock, EncoderLayout
from pipit_model.kernels.arrays import Array, HostArray
from pipit_model.kernels.batch import Sequences
from pipit_model.kernels.interface import Kernels, Norm, Rotary, SelfAttention
from pipit_model.kernels.recording import Recording, SharedOutputs
from pipit_model.kernels.stages import Stages, finished
from pipit_model.weight_cache.matrices import Packing

# Python would take a third of a pass over so few tokens, so its kernel calls are recorded.
_REPLAYED_TOKENS = 32


class _RecordedPass(NamedTuple):
    recording: Recording
    starts: HostArray  # which it reads
    states: Array  # which it writes


class _LoadedBlock:
    def __init__(
        self,
        block: EncoderBlock,
        attention: SelfAttention,
        matrix: Callable[[Part], Any],
        norm: Callable[[Part | None], Norm | None],
    ) -> None:
        self.attention = attention
        self.qkv, self.attention_out = matrix(block.qkv), matrix(block.attention_out)
        self.ffn_gate = matrix(block.ffn_gate) if block.ffn_gate else None
        self.ffn_up, self.ffn_down = matrix(block.ffn_up), matrix(block.ffn_down)
        self.attention_norm, self.ffn_norm = norm(block.attention_norm), norm(block.ffn_norm)
        self.query_norm, self.key_norm = norm(block.query_norm), norm(block.key_norm)
        self.attention_out_norm = norm(block.attention_out_norm)
        self.ffn_out_norm = norm(block.ffn_out_norm)


class EncoderBlocks:
    """A pass pauses after each half block of `stage_tokens` rows, however long a sequence is."""

    def __init__(
        self, layout: EncoderLayout, kernels: Kernels[Any], stage_tokens: int, packing: Packing
    ) -> None:
        self._packing = packing
        self._layout, self._kernels, self._stage_tokens = layout, kernels, stage_tokens
        context, table = layout.context_length, layout.distance_bias
        self._bias = copy_to(kernels, _by_distance(table.read()[0], context)) if table else None
        self._rotaries = {
            rotation: Rotary(*rotary_tables(kernels, rotation, context)) if rotation else None
            for rotation in {block.rotation for block in layout.blocks}
        }
        self._first_norm, self._final_norm = map(self._load, (layout.first_norm, layout.final_norm))
        self._blocks = list(map(self._block, layout.blocks))
        # A recording holds only kernel calls, and arranging the heads moves arrays as well.
        can_replay = kernels.replay == "recordings" and not layout.blocks[0].query_norm
        self._most_replayed = min(_REPLAYED_TOKENS, stage_tokens) if can_replay else 0
        self._outputs = SharedOutputs(kernels, _REPLAYED_TOKENS)
        self._embeddings = kernels.empty((self._most_replayed, layout.width), np.float32)
        self._recordings: dict[tuple[int, int], _RecordedPass] = {}

    def forward(self, x: Array, sequences: Sequences) -> Stages[Array]:
        """From embeddings [T, width] to states of the same shape, valid until the next pass."""
        shape, kernels = (len(x), len(sequences.starts)), self._kernels
        if len(x) > self._most_replayed:
            return (yield from self._compute(x, sequences))
        embeddings = self._embeddings[: len(x)]
        embeddings[:] = x
        if shape not in self._recordings:
            recording, starts = Recording(self._outputs), sequences.starts.copy()
            with kernels.recording(recording):
                states = finished(self._compute(embeddings, Sequences(starts)))
            self._recordings[shape] = _RecordedPass(recording, starts, states)
        recording, starts, states = self._recordings[shape]
        starts[:] = sequences.starts
        recording.play()
        return states

    def _compute(self, x: Array, sequences: Sequences) -> Stages[Array]:
        kernels, activation, count = self._kernels, self._layout.activation, len(x)
        size = math.ceil(count / math.ceil(count / self._stage_tokens))
        spans = [range(first, min(first + size, count)) for first in range(0, count, size)]
        pieces = [self._norm(x[rows.start : rows.stop], self._first_norm) for rows in spans]
        for block in self._blocks:
            projected = []
            for x in pieces:
                qkv = kernels.linear(self._before(x, block.attention_norm), block.qkv)
                projected.append(self._arrange_heads(qkv, block) if block.query_norm else qkv)
                yield
            qkv = self._joined(projected)  # [T, 3 * heads * head_dim]
            for at, rows in enumerate(spans):
                mixed = kernels.self_attention(qkv, sequences, rows, block.attention)
                x = self._add(pieces[at], mixed, block.attention_out, block.attention_out_norm)
                x = self._after(x, block.attention_norm)
                yield
                normed, gate = self._before(x, block.ffn_norm), block.ffn_gate
                wide = kernels.linear(normed, block.ffn_up, activation=activation, gate=gate)
                x = self._add(x, wide, block.ffn_down, block.ffn_out_norm)
                pieces[at] = self._after(x, block.ffn_norm)
                yield
        return self._joined([self._norm(x, self._final_norm) for x in pieces])

    def _arrange_heads(self, qkv: Array, block: _LoadedBlock) -> Array:
        """Normalises the queries and keys, and gives each head its copy of a shared KV head."""
        kernels, tokens = self._kernels, len(qkv)
        heads, size = self._layout.heads, self._layout.head_dim
        kv_heads = self._layout.kv_heads or heads
        by_head = qkv.reshape(tokens, -1, size)  # [T, heads + 2 * kv_heads, head_dim]
        parts = by_head[:, :heads], by_head[:, heads:-kv_heads], by_head[:, -kv_heads:]
        arranged = kernels.empty((tokens, 3, kv_heads, heads // kv_heads, size), qkv.dtype)
        for at, norm in enumerate((block.query_norm, block.key_norm, None)):
            rows = self._norm(kernels.contiguous(parts[at]).reshape(-1, size), norm)
            arranged[:, at] = rows.reshape(tokens, kv_heads, -1, size)
        return arranged.reshape(tokens, -1)

    def _joined(self, pieces: list[Array]) -> Array:
        return pieces[0] if len(pieces) == 1 else self._kernels.concatenate(pieces)

    def _add(self, residual: Array, x: Array, matrix: Any, norm: Norm | None) -> Array:
        kernels = self._kernels
        if norm is None:
            return kernels.linear(x, matrix, residual=residual)
        return kernels.scale(kernels.norm(kernels.linear(x, matrix), norm), 1, residual)

    def _before(self, x: Array, norm: Norm | None) -> Array:
        return x if self._layout.norms_after else self._norm(x, norm)

    def _after(self, x: Array, norm: Norm | None) -> Array:
        return self._norm(x, norm) if self._layout.norms_after else x

    def _norm(self, x: Array, norm: Norm | None) -> Array:
        return x if norm is None else self._kernels.norm(x, norm)

    def _load(self, part: Part | None) -> Norm | None:
        how = self._layout.norm, self._layout.norm_epsilon, self._layout.norm_offset
        return load_norm(self._kernels, part, *how) if part else None

    def _matrix(self, part: Part) -> Any:
        return self._packing(lambda: self._kernels.pack(*part.read()))

    def _block(self, block: EncoderBlock) -> _LoadedBlock:
        layout = self._layout
        scale = layout.score_scale or layout.head_dim**-0.5
        reach = layout.context_length if block.reach is None else block.reach
        rotary = self._rotaries[block.rotation]
        attention = SelfAttention(layout.heads, scale, reach, rotary, self._bias)
        return _LoadedBlock(block, attention, self._matrix, self._load)


def _by_distance(table: HostArray, context: int) -> HostArray:
    """MPNet's [32, heads] as [heads, 2 * context - 1]. The last 16 are for keys after the query."""

    def bucket(distance: int) -> int:
        # Each distance under 8 has a bucket. Beyond that, one begins where the square doubles.
        far = abs(distance)
        return (far if far < 8 else min((far * far).bit_length() + 1, 15)) + 16 * (distance > 0)

    return table[[bucket(distance) for distance in range(1 - context, context)]].T
