"""Replays small decode steps on the CPU, as graphs do on a GPU.

Each matrix pushes the interpreter out of the cache, so the Python between two kernels runs
several times slower than it would alone. For one stream that is a seventh of the step.
"""

from collections.abc import Callable
from typing import cast

import numpy as np
import torch

from pipit_model.decoders.decoder import Decoder
from pipit_model.kernels.batch import Adapters, Batch
from pipit_model.kernels.cpu.backend import CpuKernels
from pipit_model.kernels.cpu.packing import PackedMatrix
from pipit_model.kernels.cpu.recording import Recording, SharedOutputs
from pipit_model.kernels.definitions import pages_for
from pipit_model.kernels.sampling_state import Draws
from pipit_server.engine import host
from pipit_server.engine.decoder.engine import Drawn
from pipit_server.engine.decoder.scheduler import Plan
from pipit_server.engine.limits import EngineLimits
from pipit_server.engine.runners.eager import Runner
from pipit_server.engine.runners.flat_step import flatten

_MOST_TOKENS = 16  # beyond this, the arithmetic dwarfs the Python


class ReplayRunner(Runner):
    """A result is valid until the next launch, so this cannot overlap steps."""

    def __init__(self, decoder: Decoder[PackedMatrix], limits: EngineLimits, drawable: int) -> None:
        super().__init__(decoder, limits, drawable)
        host.keep_freed_blocks()
        self._kernels = cast(CpuKernels, decoder.kernels)
        self._history = self.state.tokens.numpy()
        # Every recording reads these, and writes the same outputs.
        self._by_token = np.zeros((6, _MOST_TOKENS), np.int32)
        self._query_start = np.zeros(_MOST_TOKENS + 1, np.int32)
        self._kv_len = np.zeros(_MOST_TOKENS, np.int32)
        self._block_table = np.zeros((_MOST_TOKENS, pages_for(limits.context_length)), np.int32)
        self._outputs = SharedOutputs(_MOST_TOKENS)
        self._recordings: dict[tuple[int, int], tuple[Recording, Drawn]] = {}

    def launch(self, plan: Plan) -> Callable[[], Drawn]:
        shape = sum(chunk.end - chunk.start for chunk in plan.chunks), len(plan.chunks)
        tokens, sequences = shape
        if tokens > _MOST_TOKENS or any(
            len(draws) != end - start or sequence.constraint
            for sequence, start, end, draws, _ in plan.chunks
        ):
            return super().launch(plan)
        self._write_state(plan)
        step = flatten(plan.chunks)
        ids = self._history[step.token_rows, step.places]
        by_token = (
            ids,
            step.models,
            step.positions,
            step.slots,
            step.draw_rows,
            step.draw_positions,
        )
        self._by_token[:, :tokens] = by_token
        self._query_start[: sequences + 1] = step.query_start
        self._kv_len[:sequences] = step.kv_len
        self._block_table[:sequences, : step.block_table.shape[1]] = step.block_table
        if shape not in self._recordings:
            self._recordings[shape] = self._record(tokens, sequences)
        recording, drawn = self._recordings[shape]
        recording.play()
        return lambda: drawn

    def _record(self, tokens: int, sequences: int) -> tuple[Recording, Drawn]:
        ids, models, positions, slots, rows, draw_positions = torch.from_numpy(
            self._by_token[:, :tokens]
        )
        batch = Batch(
            positions,
            slots,
            torch.from_numpy(self._query_start[: sequences + 1]),
            torch.from_numpy(self._kv_len[:sequences]),
            torch.from_numpy(self._block_table[:sequences]),
            sample_at=torch.arange(tokens, dtype=torch.int32),
            max_query_len=tokens,
            adapters=Adapters(models, ()),  # the C kernels look for themselves
        )
        recording = Recording(self._outputs)
        with self._kernels.recording(recording):
            states = self.decoder.forward(ids, batch, self.cache)
            out = self._draw(states, Draws(rows, draw_positions))
        columns = (out.tokens, out.logprobs, out.top_ids, out.top_logprobs)
        return recording, Drawn(*(column.numpy() for column in columns))
