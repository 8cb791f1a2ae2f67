"""Lays the KV cache out as csrc/kernels.h describes it."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from pipit_model.kernels.arrays import HostArray
from pipit_model.kernels.cpu.memory import Slabs
from pipit_model.kernels.definitions import PAGE_TOKENS, pages_for
from pipit_model.kernels.formats.interface import WeightFormat
from pipit_model.kernels.kv_cache import KVCache, KVPages


class Stored(NamedTuple):
    """The whole cache, and one layer's place in each of its pages."""

    first_head: int
    kv_heads: int
    head_dim: int
    bits: int  # 0 for floats
    integers: HostArray | None = None
    keys: HostArray | None = None
    values: HostArray | None = None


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
        keys = values = Slabs().empty(pages, heads, size, dtype=np.uint8)
        stored = stored._replace(integers=keys)
    else:
        keys = Slabs().empty(pages, heads, head_dim, PAGE_TOKENS, dtype=weights.cache.dtype)
        values = Slabs().empty(pages, heads, PAGE_TOKENS, padded, dtype=weights.cache.dtype)
        stored = stored._replace(keys=keys, values=values)
        keys, values = keys.swapaxes(2, 3), values[..., :head_dim]
    return [
        _Pages(
            keys[:, first : first + kv_heads],
            values[:, first : first + kv_heads],
            stored._replace(first_head=first),
        )
        for first in range(0, layers * kv_heads, kv_heads)
    ]


def stored_form(pages: KVPages) -> Stored:
    if not isinstance(pages, _Pages):
        raise TypeError("these pages belong to another backend")
    return pages.stored
