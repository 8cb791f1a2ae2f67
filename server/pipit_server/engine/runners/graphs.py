"""Runs steps on a GPU, each as one graph with sampling inside, unless it is huge or adapted."""

import logging
from bisect import bisect_left
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pipit_model.decoders.decoder import Decoder
from pipit_model.kernels.definitions import PAGE_TOKENS, SHORT_TABLE_PAGES, pages_for
from pipit_model.kernels.sampling import MAX_LOGPROBS, SamplingParams
from pipit_model.kernels.sampling_state import Samples
from pipit_server.engine.decoder.engine import Drawn
from pipit_server.engine.decoder.scheduler import Chunk, Plan
from pipit_server.engine.limits import EngineLimits
from pipit_server.engine.runners.device_queue import Action, CudaQueue
from pipit_server.engine.runners.eager import Runner
from pipit_server.engine.runners.flat_step import FlatStep, Ints, build_masks, flatten, padding_step
from pipit_server.engine.runners.graph_inputs import DecodeLayout, PromptLayout, Spares, aligned
from pipit_server.engine.runners.transfers import Transfers

logger = logging.getLogger(__name__)

Layout = DecodeLayout | PromptLayout

_BUCKET_STEP = 32
# A step of more tokens keeps the GPU busy for as long as the host takes to launch its kernels.
_PROMPT_BUCKETS = (16, 32, 64, 128, 192, 256, 320, 384, 512, 768, 1024, 1536, 2048)
_RESULT_WORDS = 2 + 2 * MAX_LOGPROBS


def bucket_sizes(largest: int) -> list[int]:
    """The batch sizes that get a graph. A decode step is padded to the next of them."""
    sizes = [1, 2, 4, 8, 16, *range(_BUCKET_STEP, largest, _BUCKET_STEP)]
    return [size for size in sizes if size < largest] + [largest]


class GraphRunner(Runner):
    """`launch` never waits for the device, so the engine can plan the next step meanwhile."""

    def __init__(
        self, decoder: Decoder[Any], limits: EngineLimits, drawable: int, queue: CudaQueue
    ) -> None:
        self._spares = Spares(limits.max_running, limits.pages)
        with_spares = replace(limits, max_running=limits.max_running + 1, pages=limits.pages + 1)
        if window := limits.window:
            with_spares = replace(with_spares, window=replace(window, pages=window.pages + 1))
        super().__init__(decoder, with_spares, drawable)
        # Position 1 is inside this prompt, so padding draws nothing and records nothing.
        self.state.assign(self._spares.row, SamplingParams(), [0, 0], prompt_length=2)
        # By state row, so that a step need not gather them from its sequences.
        self._width = pages_for(limits.context_length)
        self._pages = np.full((with_spares.max_running, self._width), limits.pages, np.int32)
        self._shifts = np.zeros(with_spares.max_running, np.int32)

        largest = min(limits.max_running, limits.step_tokens)
        self.buckets, self._short_width = bucket_sizes(largest), min(SHORT_TABLE_PAGES, self._width)
        self._prompt_layouts = [
            PromptLayout(tokens, min(tokens - 1, largest), self._width)
            for tokens in _PROMPT_BUCKETS[: bisect_left(_PROMPT_BUCKETS, limits.step_tokens) + 1]
        ]
        layouts: list[Layout] = [
            DecodeLayout(bucket, width)
            for bucket in self.buckets
            for width in sorted({self._short_width, self._width})
        ]
        layouts += self._prompt_layouts
        self._transfers = Transfers(queue)
        self._inputs = self._device_words(max(layout.words for layout in layouts))
        self._results = self._device_words(largest * _RESULT_WORDS).view(largest, -1)
        self._counting = self.kernels.arange(largest + 1)
        # Every graph reads these masks. Only the first `_masked_rows` can forbid anything.
        self._masks = self._device_words(largest * -(-drawable // 32)).view(largest, -1).fill_(-1)
        self._masked_rows = 0
        self._warm_up_prefill(limits.step_tokens)
        self._graphs = self._capture_graphs(queue, layouts)

    @property
    def has_graphs(self) -> bool:
        return bool(self._graphs)

    def launch(self, plan: Plan) -> Callable[[], Drawn]:
        self._write_state(plan)
        for sequence, *_ in plan.unusual:
            self._pages[sequence.row, : len(sequence.pages)] = sequence.pages
            self._shifts[sequence.row] = sequence.position_shift
        read = self._launch(plan)
        return lambda: _unpack_samples(read())

    def _launch(self, plan: Plan) -> Callable[[], Ints]:
        adapters, chunks = self._adapters_in(plan), plan.chunks
        may_replay = self.has_graphs and not adapters
        is_constrained = any(chunk.sequence.constraint for chunk in plan.unusual)
        masks = build_masks(chunks, self.drawable) if is_constrained else None
        if may_replay and all(c.end - c.start == len(c.draws) == 1 for c in plan.unusual):
            return self._replay(*self._lay_out_decode(chunks), masks, len(chunks))
        step = flatten(chunks)
        for layout in self._prompt_layouts if may_replay else ():
            if layout.fits(step):
                words = layout.write(step, self._spares)
                return self._replay(layout, words, masks, len(step.sample_at))
        return self._launch_kernels(step, masks, step.max_query_len, adapters)

    def _lay_out_decode(self, chunks: list[Chunk]) -> tuple[DecodeLayout, Ints]:
        rows, places = [chunk[0].row for chunk in chunks], [chunk[1] for chunk in chunks]
        is_short = max(places) < self._short_width * PAGE_TOKENS
        bucket = self.buckets[bisect_left(self.buckets, len(chunks))]
        layout = DecodeLayout(bucket, self._short_width if is_short else self._width)
        return layout, layout.write(rows, places, self._pages, self._shifts, self._spares)

    def _replay(
        self, layout: Layout, words: Ints, masks: Ints | None, draws: int
    ) -> Callable[[], Ints]:
        parcels, masked_rows = [(words, self._inputs)], 0 if masks is None else len(masks)
        if rows := max(masked_rows, self._masked_rows):
            allowed = np.full((rows, self._masks.shape[1]), -1, np.int32)
            if masks is not None:
                allowed[:masked_rows] = masks
            parcels.append((allowed.ravel(), self._masks.view(-1)))
        self._masked_rows = masked_rows
        self._transfers.send(*parcels)
        self._graphs[layout]()
        return self._transfers.fetch(self._results[:draws])

    def _launch_kernels(
        self, step: FlatStep, masks: Ints | None, max_query_len: int, adapters: tuple[int, ...] = ()
    ) -> Callable[[], Ints]:
        tensors = self._send_arrays([*step] if masks is None else [*step, masks])
        allowed = None if masks is None else tensors.pop()
        parts = self._compute(FlatStep._make(tensors), allowed, max_query_len, adapters)
        return self._transfers.fetch(torch.cat([_pack_samples(part) for part in parts]))

    def _send_arrays(self, arrays: list[Ints]) -> list[Tensor]:
        *starts, total = accumulate((aligned(array.size) for array in arrays), initial=0)
        words, target = np.zeros(total, np.int32), self._device_words(total)
        views = []
        for start, array in zip(starts, arrays, strict=True):
            words[start : start + array.size] = array.ravel()
            views.append(target[start : start + array.size].view(array.shape))
        self._transfers.send((words, target))
        return views

    def _run_layout(self, layout: Layout) -> None:
        """What a graph holds. All that differs between its runs is in `_inputs` and `_masks`."""
        rows, places, batch, draws = layout.read(self._inputs, self._counting, self._masks)
        states = self._forward(rows, places, batch)
        samples = self.decoder.draw(states, self.state, draws)
        _pack_samples(samples, out=self._results[: layout.sequences])

    def _warm_up_prefill(self, step_tokens: int) -> None:
        """Compiles the kernels that steps outside the graphs need, so that no request waits."""
        for tokens in {min(1 << bits, step_tokens) for bits in range(step_tokens.bit_length() + 1)}:
            self._launch_kernels(padding_step(tokens, *self._spares), None, max_query_len=2)()

    def _capture_graphs(self, queue: CudaQueue, layouts: list[Layout]) -> dict[Layout, Action]:
        graphs = {}
        for layout in reversed(layouts):  # so that the others fit in the largest's memory
            if isinstance(layout, DecodeLayout):
                words = layout.write([], [], self._pages, self._shifts, self._spares)
            else:
                words = layout.write(padding_step(1, *self._spares), self._spares)
            self._transfers.send((words, self._inputs))
            self._run_layout(layout)  # compiles its kernels, which a capture must not do
            self._transfers.fetch(self._results)()
            try:
                graphs[layout] = queue.capture(partial(self._run_layout, layout))
            except torch.OutOfMemoryError:
                raise
            except RuntimeError as error:
                logger.warning(
                    "RUNNING WITHOUT CUDA GRAPHS, so decoding is several times slower. "
                    "Capturing one failed: %s",
                    error,
                )
                return {}
        return graphs

    def _device_words(self, count: int) -> Tensor:
        words: Tensor = self.kernels.empty((count,), np.int32)
        return words


def _pack_samples(samples: Samples, out: Tensor | None = None) -> Tensor:
    """[S, 2 + 2 * MAX_LOGPROBS] int32, so that one copy brings it all to the host."""
    logprobs, top_logprobs = (t.view(torch.int32) for t in (samples.logprobs, samples.top_logprobs))
    columns = [samples.tokens[:, None], logprobs[:, None], samples.top_ids, top_logprobs]
    return torch.cat(columns, dim=1, out=out)


def _unpack_samples(words: Ints) -> Drawn:
    floats = words.view(np.float32)
    return Drawn(words[:, 0], floats[:, 1], words[:, 2:-MAX_LOGPROBS], floats[:, -MAX_LOGPROBS:])
