"""What a backend offers to the formats."""

from typing import TYPE_CHECKING, Protocol, TypeVar

if TYPE_CHECKING:
    import torch

# csrc/kernels.h has the same numbers.
BLOCK = 256  # inputs whose integers share a float32 scale
GROUP = 64  # outputs that lie together
SPAN = 32  # the inputs of a matrix in four bits are padded to a multiple of this

Weights = TypeVar("Weights")


class Packer(Protocol[Weights]):
    def floats(self, weight: "torch.Tensor", dtype: "torch.dtype") -> Weights: ...

    def integers(self, weight: "torch.Tensor", bits: int) -> Weights: ...

    def nibbles(
        self, weight: "torch.Tensor", input_sizes: "torch.Tensor | None", below: Weights | None
    ) -> Weights:
        """`below` has further outputs, and then those of `weight` fill whole groups."""
