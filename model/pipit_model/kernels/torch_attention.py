"""Attention over pages on torch's fused kernels, in pieces whose memory is bounded."""

from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from pipit_model.kernels.batch import Batch
from pipit_model.kernels.definitions import PAGE_TOKENS

MOST_SCORES = 1 << 26  # how many scores one call may need, in case torch builds them all
MOST_GATHERED = 1 << 25  # how many values of keys a group copies, unless it is one sequence


class KVPages(NamedTuple):
    """`Pages` in the backends on torch. A slot that was never written may hold anything."""

    keys: Tensor  # [pages, kv_heads, PAGE_TOKENS, head_dim]
    values: Tensor  # [pages, kv_heads, PAGE_TOKENS, head_dim]


class Group(NamedTuple):
    """B sequences with Q queries each, which see L tokens at most."""

    tokens: Tensor  # [B, Q] where the queries are in the batch
    places: Tensor  # [B, Q] and in their sequences, counted from the first page that is read
    pages: Tensor  # [B, L / PAGE_TOKENS]
    unseen: Tensor  # the places in [B * L] that no query sees, which may hold anything


def plan(batch: Batch, window: int | None, page_values: int) -> list[Group]:
    """A prompt is a group by itself. Decoding sequences go with those of about their length."""
    starts, lengths = (
        column.cpu().numpy().astype(np.int64) for column in (batch.query_start, batch.kv_len)
    )
    counts = np.diff(starts)
    oldest = np.maximum(lengths - counts + 1 - window, 0) if window else np.zeros_like(lengths)
    first_pages = oldest // PAGE_TOKENS
    widths = -(-lengths // PAGE_TOKENS) - first_pages

    def group(members: NDArray[np.intp]) -> Group:
        steps, origin = np.arange(counts[members[0]]), first_pages[members, None] * PAGE_TOKENS
        columns = first_pages[members, None] + np.arange(widths[members].max()).clip(
            max=widths[members, None] - 1
        )
        slots = origin + np.arange(columns.shape[1] * PAGE_TOKENS)
        unseen = np.flatnonzero((slots < oldest[members, None]) | (slots >= lengths[members, None]))
        tokens, places = starts[members, None] + steps, (lengths - counts)[members, None] + steps
        send = partial(torch.as_tensor, device=batch.kv_len.device)
        pages = batch.block_table[send(members[:, None]), send(columns)]
        return Group(send(tokens), send(places - origin), pages, send(unseen))

    groups = [group(np.array([prompt])) for prompt in np.flatnonzero(counts > 1)]
    decoding = np.flatnonzero(counts == 1)
    decoding = decoding[np.argsort(-widths[decoding], kind="stable")]
    while len(decoding):
        widest = widths[decoding[0]]
        alike = int((2 * widths[decoding].clip(8) >= widest).sum())
        count = max(min(alike, MOST_GATHERED // (widest * page_values)), 1)
        groups.append(group(decoding[:count]))
        decoding = decoding[count:]
    return groups


def attend(
    queries: Tensor, pages: KVPages, groups: list[Group], scale: float, window: int | None
) -> Tensor:
    _, kv_heads, _, head_dim = pages.keys.shape
    out, heads = torch.empty_like(queries), queries.shape[1] // head_dim
    for group in groups:
        keys, values = (_gather(stored, group).to(queries.dtype) for stored in pages)
        slots = torch.arange(keys.shape[2], device=queries.device)
        size = max(MOST_SCORES // (heads * group.pages.numel() * PAGE_TOKENS), 1)
        for tokens, places in zip(
            group.tokens.split(size, 1), group.places.split(size, 1), strict=True
        ):
            is_seen = slots <= places[:, :, None]  # [B, Q, L]
            if window:
                is_seen &= slots > places[:, :, None] - window
            # The heads that share keys go as further queries, which every fused kernel takes.
            grouped = queries[tokens].unflatten(2, (kv_heads, -1, head_dim)).permute(0, 2, 3, 1, 4)
            mask = is_seen.repeat(1, heads // kv_heads, 1)[:, None]
            mixed = functional.scaled_dot_product_attention(
                grouped.flatten(2, 3), keys, values, mask, scale=scale
            )
            out[tokens] = mixed.unflatten(2, grouped.shape[2:4]).permute(0, 3, 1, 2, 4).flatten(2)
    return out


def _gather(stored: Tensor, group: Group) -> Tensor:
    """[B, kv_heads, L, head_dim]"""
    heads = torch.arange(stored.shape[1], device=stored.device)
    by_head = stored[group.pages, heads[:, None, None]].flatten(1, 3)  # [kv_heads, B * L, head_dim]
    by_head.index_fill_(1, group.unseen, 0)  # masking the scores alone would let NaN through
    return by_head.view(len(heads), len(group.pages), -1, stored.shape[3]).transpose(0, 1)
