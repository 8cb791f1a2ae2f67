"""Tells the layers with a sliding window where their pages are, which lie in a separate pool."""

import numpy as np

from pipit_model.kernels.arrays import Array, Arrays
from pipit_model.kernels.definitions import PAGE_TOKENS, pages_for
from pipit_server.engine.decoder.scheduler import Plan


class WindowTables:
    """A block table for each state row, kept on the device so that a step need not send it."""

    def __init__(self, rows: int, context_length: int, last_page: int, arrays: Arrays) -> None:
        # A GPU's padding has the last row and the last page, which no sequence gets.
        self._arrays = arrays
        self._pages = arrays.empty((rows, pages_for(context_length)), np.int32)
        self._pages[:] = last_page

    def write(self, plan: Plan) -> None:
        """The entries before a sequence's window go stale, but attention does not read them."""
        for sequence, *_ in plan.unusual:
            first, pages = sequence.passed_pages, sequence.window_pages
            self._arrays.write(self._pages[sequence.row, first : first + len(pages)], pages)

    def find(
        self, token_rows: Array, places: Array, query_start: Array, width: int
    ) -> tuple[Array, Array]:
        """From a `FlatStep`'s arrays, the slots [T] and the block table [B, width]."""
        slots = self._pages[token_rows, places // PAGE_TOKENS] * PAGE_TOKENS + places % PAGE_TOKENS
        # A sequence that pads a step has no tokens, so it may start past the last one.
        rows = token_rows[query_start[:-1].clip(max=len(token_rows) - 1)]
        return slots, self._arrays.contiguous(self._pages[rows, :width])
