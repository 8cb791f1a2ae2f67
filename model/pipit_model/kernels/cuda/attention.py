# mypy: allow-untyped-decorators
"""Causal attention over the paged cache. One kernel serves prefill, decode and any mix of them.

A program takes one KV head and a tile of one sequence's query rows. A row is a token and one of
the heads that share the KV head. It walks the keys in blocks from the first, with a running
softmax. A block that lies wholly in a row's future leaves the row's bits as they are, so with one
tile size and no splits, a row's result does not depend on how its sequence was cut into steps.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from pipit_model.kernels.batch import Batch
from pipit_model.kernels.cuda.rowwise import block_for
from pipit_model.kernels.definitions import PAGE_TOKENS
from pipit_model.kernels.kv_cache import KVPages

_PAGE_TOKENS = tl.constexpr(PAGE_TOKENS)
_SEARCH_BLOCK = tl.constexpr(256)
_LEAST_DOT = 16  # tl.dot takes no shorter side
# The rows of a tile, and the elements of a block of keys: wide heads get fewer keys at a time.
_DECODE_TILE, _PREFILL_TILE = (16, 8192), (64, 4096)
_DECODE_ROWS = tl.constexpr(_DECODE_TILE[0])
_MOST_KEYS = 128
_MOST_SPLITS = 16
_ENOUGH_PROGRAMS = 256
_PAGES_WORTH_SPLITTING = 64


def choose_splits(batch: Batch, kv_heads: int) -> int:
    """A few long sequences would leave most of the GPU idle, so programs share their keys."""
    sequences, pages = batch.block_table.shape
    if batch.max_query_len > 1 or pages <= _PAGES_WORTH_SPLITTING:
        return 1
    return max(min(_ENOUGH_PROGRAMS // (sequences * kv_heads), _MOST_SPLITS), 1)


def attention(
    queries: Tensor,
    pages: KVPages,
    batch: Batch,
    scale: float,
    window: int | None,
    fixed_order: bool,
) -> Tensor:
    _, kv_heads, _, head_dim = pages.keys.shape
    tokens, heads = queries.shape[0], queries.shape[1] // head_dim
    sequences, group, dtype = batch.kv_len.shape[0], heads // kv_heads, pages.keys.dtype
    dim_block = max(block_for(head_dim), _LEAST_DOT)
    if dtype == torch.float32:  # without tensor cores, the operands have to fit in registers
        rows = key_block = _LEAST_DOT
    else:
        rows, elements = _DECODE_TILE if fixed_order or batch.max_query_len == 1 else _PREFILL_TILE
        key_block = max(min(elements // dim_block, _MOST_KEYS), _LEAST_DOT)
    splits = 1 if fixed_order else choose_splits(batch, kv_heads)

    out = queries.new_empty(queries.shape, dtype=dtype)
    # Each split's result, and then the logarithm of its share of the softmax.
    shape = (tokens, heads, splits, head_dim + 1) if splits > 1 else (1,)
    partials = queries.new_empty(shape, dtype=torch.float32)
    _attend[tokens * group // rows + sequences, kv_heads, splits](
        queries.to(dtype),
        pages.keys,
        pages.values,
        batch.query_start,
        batch.kv_len,
        batch.block_table,
        out,
        partials,
        float(scale),
        sequences,
        batch.block_table.shape[1],
        kv_heads,
        group,
        head_dim,
        rows,
        key_block,
        dim_block,
        window or 0,
        num_warps=4,
        num_stages=3,
        maxnreg=255,  # left to itself, ptxas spills a little to fit one more program
    )
    if splits > 1:
        _merge[(tokens * heads,)](partials, out, splits, head_dim, _MOST_SPLITS, dim_block)
    return out


@triton.jit(do_not_specialize=["sequences", "table_width"])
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
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    DIM_BLOCK: tl.constexpr,
    WINDOW: tl.constexpr,
) -> None:
    tile, kv_head = tl.program_id(0), tl.program_id(1)
    split, splits = tl.program_id(2), tl.num_programs(2)
    sequence = _owner_of(tile, query_start, sequences, GROUP, ROWS)
    first_token = tl.load(query_start + sequence)
    tokens = tl.load(query_start + sequence + 1) - first_token
    length = tl.load(kv_len + sequence)
    first_row = (tile - _first_tile(first_token, sequence, GROUP, ROWS)) * ROWS
    if first_row >= tokens * GROUP:
        return

    row, dim = first_row + tl.arange(0, ROWS), tl.arange(0, DIM_BLOCK)
    token, has_dim = row // GROUP, (dim < DIM)[None, :]
    position = length - tokens + token
    head = ((first_token + token).to(tl.int64) * KV_HEADS + kv_head) * GROUP + row % GROUP
    is_row = (token < tokens)[:, None] & has_dim
    query = tl.load(queries + head[:, None] * DIM + dim[None, :], is_row, other=0.0)

    visible = tl.minimum(length - tokens + (first_row + ROWS - 1) // GROUP + 1, length)
    oldest = 0
    if WINDOW:
        oldest = tl.maximum(length - tokens + first_row // GROUP + 1 - WINDOW, 0)
    skipped = oldest // KEYS * KEYS
    share = tl.cdiv(visible - skipped, splits * KEYS) * KEYS
    start = tl.minimum(skipped + split * share, visible)
    end = tl.minimum(skipped + (split + 1) * share, visible)
    table = block_table + sequence * table_width
    offset = tl.arange(0, KEYS) % _PAGE_TOKENS
    within_page = (kv_head * _PAGE_TOKENS + offset)[:, None] * DIM + dim[None, :]
    # Finite under a window, where a row may see nothing of its first blocks.
    best = tl.full((ROWS,), -1e30 if WINDOW else -float("inf"), tl.float32)
    total = tl.zeros((ROWS,), tl.float32)
    mixed = tl.zeros((ROWS, DIM_BLOCK), tl.float32)
    # Counting from zero, since Triton 3.9 neither widens nor pipelines these loads otherwise.
    for block in range(tl.cdiv(end - start, KEYS)):
        place = start + block * KEYS + tl.arange(0, KEYS)
        page = tl.load(table + place // _PAGE_TOKENS, place < end, other=0)
        at = page.to(tl.int64)[:, None] * (KV_HEADS * _PAGE_TOKENS * DIM) + within_page
        # An unwritten slot may hold NaN, which a weight of zero would not cancel.
        is_stored = (place < end)[:, None] & has_dim
        if WINDOW:
            is_stored &= (place >= oldest)[:, None]
        key = tl.load(keys + at, is_stored, other=0.0)  # [KEYS, DIM_BLOCK]
        value = tl.load(values + at, is_stored, other=0.0)

        scores = tl.dot(query, tl.trans(key), input_precision="ieee") * scale  # [ROWS, KEYS]
        scores = tl.where(place[None, :] <= position[:, None], scores, -float("inf"))
        if WINDOW:
            scores = tl.where(place[None, :] > position[:, None] - WINDOW, scores, -float("inf"))
        new_best = tl.maximum(best, tl.max(scores, 1))
        fade = tl.where(new_best == best, 1.0, tl.exp(best - new_best))
        weights = tl.exp(scores - new_best[:, None])
        total = total * fade + tl.sum(weights, 1)
        mixed *= fade[:, None]
        mixed = tl.dot(weights.to(value.dtype), value, mixed, input_precision="ieee")
        best = new_best

    total = tl.where(total == 0, 1.0, total)  # a split may get no keys
    mixed /= total[:, None]
    # Only decode is split, and a prefill tile has no registers to spare for the other branch.
    if ROWS > _DECODE_ROWS or splits == 1:
        tl.store(out + head[:, None] * DIM + dim[None, :], mixed, is_row)
    else:
        own = partials + (head * splits + split) * (DIM + 1)
        tl.store(own[:, None] + dim[None, :], mixed, is_row)
        tl.store(own + DIM, best + tl.log(total), token < tokens)


@triton.jit
def _first_tile(
    first_token: tl.tensor, sequence: tl.tensor, GROUP: tl.constexpr, ROWS: tl.constexpr
) -> tl.tensor:
    """Allowing each sequence one tile too many makes this known without a running sum."""
    return first_token * GROUP // ROWS + sequence


@triton.jit
def _owner_of(
    tile: tl.tensor,
    query_start: tl.tensor,
    sequences: tl.tensor,
    GROUP: tl.constexpr,
    ROWS: tl.constexpr,
) -> tl.tensor:
    begun = tl.zeros((_SEARCH_BLOCK,), tl.int32)
    for first in range(0, sequences, _SEARCH_BLOCK):
        sequence = first + tl.arange(0, _SEARCH_BLOCK)
        exists = sequence < sequences
        first_token = tl.load(query_start + sequence, exists, other=0)
        begun += (exists & (_first_tile(first_token, sequence, GROUP, ROWS) <= tile)).to(tl.int32)
    return tl.sum(begun) - 1


@triton.jit(do_not_specialize=["splits"])
def _merge(
    partials: tl.tensor,
    out: tl.tensor,
    splits: tl.tensor,
    DIM: tl.constexpr,
    SPLIT_BLOCK: tl.constexpr,
    DIM_BLOCK: tl.constexpr,
) -> None:
    head = tl.program_id(0).to(tl.int64)
    split, dim = tl.arange(0, SPLIT_BLOCK), tl.arange(0, DIM_BLOCK)
    own = partials + (head * splits + split) * (DIM + 1)
    log_share = tl.load(own + DIM, split < splits, other=-float("inf"))
    inside = (split < splits)[:, None] & (dim < DIM)[None, :]
    parts = tl.load(own[:, None] + dim[None, :], inside, other=0.0)
    share = tl.exp(log_share - tl.max(log_share))
    tl.store(out + head * DIM + dim, tl.sum(parts * share[:, None], 0) / tl.sum(share), dim < DIM)
