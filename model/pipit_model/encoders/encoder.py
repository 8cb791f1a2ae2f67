"""The forward pass of a transformer encoder, over whole sequences without padding."""

import math
from dataclasses import dataclass
from typing import Any, Generic, cast

import torch
from torch import Tensor

from pipit_model.checkpoint.parts import Part
from pipit_model.checkpoint.weights import copy_to, load_norm, rotary_tables
from pipit_model.encoders.layout import EncoderBlock, EncoderLayout
from pipit_model.kernels.batch import Sequences
from pipit_model.kernels.cpu.recording import Recording, SharedOutputs
from pipit_model.kernels.interface import Kernels, Norm, Packed, Rotary, SelfAttention
from pipit_model.kernels.stages import Stages, finished

# Python would take a third of a pass over so few tokens, so its kernel calls are recorded.
_REPLAYED_TOKENS = 32


@dataclass(frozen=True)
class _LoadedBlock(Generic[Packed]):
    qkv: Packed
    attention: SelfAttention
    attention_out: Packed
    attention_norm: Norm | None
    ffn_gate: Packed | None
    ffn_up: Packed
    ffn_down: Packed
    ffn_norm: Norm | None


class EncoderBlocks(Generic[Packed]):
    """A pass pauses after each half block of `stage_tokens` rows, however long a sequence is."""

    def __init__(self, layout: EncoderLayout, kernels: Kernels[Packed], stage_tokens: int) -> None:
        self._layout, self._kernels, self._stage_tokens = layout, kernels, stage_tokens
        context, table = layout.context_length, layout.distance_bias
        self._bias = copy_to(kernels, _by_distance(table.read()[0], context)) if table else None
        self._rotaries = {
            rotation: Rotary(*rotary_tables(kernels, rotation, context)) if rotation else None
            for rotation in {block.rotation for block in layout.blocks}
        }
        self._first_norm, self._final_norm = map(self._load, (layout.first_norm, layout.final_norm))
        self._blocks = list(map(self._block, layout.blocks))
        self._outputs = SharedOutputs(_REPLAYED_TOKENS)
        self._embeddings = torch.empty(_REPLAYED_TOKENS, layout.width)
        self._recordings: dict[tuple[int, int], tuple[Recording, Tensor, Tensor]] = {}

    def forward(self, x: Tensor, sequences: Sequences) -> Stages[Tensor]:
        """From embeddings [T, width] to states of the same shape, valid until the next pass."""
        shape, kernels = (len(x), len(sequences.starts)), cast(Any, self._kernels)
        if kernels.replay != "recordings" or len(x) > min(_REPLAYED_TOKENS, self._stage_tokens):
            return (yield from self._compute(x, sequences))
        x = self._embeddings[: len(x)].copy_(x)
        if shape not in self._recordings:
            recording, starts = Recording(self._outputs), sequences.starts.clone()
            with kernels.recording(recording):
                states = finished(self._compute(x, Sequences(starts)))
            self._recordings[shape] = recording, starts, states
        recording, starts, states = self._recordings[shape]
        starts.copy_(sequences.starts)
        recording.play()
        return states

    def _compute(self, x: Tensor, sequences: Sequences) -> Stages[Tensor]:
        kernels, activation, count = self._kernels, self._layout.activation, len(x)
        size = math.ceil(count / math.ceil(count / self._stage_tokens))
        spans = [range(first, min(first + size, count)) for first in range(0, count, size)]
        pieces = [self._norm(x[rows.start : rows.stop], self._first_norm) for rows in spans]
        for block in self._blocks:
            projected = []
            for x in pieces:
                projected.append(kernels.linear(self._before(x, block.attention_norm), block.qkv))
                yield
            qkv = _joined(projected)  # [T, 3 * width]
            for at, rows in enumerate(spans):
                mixed = kernels.self_attention(qkv, sequences, rows, block.attention)
                x = kernels.linear(mixed, block.attention_out, residual=pieces[at])
                x = self._after(x, block.attention_norm)
                yield
                normed, gate = self._before(x, block.ffn_norm), block.ffn_gate
                wide = kernels.linear(normed, block.ffn_up, activation=activation, gate=gate)
                x = kernels.linear(wide, block.ffn_down, residual=x)
                pieces[at] = self._after(x, block.ffn_norm)
                yield
        return _joined([self._norm(x, self._final_norm) for x in pieces])

    def _before(self, x: Tensor, norm: Norm | None) -> Tensor:
        return x if self._layout.norms_after else self._norm(x, norm)

    def _after(self, x: Tensor, norm: Norm | None) -> Tensor:
        return self._norm(x, norm) if self._layout.norms_after else x

    def _norm(self, x: Tensor, norm: Norm | None) -> Tensor:
        return x if norm is None else self._kernels.norm(x, norm)

    def _load(self, part: Part | None) -> Norm | None:
        return load_norm(self._kernels, part, "layer", self._layout.norm_epsilon) if part else None

    def _block(self, block: EncoderBlock) -> _LoadedBlock[Packed]:
        layout, pack = self._layout, self._kernels.pack
        scale = (layout.width // layout.heads) ** -0.5
        reach = layout.context_length if block.reach is None else block.reach
        rotary = self._rotaries[block.rotation]
        return _LoadedBlock(
            qkv=pack(*block.qkv.read()),
            attention=SelfAttention(layout.heads, scale, reach, rotary, self._bias),
            attention_out=pack(*block.attention_out.read()),
            attention_norm=self._load(block.attention_norm),
            ffn_gate=pack(*block.ffn_gate.read()) if block.ffn_gate else None,
            ffn_up=pack(*block.ffn_up.read()),
            ffn_down=pack(*block.ffn_down.read()),
            ffn_norm=self._load(block.ffn_norm),
        )


def _joined(pieces: list[Tensor]) -> Tensor:
    return pieces[0] if len(pieces) == 1 else torch.cat(pieces)


def _by_distance(table: Tensor, context: int) -> Tensor:
    """MPNet's [32, heads] as [heads, 2 * context - 1]. The last 16 are for keys after the query."""

    def bucket(distance: int) -> int:
        # Each distance under 8 has a bucket. Beyond that, one begins where the square doubles.
        far = abs(distance)
        return (far if far < 8 else min((far * far).bit_length() + 1, 15)) + 16 * (distance > 0)

    return table[[bucket(distance) for distance in range(1 - context, context)]].T.contiguous()
