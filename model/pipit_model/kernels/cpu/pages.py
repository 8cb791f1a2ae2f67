"""Lays the KV cache out as csrc/kernels.h describes it."""

from typing import NamedTuple

import numpy as np

from pipit_model.kernels.arrays import HostArray
from pipit_model.kernels.cpu.memory import Slabs
from pipit_model.kernels.definitions import PAGE_TOKENS, pages_for
from pipit_model.kernels.formats import WeightFormat


class Stored(NamedTuple):
    """The whole cache, and one layer's place in each of its pages."""

    first_head: int
    kv_heads: int
    head_dim: int
    bits: int  # 0 for floats
    integers: HostArray | None = None
    keys: HostArray | None = None
    values: HostArray | None = None


def new_cache(
    weights: WeightFormat, layers: int, pages: int, kv_heads: int, head_dim: int
) -> list[Stored]:
    # A page holds every layer, so that the pages in use fill whole huge pages. An odd number of
    # heads spreads a head's pages over all the sets of the processor's caches.
    heads, padded = layers * kv_heads | 1, pages_for(head_dim) * PAGE_TOKENS
    cache = Stored(0, kv_heads, head_dim, weights.attention_bits)
    if cache.bits:
        size = PAGE_TOKENS * weights.kv_bytes(head_dim)
        cache = cache._replace(integers=Slabs().empty(pages, heads, size, dtype=np.uint8))
    else:
        keys = Slabs().empty(pages, heads, head_dim, PAGE_TOKENS, dtype=weights.dtype)
        values = Slabs().empty(pages, heads, PAGE_TOKENS, padded, dtype=weights.dtype)
        cache = cache._replace(keys=keys, values=values)
    return [cache._replace(first_head=layer * kv_heads) for layer in range(layers)]
