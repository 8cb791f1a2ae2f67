"""What a format may know about a matrix's place in its model."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True)
class Role:
    # How many of its outputs, counted from the last, have errors that cost far more than most.
    sensitive_outputs: int = 0
    # Estimates how large each input is beside the others, as positive float32 [inputs].
    input_sizes: "Callable[[], Tensor | None]" = lambda: None
    is_drawn_from: bool = False  # whether its outputs are the logits of `Kernels.draw`


ORDINARY = Role()
