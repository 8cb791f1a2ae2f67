"""What a captured graph reads. Its shapes are fixed, so a step is padded up to the next graph.

Each layout ends with the table of pages, a row for each place in the sequences. That way the pages
in use come first, and the rest need not be sent.
"""

from itertools import accumulate
from typing import NamedTuple

import numpy as np
from torch import Tensor

from pipit_model.kernels.batch import Batch
from pipit_model.kernels.definitions import PAGE_TOKENS
from pipit_model.kernels.sampling_state import Draws
from pipit_server.engine.runners.flat_step import FlatStep, Ints

_DECODE_HEADER_ROWS = 5


class Spares(NamedTuple):
    """Padding works on a state row and a page that the scheduler does not know of."""

    row: int
    page: int


class Inputs(NamedTuple):
    token_rows: Tensor  # [T] as in FlatStep
    places: Tensor  # [T]
    batch: Batch
    draws: Draws


class DecodeLayout(NamedTuple):
    """Each sequence feeds one token and draws one."""

    sequences: int
    pages: int

    @property
    def words(self) -> int:
        return (_DECODE_HEADER_ROWS + self.pages) * aligned(self.sequences)

    def write(
        self, rows: list[int], places: list[int], pages: Ints, shifts: Ints, spares: Spares
    ) -> Ints:
        """`pages` and `shifts` hold every state row's pages and shift of position."""
        padding = aligned(self.sequences) - len(rows)
        row = np.array(rows + [spares.row] * padding, np.intp)
        place = np.array(places + [0] * padding, np.intp)
        page, offset = np.divmod(place, PAGE_TOKENS)
        slots = pages[row, page] * PAGE_TOKENS + offset
        table = np.empty((_DECODE_HEADER_ROWS + page.max() + 1, len(row)), np.int32)
        table[:_DECODE_HEADER_ROWS] = row, place, place + shifts[row], slots, place + 1
        table[_DECODE_HEADER_ROWS:] = pages[row, : len(table) - _DECODE_HEADER_ROWS].T
        return table.ravel()

    def read(self, words: Tensor, counting: Tensor, masks: Tensor) -> Inputs:
        count = self.sequences
        table = words[: self.words].view(-1, aligned(count))[:, :count]
        rows, places, positions, slots, kv_len = table[:_DECODE_HEADER_ROWS]
        block_table = table[_DECODE_HEADER_ROWS:].T.contiguous()
        starts, every = counting[: count + 1], counting[:count]
        batch = Batch(positions, slots, starts, kv_len, block_table, every, max_query_len=1)
        return Inputs(rows, places, batch, Draws(rows, kv_len, masks[:count]))


class PromptLayout(NamedTuple):
    """Any mix of prompts and decoding. The sequences that pad it have no tokens, and the tokens
    that pad it have no sequence."""

    tokens: int
    sequences: int  # and draws. Fewer than the tokens, or the model would take all to be drawn
    pages: int

    @property
    def words(self) -> int:
        return self._starts()[-1] + self.pages * self.sequences

    def fits(self, step: FlatStep) -> bool:
        widest = max(len(step.kv_len), len(step.sample_at))
        return len(step.slots) <= self.tokens and widest <= self.sequences

    def write(self, step: FlatStep, spares: Spares) -> Ints:
        arrays = (
            (step.token_rows, spares.row),
            (step.places, 0),
            (step.positions, 0),
            (step.slots, spares.page * PAGE_TOKENS),
            (step.query_start, len(step.slots)),
            (step.kv_len, 0),
            (step.sample_at, 0),
            (step.draw_rows, spares.row),
            (step.draw_positions, 1),
        )
        starts, (count, width) = self._starts(), step.block_table.shape
        words = np.zeros(starts[-1] + width * self.sequences, np.int32)
        for (array, padding), start, end in zip(arrays, starts, starts[1:], strict=False):
            words[start : start + len(array)] = array
            words[start + len(array) : end] = padding
        words[starts[-1] :].reshape(width, -1)[:, :count] = step.block_table.T
        return words

    def read(self, words: Tensor, counting: Tensor, masks: Tensor) -> Inputs:
        *starts, table_start = self._starts()
        arrays = (words[at : at + size] for at, size in zip(starts, self._sizes(), strict=True))
        token_rows, places, positions, slots, query_start, kv_len, sample_at, *drawn = arrays
        draws = Draws(drawn[0], drawn[1], masks[: self.sequences])
        table = words[table_start : self.words].view(self.pages, -1).T.contiguous()
        batch = Batch(positions, slots, query_start, kv_len, table, sample_at, self.tokens)
        return Inputs(token_rows, places, batch, draws)

    def _sizes(self) -> list[int]:
        return [self.tokens] * 4 + [self.sequences + 1] + [self.sequences] * 4

    def _starts(self) -> list[int]:
        return list(accumulate(map(aligned, self._sizes()), initial=0))


def aligned(words: int) -> int:
    """Triton would compile a kernel again for an array that does not start on 16 bytes."""
    return -(-words // 4) * 4
