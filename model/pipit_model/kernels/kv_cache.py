"""The paged key and value memory. The engine decides who owns which page."""

from dataclasses import dataclass

from pipit_model.kernels.arrays import Array

# A GPU shares one sequence's keys among programs only under a wider table of pages than this.
SHORT_TABLE_PAGES = 24


@dataclass(frozen=True)
class KVPages:
    """Each backend picks the strides. A slot that was never written may hold anything."""

    keys: Array  # [pages, kv_heads, PAGE_TOKENS, head_dim]
    values: Array  # [pages, kv_heads, PAGE_TOKENS, head_dim]


KVCache = list[KVPages]  # one for each layer
