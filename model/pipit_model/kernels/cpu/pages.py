"""Lays the KV cache out as csrc/kernels.h describes it."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch.utils.dlpack import to_dlpack  # type: ignore[attr-defined]

from pipit_model.kernels.cpu.memory import Slabs
from pipit_model.kernels.cpu.packing import Capsule
from pipit_model.kernels.definitions import PAGE_TOKENS, pages_for
from pipit_model.kernels.formats.interface import WeightFormat
from pipit_model.kernels.kv_cache import KVCache, KVPages


class Stored(NamedTuple):
    """The whole cache, and one layer's place in each of its pages."""

    first_head: int
    kv_heads: int
    head_dim: int
    bits: int  # 0 for floats
    integers: Capsule = None
    keys: Capsule = None
    values: Capsule = None


@dataclass(frozen=True)
class _Pages(KVPages):
    """In a cache of integers, `keys` and `values` are both the bytes [pages, kv_heads, size]."""

    stored: Stored


def new_cache(
    weights: WeightFormat, layers: int, pages: int, kv_heads: int, head_dim: int
) -> KVCache:
    # A page holds every layer, so that the pages in use fill whole huge pages. An odd number of
    # heads spreads a head's pages over all the sets of the processor's caches.
    heads, padded = layers * kv_heads | 1, pages_for(head_dim) * PAGE_TOKENS
    stored = Stored(0, kv_heads, head_dim, weights.attention_bits)
    if stored.bits:
        size = PAGE_TOKENS * weights.kv_bytes(head_dim)
        keys = values = Slabs().empty(pages, heads, size, dtype=torch.uint8)
        stored = stored._replace(integers=to_dlpack(keys))
    else:
        keys = Slabs().empty(pages, heads, head_dim, PAGE_TOKENS, dtype=weights.cache.dtype)
        values = Slabs().empty(pages, heads, PAGE_TOKENS, padded, dtype=weights.cache.dtype)
        stored = stored._replace(keys=to_dlpack(keys), values=to_dlpack(values))
        keys, values = keys.mT, values[..., :head_dim]
    return [
        _Pages(
            keys.narrow(1, first, kv_heads),
            values.narrow(1, first, kv_heads),
            stored._replace(first_head=first),
        )
        for first in range(0, layers * kv_heads, kv_heads)
    ]


def stored_form(pages: KVPages) -> Stored:
    if not isinstance(pages, _Pages):
        raise TypeError("these pages belong to another backend")
    return pages.stored
