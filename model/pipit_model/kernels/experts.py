"""A mixture of experts, and the operation on it in torch, which the reference and CUDA share."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from pipit_model.kernels import torch_ops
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


class TorchExperts:
    """It waits for the device once, to learn how many rows each expert has."""

    linear: Callable[..., Tensor]

    def mix_experts(self, x: Tensor, mixture: Mixture, residual: Tensor | None = None) -> Tensor:
        shares = shares_of(x, mixture).T  # [experts, T]
        rows_by_expert = shares.nonzero()[:, 1].split(shares.count_nonzero(1).tolist())
        out = torch.zeros_like(x, dtype=torch.float32)
        for rows, share, (gate_up, down) in zip(
            rows_by_expert, shares, mixture.matrices, strict=True
        ):
            if len(rows):
                gate, up = self.linear(x[rows], gate_up).chunk(2, 1)
                wide = torch_ops.finish_product(up, mixture.spec.activation, gate, None)
                out.index_add_(0, rows, self.linear(wide, down) * share[rows, None])
        return out if residual is None else out + residual
