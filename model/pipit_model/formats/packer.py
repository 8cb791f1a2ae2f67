"""What a backend offers to the formats."""

from typing import TYPE_CHECKING, Protocol, TypeVar

if TYPE_CHECKING:
    import torch

BLOCK = 256  # inputs whose integers share a float32 scale; csrc/kernels.h has the same number

Weights = TypeVar("Weights", covariant=True)


class Packer(Protocol[Weights]):
    def floats(self, weight: "torch.Tensor", dtype: "torch.dtype") -> Weights: ...
    def integers(self, weight: "torch.Tensor", bits: int) -> Weights: ...
