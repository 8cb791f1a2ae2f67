"""Replays an encoder's pass over a few tokens, of which Python would take a third."""

import torch
from torch import Tensor

from pipit_model.encoders.encoder import EncoderBlocks
from pipit_model.encoders.layout import EncoderLayout
from pipit_model.kernels.batch import Sequences
from pipit_model.kernels.cpu.backend import CpuKernels
from pipit_model.kernels.cpu.packing import PackedMatrix
from pipit_model.kernels.cpu.recording import Recording, SharedOutputs
from pipit_model.kernels.stages import Stages, finished

_MOST_TOKENS = 32


class ReplayedEncoder(EncoderBlocks[PackedMatrix]):
    """The states of a few tokens are valid until the next pass."""

    _kernels: CpuKernels

    def __init__(self, layout: EncoderLayout, kernels: CpuKernels, stage_tokens: int) -> None:
        super().__init__(layout, kernels, stage_tokens)
        self._outputs = SharedOutputs(_MOST_TOKENS)
        self._x = torch.empty(_MOST_TOKENS, layout.width)
        self._recordings: dict[tuple[int, int], tuple[Recording, Tensor, Tensor, Tensor]] = {}

    def forward(self, x: Tensor, sequences: Sequences) -> Stages[Tensor]:
        shape = tokens, _ = x.shape[0], sequences.starts.shape[0]
        if tokens > min(_MOST_TOKENS, self._stage_tokens):
            return (yield from super().forward(x, sequences))
        if shape not in self._recordings:
            recording, own_x, starts = (
                Recording(self._outputs),
                self._x[:tokens],
                sequences.starts.clone(),
            )
            with self._kernels.recording(recording):
                states = finished(super().forward(own_x, Sequences(starts)))
            self._recordings[shape] = recording, own_x, starts, states
        recording, own_x, starts, states = self._recordings[shape]
        own_x.copy_(x)
        starts.copy_(sequences.starts)
        recording.play()
        return states
