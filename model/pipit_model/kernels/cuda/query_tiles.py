# mypy: allow-untyped-decorators
"""Gives each program of an attention kernel a tile of one sequence's query rows."""

import triton
import triton.language as tl

_SEARCH_BLOCK = tl.constexpr(256)


def count_tiles(query_rows: int, sequences: int, tile_rows: int) -> int:
    """Allowing each sequence one tile too many makes its first known without a running sum."""
    return query_rows // tile_rows + sequences


@triton.jit
def find_tile(
    starts: tl.tensor, sequences: tl.tensor, GROUP: tl.constexpr, ROWS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """This program's sequence, that one's first token and number of tokens, and the tile's first
    row within it. A token has GROUP rows. A spare tile's first row lies past the last."""
    tile = tl.program_id(0)
    begun = tl.zeros((_SEARCH_BLOCK,), tl.int32)
    for first in range(0, sequences, _SEARCH_BLOCK):
        others = first + tl.arange(0, _SEARCH_BLOCK)
        exists = others < sequences
        first_tiles = tl.load(starts + others, exists, other=0) * GROUP // ROWS + others
        begun += (exists & (first_tiles <= tile)).to(tl.int32)
    sequence = tl.sum(begun) - 1
    first_token = tl.load(starts + sequence)
    tokens = tl.load(starts + sequence + 1) - first_token
    return sequence, first_token, tokens, (tile - first_token * GROUP // ROWS - sequence) * ROWS
