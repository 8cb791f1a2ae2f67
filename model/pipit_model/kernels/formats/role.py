"""What a format may know about a matrix's place in its model."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from pipit_model.kernels.arrays import HostArray


@dataclass(frozen=True)
class Role:
    # How many of its outputs, counted from the last, have errors that cost far more than most.
    sensitive_outputs: int = 0
    # Estimates how large each input is beside the others, as positive float32 [inputs].
    input_sizes: Callable[[], HostArray | None] = lambda: None
    is_drawn_from: bool = False  # whether its outputs are the logits of `Kernels.draw`


class Sensitive(NamedTuple):
    """How many of a model's weights belong to sensitive outputs."""

    in_all: int = 0
    in_whole_matrices: int = 0  # in those matrices that have no other outputs


ORDINARY, NONE_SENSITIVE = Role(), Sensitive()
