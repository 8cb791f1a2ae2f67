"""What a backend offers to the formats."""

from typing import TYPE_CHECKING, Protocol, TypeVar

if TYPE_CHECKING:
    import torch

# csrc/kernels.h has the same numbers.
BLOCK = 256  # inputs whose integers share a float32 scale
GROUP = 64  # outputs that lie together
SPAN = 32  # the inputs of a rotated matrix are padded to a multiple of this

SHORT_HEAD_FROM = 4096  # tokens; a smaller head costs less than choosing among them

Weights = TypeVar("Weights")


class Packer(Protocol[Weights]):
    def floats(self, weight: "torch.Tensor", dtype: "torch.dtype") -> Weights: ...

    def integers(
        self,
        weight: "torch.Tensor",
        bits: int,
        input_sizes: "torch.Tensor | None",
        below: Weights | None = None,
    ) -> Weights:
        """Those of 8 bits or fewer are rotated.

        `below` has further outputs, and then those of `weight` fill whole groups.
        """
