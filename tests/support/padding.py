"""Lets the C kernels stand in for a GPU's in a step that is padded to the size of a graph."""

from dataclasses import replace

import torch


def attend_without_padding(attention, queries, pages, batch, *rest):
    """The C kernels refuse padding. A GPU's leave whatever was in memory as its result."""
    count, tokens = int((batch.query_start.diff() > 0).sum()), int(batch.query_start[-1])
    real = replace(
        batch,
        query_start=batch.query_start[: count + 1],
        kv_len=batch.kv_len[:count],
        block_table=batch.block_table[:count],
    )
    out = torch.full_like(queries, torch.nan)
    out[:tokens] = attention(queries[:tokens], pages, real, *rest)
    return out
