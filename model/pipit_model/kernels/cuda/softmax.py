# mypy: allow-untyped-decorators
"""Attention's softmax, in a form whose bits depend on neither the tile nor the batch.

Keys come in blocks that start at fixed positions. Each block is weighed on its own, and the blocks
are then folded together from the first to the last. So it makes no difference whether one program
weighs them all or many programs share them, and a block that a row cannot see changes nothing.
"""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from pipit_model.kernels.cuda.launching import has_large_shared_memory
from pipit_model.kernels.cuda.rowwise import block_for

LOG2_E = math.log2(math.e)  # scores are multiplied by this, so that weights are powers of two
NO_SCORE = tl.constexpr(-1e30)  # finite, so that the difference of two of them is not NaN
LEAST_DOT = 16  # tl.dot takes no shorter side
_BLOCK_ELEMENTS, _MOST_KEYS = 8192, 128


class Blocks(NamedTuple):
    rows: int  # of queries, where a sequence has many
    keys: int
    dims: int


def choose_blocks(head_dim: int, dtype: torch.dtype) -> Blocks:
    """Wide heads get fewer keys at a time, so that all fits in the registers."""
    dims = max(block_for(head_dim), LEAST_DOT)
    if dtype == torch.float32:  # without tensor cores, the operands take registers too
        return Blocks(LEAST_DOT, LEAST_DOT, dims)
    keys = max(min(_BLOCK_ELEMENTS // dims, _MOST_KEYS), LEAST_DOT)
    rows = 64 if has_large_shared_memory() else 32  # where operands need not be in registers
    return Blocks(rows if dims <= 128 else LEAST_DOT, keys, dims)


@triton.jit
def weigh(scores: tl.tensor, values: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """From one block's scores [rows, keys] and values [keys, dims], each row's best score, total
    weight and weighted sum of values."""
    best = tl.maximum(tl.max(scores, 1), NO_SCORE)
    weights = tl.exp2(scores - best[:, None])
    # A sum of floats would depend on how the tile is spread over threads, and one of integers
    # cannot. Adding 2 to a weight of at most 1 leaves it in the mantissa, in units of 2**-22.
    units = (weights + 2.0).to(tl.int32, bitcast=True) & 0x7FFFFF
    total = tl.sum(units, 1).to(tl.float32) * 2.0**-22
    return best, total, tl.dot(weights.to(values.dtype), values, input_precision="ieee")


@triton.jit
def fold(
    best: tl.tensor,  # [rows]
    total: tl.tensor,  # [rows]
    mixed: tl.tensor,  # [rows, dims]
    block_best: tl.tensor,
    block_total: tl.tensor,
    block_mixed: tl.tensor,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Adds what `weigh` gave for a block to the result of the blocks before it."""
    new_best = tl.maximum(best, block_best)
    fade, share = tl.exp2(best - new_best), tl.exp2(block_best - new_best)
    total = tl.fma(block_total, share, total * fade)
    return new_best, total, tl.fma(block_mixed, share[:, None], mixed * fade[:, None])


@triton.jit
def nothing_yet(ROWS: tl.constexpr, DIMS: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """What `fold` starts from."""
    best = tl.full((ROWS,), NO_SCORE, tl.float32)
    return best, tl.zeros((ROWS,), tl.float32), tl.zeros((ROWS, DIMS), tl.float32)
