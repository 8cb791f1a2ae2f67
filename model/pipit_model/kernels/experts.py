"""A mixture of experts. `reference.shares_of` defines how its router chooses among them."""

from dataclasses import dataclass
from typing import Any

from pipit_model.kernels.arrays import Array
from pipit_model.kernels.definitions import Experts


@dataclass(frozen=True)
class Mixture:
    spec: Experts
    router: Array  # [experts, width], in float32 whatever the format, since it makes choices
    # Each expert's two packed matrices, without biases. The first has the gate's outputs first.
    matrices: tuple[tuple[Any, Any], ...]
