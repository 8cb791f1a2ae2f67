"""Runs plans on the model. It owns the KV memory and the sampling state."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pipit_model.decoders.decoder import Decoder
from pipit_model.kernels.batch import Adapters, Batch
from pipit_model.kernels.sampling import MAX_LOGPROBS
from pipit_model.kernels.sampling_state import Draws, Samples, SamplingState
from pipit_server.engine.decoder.engine import Drawn
from pipit_server.engine.decoder.scheduler import Plan
from pipit_server.engine.limits import EngineLimits
from pipit_server.engine.runners.flat_step import Ints, build_masks, flatten
from pipit_server.engine.runners.window_tables import WindowTables

# Logits exist for this many draws at a time, which bounds the memory of scoring a long prompt.
_DRAWS_AT_ONCE = 96


class Runner:
    """Calls the kernels one by one, from Python."""

    def __init__(self, decoder: Decoder[Any], limits: EngineLimits, drawable: int) -> None:
        self.decoder, self.drawable = decoder, drawable
        self.device = decoder.kernels.device
        self._windows, window_pages = None, limits.window.pages if limits.window else None
        if window_pages:
            rows, context = limits.max_running, limits.context_length
            self._windows = WindowTables(rows, context, window_pages - 1, self.device)
        self.cache = decoder.new_cache(
            limits.pages, window_pages, limits.max_running + limits.snapshots
        )
        self.state = SamplingState(limits.max_running, limits.context_length, drawable, self.device)

    @torch.inference_mode()
    def launch(self, plan: Plan) -> Callable[[], Drawn]:
        self._write_state(plan)
        step, masks = flatten(plan.chunks), build_masks(plan.chunks, self.drawable)
        tensors = [torch.from_numpy(array).to(self.device) for array in step]
        allowed = None if masks is None else torch.from_numpy(masks).to(self.device)
        results = self._compute(tensors, allowed, step.max_query_len, self._adapters_in(plan))
        return lambda: unpack_samples(results.cpu().numpy())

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
        self, step: list[Tensor], masks: Tensor | None, longest: int, present: tuple[int, ...]
    ) -> Tensor:
        """Gives packed samples. `step` is a `FlatStep`, and `longest` its `max_query_len`."""
        token_rows, places, *_, draw_rows, draw_positions = step
        states = self._forward(token_rows, places, batch_of(step, longest, present or None))
        parts = []
        for first in range(0, max(len(states), 1), _DRAWS_AT_ONCE):
            part = slice(first, first + _DRAWS_AT_ONCE)
            allowed = None if masks is None else masks[part]
            draws = Draws(draw_rows[part], draw_positions[part], allowed)
            parts.append(pack_samples(self.decoder.draw(states[part], self.state, draws)))
        return torch.cat(parts)

    def _forward(self, token_rows: Tensor, places: Tensor, batch: Batch) -> Tensor:
        if self._windows:
            starts, width = batch.query_start, batch.block_table.shape[1]
            batch = batch.with_window_pages(*self._windows.find(token_rows, places, starts, width))
        return self.decoder.forward(self.state.tokens[token_rows, places], batch, self.cache)


def batch_of(step: list[Tensor], max_query_len: int, present: tuple[int, ...] | None) -> Batch:
    """`step` is a `FlatStep` as tensors. `present` names its adapters, or is None to apply none."""
    models, positions, slots, starts, kv_len, block_table, sample_at, recurrence = step[2:-2]
    adapters = None if present is None else Adapters(models, present)
    return Batch(
        positions,
        slots,
        starts,
        kv_len,
        block_table,
        sample_at,
        max_query_len,
        adapters,
        recurrence,
    )


def pack_samples(samples: Samples, out: Tensor | None = None) -> Tensor:
    """[S, 2 + 2 * MAX_LOGPROBS] int32, so that one copy brings it all to the host."""
    logprobs, top_logprobs = (t.view(torch.int32) for t in (samples.logprobs, samples.top_logprobs))
    columns = [samples.tokens[:, None], logprobs[:, None], samples.top_ids, top_logprobs]
    return torch.cat(columns, dim=1, out=out)


def unpack_samples(words: Ints) -> Drawn:
    reals = words.view(np.float32)
    return Drawn(words[:, 0], reals[:, 1], words[:, 2:-MAX_LOGPROBS], reals[:, -MAX_LOGPROBS:])
