"""What an adapter adds to one matrix."""

from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from torch import Tensor


class LowRank(NamedTuple):
    """It adds up @ down. Both are float32."""

    down: "Tensor"  # [rank, inputs]
    up: "Tensor"  # [outputs, rank]; block-diagonal if the matrix stacks several adapted tensors
