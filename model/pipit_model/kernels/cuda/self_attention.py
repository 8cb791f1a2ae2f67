# mypy: allow-untyped-decorators
"""An encoder's attention, in both directions. A program takes one head and a tile of one text."""

from weakref import WeakKeyDictionary

import torch
import triton
import triton.language as tl
from torch import Tensor

from pipit_model.kernels.batch import Sequences
from pipit_model.kernels.cuda.launching import await_inputs, launch_options
from pipit_model.kernels.cuda.query_tiles import count_tiles, find_tile
from pipit_model.kernels.cuda.softmax import LOG2_E, choose_blocks, fold, nothing_yet, weigh
from pipit_model.kernels.interface import SelfAttention
from pipit_model.kernels.torch_ops import turned

_LOG2_E = tl.constexpr(LOG2_E)
_MOST_KEYS = 64  # most texts are short, and a bias takes registers
# The starts [B + 1] and each token's place [T], which every layer needs on the device.
_UPLOADED = WeakKeyDictionary[Sequences, tuple[Tensor, Tensor]]()


def self_attention(
    qkv: Tensor, sequences: Sequences, how: SelfAttention, dtype: torch.dtype
) -> Tensor:
    if sequences not in _UPLOADED:
        starts = torch.as_tensor(sequences.starts)
        places = torch.arange(len(qkv)) - starts[:-1].repeat_interleave(starts.diff())
        _UPLOADED[sequences] = starts.to(qkv.device, torch.int32), places.to(qkv.device)
    starts, places = _UPLOADED[sequences]
    heads = qkv.unflatten(1, (3 * how.heads, -1))  # [T, 3 * heads, head_dim]
    narrow, tokens, head_dim = heads.to(dtype, copy=True), len(qkv), heads.shape[2]
    if how.rotary:
        narrow[:, : 2 * how.heads] = turned(heads[:, : 2 * how.heads], places, how.rotary)
    rows, keys, dims = choose_blocks(head_dim, dtype)
    out: Tensor = narrow.new_empty((tokens, how.heads * head_dim))
    _attend_both_ways[count_tiles(tokens, len(starts) - 1, rows), how.heads](
        narrow,
        starts,
        how.bias,
        out,
        how.scale * LOG2_E,
        len(starts) - 1,
        how.reach,
        0 if how.bias is None else how.bias.shape[1],
        how.heads,
        rows,
        head_dim,
        dims,
        min(keys, _MOST_KEYS),
        **launch_options(),
        num_stages=2,
    )
    return out


@triton.jit(do_not_specialize=["sequences", "reach", "bias_width"])
def _attend_both_ways(
    qkv: tl.tensor,
    starts: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    scale: tl.tensor,
    sequences: tl.tensor,
    reach: tl.tensor,
    bias_width: tl.tensor,
    HEADS: tl.constexpr,
    ROWS: tl.constexpr,
    DIM: tl.constexpr,
    DIMS: tl.constexpr,
    KEYS: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    await_inputs(CHAINED)
    _, first_token, length, first_row = find_tile(starts, sequences, 1, ROWS)
    if first_row >= length:
        return
    head, row, dim = tl.program_id(1), first_row + tl.arange(0, ROWS), tl.arange(0, DIMS)[None, :]
    qkv += (first_token.to(tl.int64) * 3 * HEADS + head) * DIM
    is_row = (row < length)[:, None] & (dim < DIM)
    query = tl.load(qkv + row[:, None] * (3 * HEADS * DIM) + dim, is_row, other=0.0)

    start = tl.maximum(first_row - reach, 0) // KEYS * KEYS
    end = tl.minimum(first_row + ROWS + reach, length)
    best, total, mixed = nothing_yet(ROWS, DIMS)
    for block in range(tl.cdiv(end - start, KEYS)):
        place = start + block * KEYS + tl.arange(0, KEYS)
        at = qkv + place[:, None] * (3 * HEADS * DIM) + dim
        is_stored = (place < end)[:, None] & (dim < DIM)
        key = tl.load(at + HEADS * DIM, is_stored, other=0.0)  # [KEYS, DIMS]
        value = tl.load(at + 2 * HEADS * DIM, is_stored, other=0.0)

        scores = tl.dot(query, tl.trans(key), input_precision="ieee") * scale  # [ROWS, KEYS]
        distance = place[None, :] - row[:, None]
        is_seen = (place < end)[None, :] & (tl.abs(distance) <= reach)
        if bias is not None:
            # Rows and keys past the text's end count for nothing, but must stay in the table.
            column = tl.minimum(tl.maximum(bias_width // 2 + distance, 0), bias_width - 1)
            scores += tl.load(bias + head * bias_width + column) * _LOG2_E
        block_best, block_total, block_mixed = weigh(
            tl.where(is_seen, scores, -float("inf")), value
        )
        best, total, mixed = fold(best, total, mixed, block_best, block_total, block_mixed)
    out += ((first_token.to(tl.int64) + row[:, None]) * HEADS + head) * DIM
    tl.store(out + dim, mixed / total[:, None], is_row)
