"""Lays a plan out as the integer arrays that the model and the sampler take."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from pipit_model.kernels.arrays import Array
from pipit_model.kernels.batch import Adapters, Batch
from pipit_model.kernels.definitions import PAGE_TOKENS
from pipit_server.engine.decoder.scheduler import Chunk

Ints = NDArray[np.int32]


class FlatStep(NamedTuple):
    """T tokens of B sequences, with S draws. `Batch` and `Draws` explain the arrays.

    They are int32, and on the host until a runner has sent them to the device.
    """

    token_rows: Array  # [T] the state row in which each token is found
    places: Array  # [T] and its place there
    models: Array  # [T] `Adapters.by_row`
    positions: Array  # [T]
    slots: Array  # [T]
    query_start: Array  # [B + 1]
    kv_len: Array  # [B]
    block_table: Array  # [B, W]
    sample_at: Array  # [S]
    recurrence: Array  # [B, RECURRENCE_COLUMNS], or [B, 0] for a model without recurrent state
    draw_rows: Array  # [S]
    draw_positions: Array  # [S]

    @property
    def max_query_len(self) -> int:
        return int(np.diff(self.query_start).max())

    def batch(self, max_query_len: int, adapters: tuple[int, ...] | None) -> Batch:
        """`adapters` are those that are present, or None to apply none."""
        return Batch(
            positions=self.positions,
            slots=self.slots,
            query_start=self.query_start,
            kv_len=self.kv_len,
            block_table=self.block_table,
            sample_at=self.sample_at,
            max_query_len=max_query_len,
            adapters=None if adapters is None else Adapters(self.models, adapters),
            recurrence=self.recurrence,
        )


def flatten(chunks: list[Chunk]) -> FlatStep:
    spans = [
        (sequence.row, sequence.request.model, sequence.position_shift, start, end, len(draws))
        for sequence, start, end, draws, _ in chunks
    ]
    rows, models, shifts, starts, ends, draw_counts = np.array(spans, np.int32).T.copy()  # each [B]
    block_table = np.zeros((len(chunks), max(len(c.sequence.pages) for c in chunks)), np.int32)
    for table, chunk in zip(block_table, chunks, strict=True):
        table[: len(chunk.sequence.pages)] = chunk.sequence.pages

    query_start = np.zeros(len(chunks) + 1, np.int32)
    np.cumsum(ends - starts, out=query_start[1:])
    owners = np.repeat(np.arange(len(chunks)), ends - starts)  # [T]
    places = np.arange(len(owners), dtype=np.int32) + (starts - query_start[:-1])[owners]
    slots = block_table[owners, places // PAGE_TOKENS] * PAGE_TOKENS + places % PAGE_TOKENS
    # A chunk's draws always follow its last tokens.
    sample_at = np.flatnonzero(places >= (ends - draw_counts)[owners]).astype(np.int32)
    token_rows = rows[owners]
    recurrence = np.array([chunk.sequence.recurrence for chunk in chunks], np.int32)
    # A sequence knows its saved state's position. The tokens from there to `start` are replayed.
    recurrence[:, 1:2] = starts[:, None] - recurrence[:, 1:2]
    return FlatStep(
        token_rows=token_rows,
        places=places,
        models=models[owners],
        positions=places + shifts[owners],
        slots=slots,
        query_start=query_start,
        kv_len=ends,
        block_table=block_table,
        sample_at=sample_at,
        recurrence=recurrence,
        draw_rows=token_rows[sample_at],
        draw_positions=places[sample_at] + 1,
    )


def padding_step(count: int, row: int, page: int) -> FlatStep:
    """`count` sequences of one token, which all use the same state row and page."""
    rows, zeros, ones, pages = (np.full(count, value, np.int32) for value in (row, 0, 1, page))
    starts = np.arange(count + 1, dtype=np.int32)
    return FlatStep(
        token_rows=rows,
        places=zeros,
        models=zeros,
        positions=zeros,
        slots=pages * PAGE_TOKENS,
        query_start=starts,
        kv_len=ones,
        block_table=pages[:, None],
        sample_at=starts[:-1],
        recurrence=np.empty((count, 0), np.int32),
        draw_rows=rows,
        draw_positions=ones,
    )


def build_masks(chunks: list[Chunk], drawable: int) -> Ints | None:
    """`Draws.masks`, or None if no draw of the step is constrained."""
    if not any(chunk.sequence.constraint and chunk.draws for chunk in chunks):
        return None
    masks = np.full((sum(len(c.draws) for c in chunks), -(-drawable // 32)), -1, np.int32)
    end = 0
    for sequence, _, _, draws, guesses in chunks:
        end += len(draws)
        if sequence.constraint and len(sequence.tokens) in draws:
            sequence.constraint.fill_masks(masks[end - len(guesses) - 1 : end])
    return masks
