# mypy: allow-untyped-decorators
"""Causal attention over the paged cache. One kernel serves prefill, decode and any mix of them.

A program takes one KV head and a tile of one sequence's query rows. A row is a token and one of
the heads that share the KV head. `softmax.py` explains why no choice made here changes a bit.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from pipit_model.kernels.batch import Batch
from pipit_model.kernels.cuda.launching import await_inputs, launch_options
from pipit_model.kernels.cuda.query_tiles import count_tiles, find_tile
from pipit_model.kernels.cuda.softmax import (
    LEAST_DOT,
    LOG2_E,
    NO_SCORE,
    choose_blocks,
    fold,
    nothing_yet,
    weigh,
)
from pipit_model.kernels.definitions import PAGE_TOKENS, SHORT_TABLE_PAGES
from pipit_model.kernels.torch_attention import KVPages

_PAGE_TOKENS = tl.constexpr(PAGE_TOKENS)
_MOST_SPLITS = 32
_ENOUGH_PROGRAMS = 256
_MOST_PARTIAL_FLOATS = 64 << 20
_MERGED_AT_ONCE = tl.constexpr(8)


def choose_splits(batch: Batch, kv_heads: int) -> int:
    """A few long sequences would leave most of the GPU idle, so programs share their keys."""
    sequences, pages = batch.block_table.shape
    if batch.max_query_len > 1 or pages <= SHORT_TABLE_PAGES:
        return 1
    return max(min(_ENOUGH_PROGRAMS // (sequences * kv_heads), _MOST_SPLITS), 1)


def attention(
    queries: Tensor, pages: KVPages, batch: Batch, scale: float, window: int | None
) -> Tensor:
    _, kv_heads, _, head_dim = pages.keys.shape
    tokens, heads = queries.shape[0], queries.shape[1] // head_dim
    (sequences, table_width), group = batch.block_table.shape, heads // kv_heads
    rows, keys, dims = choose_blocks(head_dim, pages.keys.dtype)
    is_decode = batch.max_query_len == 1 and group <= LEAST_DOT
    rows = LEAST_DOT if is_decode else rows

    # Each block's weighted values, best score and total weight. A window may straddle one more.
    most_blocks = triton.cdiv(min(table_width * PAGE_TOKENS, window or 1 << 40), keys) + 1
    partial_floats = tokens * heads * most_blocks * (head_dim + 2)
    has_room = is_decode and partial_floats <= _MOST_PARTIAL_FLOATS
    splits = choose_splits(batch, kv_heads) if has_room else 1
    partials = queries.new_empty(partial_floats, dtype=torch.float32) if splits > 1 else None
    out = queries.new_empty(queries.shape, dtype=pages.keys.dtype)
    tiles = sequences if is_decode else count_tiles(tokens * group, sequences, rows)
    sizes = {"DIM": head_dim, "DIMS": dims, "KEYS": keys, "WINDOW": window or 0}
    _attend[tiles, kv_heads, splits](
        queries.to(out.dtype),
        pages.keys,
        pages.values,
        batch.query_start,
        batch.kv_len,
        batch.block_table,
        out,
        partials,
        scale * LOG2_E,
        sequences,
        table_width,
        most_blocks,
        kv_heads,
        group,
        rows,
        is_decode,
        **sizes,
        **launch_options(),
        num_stages=2 if is_decode else 3,
    )
    if splits > 1:
        _merge[tokens, heads](
            partials,
            batch.kv_len,
            out,
            most_blocks,
            **sizes,
            **launch_options(warps=2),
        )
    return out


@triton.jit(do_not_specialize=["sequences", "table_width", "most_blocks"])
def _attend(
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    query_start: tl.tensor,
    kv_len: tl.tensor,
    block_table: tl.tensor,
    out: tl.tensor,
    partials: tl.tensor,
    scale: tl.tensor,
    sequences: tl.tensor,
    table_width: tl.tensor,
    most_blocks: tl.tensor,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    ROWS: tl.constexpr,
    IS_DECODE: tl.constexpr,
    DIM: tl.constexpr,
    DIMS: tl.constexpr,
    KEYS: tl.constexpr,
    WINDOW: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    await_inputs(CHAINED)
    kv_head, split, splits = tl.program_id(1), tl.program_id(2), tl.num_programs(2)
    if IS_DECODE:
        sequence, first_token, tokens, first_row = tl.program_id(0), tl.program_id(0), 1, 0
    else:
        sequence, first_token, tokens, first_row = find_tile(query_start, sequences, GROUP, ROWS)
        if first_row >= tokens * GROUP:
            return
    length = tl.load(kv_len + sequence)

    row, dim = first_row + tl.arange(0, ROWS), tl.arange(0, DIMS)
    token, has_dim = row // GROUP, (dim < DIM)[None, :]
    position = length - tokens + token
    head = ((first_token + token).to(tl.int64) * KV_HEADS + kv_head) * GROUP + row % GROUP
    is_row = (token < tokens)[:, None] & has_dim
    query = tl.load(queries + head[:, None] * DIM + dim[None, :], is_row, other=0.0)

    end = tl.minimum(length - tokens + (first_row + ROWS - 1) // GROUP + 1, length)
    oldest = _oldest(length - tokens + first_row // GROUP, WINDOW)
    start = oldest // KEYS * KEYS
    table = block_table + sequence * table_width
    offset = tl.arange(0, KEYS) % _PAGE_TOKENS
    within_page = (kv_head * _PAGE_TOKENS + offset)[:, None] * DIM + dim[None, :]
    best, total, mixed = nothing_yet(ROWS, DIMS)
    # Counting from zero, since Triton 3.9 neither widens nor pipelines these loads otherwise.
    for turn in range(tl.cdiv(tl.cdiv(end - start, KEYS) - split, splits)):
        block = turn * splits + split
        place = start + block * KEYS + tl.arange(0, KEYS)
        page = tl.load(table + place // _PAGE_TOKENS, place < end, other=0)
        at = page.to(tl.int64)[:, None] * (KV_HEADS * _PAGE_TOKENS * DIM) + within_page
        # An unwritten slot may hold NaN, which a weight of zero would not cancel.
        is_stored = (place < end)[:, None] & has_dim
        if WINDOW:
            is_stored &= (place >= oldest)[:, None]
        key = tl.load(keys + at, is_stored, other=0.0)  # [KEYS, DIMS]
        value = tl.load(values + at, is_stored, other=0.0)

        scores = tl.dot(query, tl.trans(key), input_precision="ieee") * scale  # [ROWS, KEYS]
        scores = tl.where(place[None, :] <= position[:, None], scores, -float("inf"))
        if WINDOW:
            scores = tl.where(place[None, :] > position[:, None] - WINDOW, scores, -float("inf"))
        block_best, block_total, block_mixed = weigh(scores, value)
        if partials is None:
            best, total, mixed = fold(best, total, mixed, block_best, block_total, block_mixed)
        else:
            partial = partials + (head * most_blocks + block) * (DIM + 2)
            tl.store(partial[:, None] + dim[None, :], block_mixed, is_row)
            tl.store(partial + DIM, block_best, token < tokens)
            tl.store(partial + DIM + 1, block_total, token < tokens)
    if partials is None:
        tl.store(out + head[:, None] * DIM + dim[None, :], mixed / total[:, None], is_row)


@triton.jit
def _oldest(position: tl.tensor, WINDOW: tl.constexpr) -> tl.tensor:
    """The first key that a query at `position` sees."""
    return tl.maximum(position + 1 - WINDOW, 0) if WINDOW else position * 0


@triton.jit(do_not_specialize=["most_blocks"])
def _merge(
    partials: tl.tensor,
    kv_len: tl.tensor,
    out: tl.tensor,
    most_blocks: tl.tensor,
    DIM: tl.constexpr,
    DIMS: tl.constexpr,
    KEYS: tl.constexpr,
    WINDOW: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    await_inputs(CHAINED)
    length = tl.load(kv_len + tl.program_id(0))
    head = tl.program_id(0).to(tl.int64) * tl.num_programs(1) + tl.program_id(1)
    blocks = tl.cdiv(length, KEYS) - _oldest(length - 1, WINDOW) // KEYS
    row, dim = tl.arange(0, 1), tl.arange(0, DIMS)[None, :]
    best, total, mixed = nothing_yet(1, DIMS)
    for first in range(0, blocks, _MERGED_AT_ONCE):
        for step in tl.static_range(_MERGED_AT_ONCE):  # so that their loads are under way together
            partial = partials + (head * most_blocks + first + step) * (DIM + 2)
            exists = first + step < blocks
            block_best = tl.load(partial + DIM + row, exists, other=NO_SCORE)
            block_total = tl.load(partial + DIM + 1 + row, exists, other=0.0)
            block_mixed = tl.load(partial + dim, exists & (dim < DIM), other=0.0)
            best, total, mixed = fold(best, total, mixed, block_best, block_total, block_mixed)
    tl.store(out + head * DIM + dim, mixed / total[:, None], dim < DIM)
