"""A mixture of experts, and the definition of how its router chooses among them."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from pipit_model.kernels.definitions import Experts


@dataclass(frozen=True)
class Mixture:
    spec: Experts
    router: Tensor  # [experts, width], in float32 whatever the format, since it makes choices
    # Each expert's two packed matrices, without biases. The first has the gate's outputs first.
    matrices: tuple[tuple[Any, Any], ...]


def shares_of(x: Tensor, mixture: Mixture) -> Tensor:
    """[T, experts]: how much each expert counts for each row, and 0 if it was not chosen."""
    # In float64, so that torch's order of summation, which depends on T, does not show.
    odds = (x.double() @ mixture.router.double().T).softmax(1)
    best, chosen = odds.topk(mixture.spec.chosen)
    if mixture.spec.renormalises:
        best = best / best.sum(1, keepdim=True)
    return torch.zeros_like(odds).scatter(1, chosen, best).float()
