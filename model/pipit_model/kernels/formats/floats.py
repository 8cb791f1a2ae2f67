"""Weights as floats, with a cache of the same type."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from pipit_model.kernels.formats.role import NONE_SENSITIVE, ORDINARY, Role, Sensitive

if TYPE_CHECKING:
    import torch
    from torch import Tensor


@dataclass(frozen=True)
class FloatFormat:
    name: str  # torch's
    item_bytes: int
    attention_bits: int = 0

    @property
    def dtype(self) -> "torch.dtype":
        import torch

        dtype: torch.dtype = getattr(torch, self.name)
        return dtype

    @property
    def cache(self) -> "FloatFormat":
        return self

    def with_cache(self, cache: "FloatFormat", attention_bits: int) -> "FloatFormat":
        return self

    def kv_bytes(self, head_dim: int) -> int:
        return 2 * head_dim * self.item_bytes

    def bytes_for(self, parameters: int, sensitive: Sensitive = NONE_SENSITIVE) -> int:
        return parameters * self.item_bytes

    def extra_head_bytes(self, outputs: int, inputs: int) -> int:
        return 0

    def rounded(self, weight: "Tensor", role: Role = ORDINARY) -> "Tensor":
        return weight.to(self.dtype)


FLOAT32 = FloatFormat("float32", 4)
FLOAT16 = FloatFormat("float16", 2)
BFLOAT16 = FloatFormat("bfloat16", 2)
