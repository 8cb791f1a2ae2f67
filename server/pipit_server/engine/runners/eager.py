"""Runs plans on the model. It owns the KV memory and the sampling state."""

from collections.abc import Callable
from typing import Any

import numpy as np

from pipit_model.decoders.decoder import Decoder
from pipit_model.kernels.arrays import Array
from pipit_model.kernels.batch import Batch
from pipit_model.kernels.sampling_state import Draws, Samples, SamplingState
from pipit_server.engine.decoder.engine import Drawn
from pipit_server.engine.decoder.scheduler import Plan
from pipit_server.engine.limits import EngineLimits
from pipit_server.engine.runners.flat_step import FlatStep, build_masks, flatten
from pipit_server.engine.runners.window_tables import WindowTables

# Logits exist for this many draws at a time, which bounds the memory of scoring a long prompt.
_DRAWS_AT_ONCE = 96


class Runner:
    """Calls the kernels one by one, from Python."""

    def __init__(self, decoder: Decoder[Any], limits: EngineLimits, drawable: int) -> None:
        self.decoder, self.drawable = decoder, drawable
        self.kernels = kernels = decoder.kernels
        self._windows, window_pages = None, limits.window.pages if limits.window else None
        if window_pages:
            rows, context = limits.max_running, limits.context_length
            self._windows = WindowTables(rows, context, window_pages - 1, kernels)
        self.cache = decoder.new_cache(
            limits.pages, window_pages, limits.max_running + limits.snapshots
        )
        self.state = SamplingState(limits.max_running, limits.context_length, drawable, kernels)

    def launch(self, plan: Plan) -> Callable[[], Drawn]:
        kernels = self.kernels
        with kernels.computing():
            self._write_state(plan)
            step, masks = flatten(plan.chunks), build_masks(plan.chunks, self.drawable)
            sent = FlatStep._make(map(kernels.from_host, step))
            allowed = None if masks is None else kernels.from_host(masks)
            parts = self._compute(sent, allowed, step.max_query_len, self._adapters_in(plan))
        return lambda: self._read(parts)

    def _read(self, parts: list[Samples]) -> Drawn:
        columns = (
            [self.kernels.to_host(getattr(part, name)) for part in parts] for name in Drawn._fields
        )
        return Drawn._make(map(np.concatenate, columns))

    def _write_state(self, plan: Plan) -> None:
        if self._windows:
            self._windows.write(plan)
        for chunk in plan.admitted:
            sequence = chunk.sequence
            self.state.assign(
                sequence.row, sequence.request.sampling, sequence.tokens, sequence.prompt_length
            )
        for sequence, _, end, _, guesses in plan.chunks:
            if guesses:
                self.state.write_tokens(sequence.row, end - len(guesses), guesses)

    def _adapters_in(self, plan: Plan) -> tuple[int, ...]:
        if not (loaded := self.decoder.adapters):
            return ()
        return tuple(loaded & {chunk.sequence.request.model for chunk in plan.chunks})

    def _compute(
        self, step: FlatStep, masks: Array | None, max_query_len: int, adapters: tuple[int, ...]
    ) -> list[Samples]:
        """`step` and `masks` are on the device."""
        batch = step.batch(max_query_len, adapters or None)
        states = self._forward(step.token_rows, step.places, batch)
        parts = []
        for first in range(0, max(len(states), 1), _DRAWS_AT_ONCE):
            part = slice(first, first + _DRAWS_AT_ONCE)
            allowed = None if masks is None else masks[part]
            draws = Draws(step.draw_rows[part], step.draw_positions[part], allowed)
            parts.append(self.decoder.draw(states[part], self.state, draws))
        return parts

    def _forward(self, token_rows: Array, places: Array, batch: Batch) -> Array:
        if self._windows:
            starts, width = batch.query_start, batch.block_table.shape[1]
            batch = batch.with_window_pages(*self._windows.find(token_rows, places, starts, width))
        return self.decoder.forward(self.state.tokens[token_rows, places], batch, self.cache)
