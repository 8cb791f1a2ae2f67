"""Tells the layers with a sliding window where their pages are, which lie in a separate pool."""

import torch
from torch import Tensor

from pipit_model.kernels.definitions import PAGE_TOKENS, pages_for
from pipit_model.kernels.sampling_state import write_row
from pipit_server.engine.decoder.scheduler import Plan


class WindowTables:
    """A block table for each state row, kept on the device so that a step need not send it."""

    def __init__(
        self, rows: int, context_length: int, last_page: int, device: torch.device
    ) -> None:
        # A GPU's padding has the last row and the last page, which no sequence gets.
        shape = rows, pages_for(context_length)
        self._pages = torch.full(shape, last_page, dtype=torch.int32, device=device)

    def write(self, plan: Plan) -> None:
        """The entries before a sequence's window go stale, but attention does not read them."""
        for sequence, *_ in plan.unusual:
            write_row(self._pages, sequence.row, sequence.passed_pages, sequence.window_pages)

    def find(
        self, token_rows: Tensor, places: Tensor, query_start: Tensor, width: int
    ) -> tuple[Tensor, Tensor]:
        """From a `FlatStep`'s arrays, the slots [T] and the block table [B, width]."""
        slots = self._pages[token_rows, places // PAGE_TOKENS] * PAGE_TOKENS + places % PAGE_TOKENS
        # A sequence that pads a step has no tokens, so it may start past the last one.
        rows = token_rows[query_start[:-1].clamp(max=len(token_rows) - 1)]
        return slots, self._pages[rows, :width].contiguous()
