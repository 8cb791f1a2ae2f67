"""The paged key and value memory. The engine decides who owns which page."""

from dataclasses import dataclass

import torch
from torch import Tensor

from pipit_model.kernels.definitions import PAGE_TOKENS

# A GPU shares one sequence's keys among programs only under a wider table of pages than this.
SHORT_TABLE_PAGES = 24


@dataclass(frozen=True)
class KVPages:
    """Each backend picks the strides. A slot that was never written may hold anything."""

    keys: Tensor  # [pages, kv_heads, PAGE_TOKENS, head_dim]
    values: Tensor  # [pages, kv_heads, PAGE_TOKENS, head_dim]


KVCache = list[KVPages]  # one for each layer


def empty_cache(
    layers: int, pages: int, kv_heads: int, head_dim: int, dtype: torch.dtype, device: torch.device
) -> KVCache:
    """With contiguous keys and values."""
    shape = (2, pages, kv_heads, PAGE_TOKENS, head_dim)
    return [KVPages(*torch.empty(shape, dtype=dtype, device=device)) for _ in range(layers)]
