"""Replays small decode steps on the CPU, as graphs do on a GPU.

Each weight matrix pushes the interpreter out of the processor's cache, so the Python between two
kernels runs several times slower than it would alone. For one stream that is a seventh of the step.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from pipit_model.decoders.decoder import Decoder
from pipit_model.kernels.definitions import RECURRENCE_COLUMNS, pages_for
from pipit_model.kernels.recording import Recording, SharedOutputs
from pipit_model.kernels.sampling_state import Draws
from pipit_server.engine import host
from pipit_server.engine.decoder.engine import Drawn
from pipit_server.engine.decoder.scheduler import Plan
from pipit_server.engine.limits import EngineLimits
from pipit_server.engine.runners.eager import Runner
from pipit_server.engine.runners.flat_step import FlatStep, build_masks, flatten

_MOST_TOKENS = 16  # beyond this, the arithmetic dwarfs the Python


class ReplayRunner(Runner):
    """A result is valid until the next launch, so this cannot overlap steps."""

    def __init__(self, decoder: Decoder[Any], limits: EngineLimits, drawable: int) -> None:
        super().__init__(decoder, limits, drawable)
        host.keep_freed_blocks()
        # Every recording reads its step from these arrays, and writes the same outputs.
        table = np.zeros((_MOST_TOKENS, pages_for(limits.context_length)), np.int32)
        recurrence = np.zeros((_MOST_TOKENS, RECURRENCE_COLUMNS), np.int32)
        columns = np.zeros((len(FlatStep._fields), _MOST_TOKENS + 1), np.int32)
        self._inputs = FlatStep(*columns)._replace(block_table=table, recurrence=recurrence)
        self._token_ids = np.zeros(_MOST_TOKENS, np.int32)
        self._masks = np.zeros((_MOST_TOKENS, -(-drawable // 32)), np.int32)
        self._window_slots = np.zeros(_MOST_TOKENS, np.int32)
        self._window_table = np.zeros_like(table)
        self._outputs = SharedOutputs(self.kernels, _MOST_TOKENS)
        self._recordings: dict[tuple[int, int, bool], tuple[Recording, Drawn]] = {}

    def launch(self, plan: Plan) -> Callable[[], Drawn]:
        tokens = sum(chunk.end - chunk.start for chunk in plan.chunks)
        if tokens > _MOST_TOKENS or sum(len(chunk.draws) for chunk in plan.chunks) < tokens:
            return super().launch(plan)
        self._write_state(plan)
        step, masks = flatten(plan.chunks), build_masks(plan.chunks, self.drawable)
        shape = tokens, len(plan.chunks), masks is not None
        if masks is not None:
            self._masks[:tokens] = masks
        self._token_ids[:tokens] = self.state.tokens[step.token_rows, step.places]
        for buffer, array in zip(self._inputs, step, strict=True):
            buffer[tuple(map(slice, array.shape))] = array
        if self._windows:
            sequences, width = step.block_table.shape
            found = self._windows.find(step.token_rows, step.places, step.query_start, width)
            self._window_slots[:tokens], self._window_table[:sequences, :width] = found
        if shape not in self._recordings:
            self._recordings[shape] = self._record(step, has_masks=masks is not None)
        recording, drawn = self._recordings[shape]
        recording.play()
        return lambda: drawn

    def _record(self, step: FlatStep, *, has_masks: bool) -> tuple[Recording, Drawn]:
        inputs = FlatStep._make(a[: len(b)] for a, b in zip(self._inputs, step, strict=True))
        ids = self._token_ids[: len(step.places)]
        masks = self._masks[: len(ids)] if has_masks else None
        draws = Draws(inputs.draw_rows, inputs.draw_positions, masks)
        recording = Recording(self._outputs)
        # The C kernels find out for themselves which adapters are present.
        batch = inputs.batch(len(ids), adapters=())
        if self._windows:
            table = self._window_table[: len(step.kv_len)]
            batch = batch.with_window_pages(self._window_slots[: len(ids)], table)
        with self.kernels.recording(recording):
            states = self.decoder.forward(ids, batch, self.cache)
            out = self.decoder.draw(states, self.state, draws)
        return recording, Drawn(out.tokens, out.logprobs, out.top_ids, out.top_logprobs)
