"""Runs steps on a GPU: decode as one graph with sampling inside, the rest kernel by kernel."""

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
from pipit_model.kernels.batch import Batch
from pipit_model.kernels.definitions import PAGE_TOKENS, pages_for
from pipit_model.kernels.sampling import MAX_LOGPROBS, SamplingParams
from pipit_model.kernels.sampling_state import Draws, Samples
from pipit_server.engine.decoder.engine import Drawn
from pipit_server.engine.decoder.scheduler import Chunk, Plan
from pipit_server.engine.limits import EngineLimits
from pipit_server.engine.runners.device_queue import Action, DeviceQueue
from pipit_server.engine.runners.eager import Runner
from pipit_server.engine.runners.flat_step import FlatStep, Ints, build_masks, flatten, padding_step
from pipit_server.engine.runners.transfers import Transfers

logger = logging.getLogger(__name__)

_BUCKET_STEP = 32
# A graph's input has a column for each sequence: its state row, place, position, slot and length,
# and then its pages. That way, the pages in use come first, and the rest need not be sent.
_HEADER_ROWS = 5
_RESULT_WORDS = 2 + 2 * MAX_LOGPROBS


def bucket_sizes(largest: int) -> list[int]:
    """The batch sizes that get a graph. A decode step is padded to the next of them."""
    sizes = [1, 2, 4, 8, 16, *range(_BUCKET_STEP, largest, _BUCKET_STEP)]
    return [size for size in sizes if size < largest] + [largest]


class GraphRunner(Runner):
    """`launch` never waits for the device, so the engine can plan the next step meanwhile."""

    def __init__(
        self, decoder: Decoder[Any], limits: EngineLimits, drawable: int, queue: DeviceQueue
    ) -> None:
        # Padding works on a state row and a page that the scheduler does not know of.
        self._spare_row, self._spare_page = limits.max_running, limits.pages
        with_spares = replace(limits, max_running=limits.max_running + 1, pages=limits.pages + 1)
        super().__init__(decoder, with_spares, drawable)
        # Position 1 is inside this prompt, so padding draws nothing and records nothing.
        self.state.assign(self._spare_row, SamplingParams(), [0, 0], prompt_length=2)
        # By state row, so that a step need not gather them from its sequences.
        shape = with_spares.max_running, pages_for(limits.context_length)
        self._pages = np.full(shape, self._spare_page, np.int32)
        self._shifts = np.zeros(with_spares.max_running, np.int32)

        largest = min(limits.max_running, limits.step_tokens)
        self.buckets = bucket_sizes(largest)
        self._transfers = Transfers(queue)
        self._input_rows = _HEADER_ROWS + pages_for(limits.context_length)
        self._inputs = self._device_words(self._input_rows * _aligned(largest))
        self._results = self._device_words(largest * _RESULT_WORDS).view(largest, -1)
        self._counting = torch.arange(largest + 1, dtype=torch.int32, device=self.device)
        self._warm_up_prefill(limits.step_tokens)
        self._graphs = self._capture_graphs(queue)

    @property
    def has_graphs(self) -> bool:
        return bool(self._graphs)

    def launch(self, plan: Plan) -> Callable[[], Drawn]:
        self._write_state(plan)
        for sequence, *_ in plan.unusual:
            self._pages[sequence.row, : len(sequence.pages)] = sequence.pages
            self._shifts[sequence.row] = sequence.position_shift
        adapters = self._adapters_in(plan)
        is_decode = all(
            end - start == len(draws) == 1 and not sequence.constraint
            for sequence, start, end, draws, _ in plan.unusual
        )
        if self.has_graphs and is_decode and not adapters:
            bucket = self.buckets[bisect_left(self.buckets, len(plan.chunks))]
            self._send_decode(plan.chunks, bucket)
            self._graphs[bucket]()
            read = self._transfers.fetch(self._results[: len(plan.chunks)])
        else:
            step, masks = flatten(plan.chunks), build_masks(plan.chunks, self.drawable)
            read = self._launch_kernels(step, masks, step.max_query_len, adapters)
        return lambda: _unpack(read())

    def _launch_kernels(
        self, step: FlatStep, masks: Ints | None, max_query_len: int, adapters: tuple[int, ...] = ()
    ) -> Callable[[], Ints]:
        tensors = self._send_arrays([*step] if masks is None else [*step, masks])
        allowed = None if masks is None else tensors.pop()
        parts = self._compute(tensors, allowed, max_query_len, adapters)
        return self._transfers.fetch(torch.cat([_pack(part) for part in parts]))

    def _send_arrays(self, arrays: list[Ints]) -> list[Tensor]:
        *starts, total = accumulate((_aligned(array.size) for array in arrays), initial=0)
        words, target = np.zeros(total, np.int32), self._device_words(total)
        views = []
        for start, array in zip(starts, arrays, strict=True):
            words[start : start + array.size] = array.ravel()
            views.append(target[start : start + array.size].view(array.shape))
        self._transfers.send(words, target)
        return views

    def _send_decode(self, chunks: list[Chunk], bucket: int) -> None:
        padding = _aligned(bucket) - len(chunks)
        rows = np.array([chunk[0].row for chunk in chunks] + [self._spare_row] * padding, np.intp)
        places = np.array([chunk[1] for chunk in chunks] + [0] * padding, np.intp)
        pages, offsets = np.divmod(places, PAGE_TOKENS)
        slots = self._pages[rows, pages] * PAGE_TOKENS + offsets
        table = np.empty((_HEADER_ROWS + pages.max() + 1, len(rows)), np.int32)
        table[:_HEADER_ROWS] = rows, places, places + self._shifts[rows], slots, places + 1
        table[_HEADER_ROWS:] = self._pages[rows, : len(table) - _HEADER_ROWS].T
        self._transfers.send(table.ravel(), self._inputs)

    def _decode(self, bucket: int) -> None:
        """What a graph holds. All that differs between its runs must come from `_inputs`."""
        columns = _aligned(bucket)
        table = self._inputs[: self._input_rows * columns].view(-1, columns)[:, :bucket]
        rows, places, positions, slots, kv_len = table[:_HEADER_ROWS]
        starts, every = self._counting[: bucket + 1], self._counting[:bucket]
        block_table = table[_HEADER_ROWS:].T.contiguous()
        batch = Batch(positions, slots, starts, kv_len, block_table, every, max_query_len=1)
        states = self.decoder.forward(self.state.tokens[rows, places], batch, self.cache)
        _pack(self._draw(states, Draws(rows, kv_len)), out=self._results[:bucket])

    def _warm_up_prefill(self, step_tokens: int) -> None:
        """Compiles the kernels that prompts of any size will need, so that no request waits."""
        for tokens in {min(1 << bits, step_tokens) for bits in range(step_tokens.bit_length() + 1)}:
            self._launch_kernels(self._padding(tokens), None, max_query_len=2)()

    def _capture_graphs(self, queue: DeviceQueue) -> dict[int, Action]:
        graphs = {}
        for bucket in reversed(self.buckets):  # so that the others fit in the largest's memory
            self._send_decode([], bucket)
            self._decode(bucket)  # compiles its kernels, which a capture must not do
            self._transfers.fetch(self._results)()
            try:
                graphs[bucket] = queue.capture(partial(self._decode, bucket))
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

    def _padding(self, count: int) -> FlatStep:
        return padding_step(count, self._spare_row, self._spare_page)

    def _device_words(self, count: int) -> Tensor:
        return torch.empty(count, dtype=torch.int32, device=self.device)


def _aligned(words: int) -> int:
    """Triton would compile a kernel again for an array that does not start on 16 bytes."""
    return -(-words // 4) * 4


def _pack(samples: Samples, out: Tensor | None = None) -> Tensor:
    """[S, _RESULT_WORDS] int32, so that one copy brings it all to the host."""
    logprobs, top_logprobs = (t.view(torch.int32) for t in (samples.logprobs, samples.top_logprobs))
    columns = [samples.tokens[:, None], logprobs[:, None], samples.top_ids, top_logprobs]
    return torch.cat(columns, dim=1, out=out)


def _unpack(words: Ints) -> Drawn:
    reals = words.view(np.float32)
    return Drawn(words[:, 0], reals[:, 1], words[:, 2:-MAX_LOGPROBS], reals[:, -MAX_LOGPROBS:])
