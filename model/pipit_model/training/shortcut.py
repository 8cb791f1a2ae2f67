"""A linear model beside an MLP, which then has only to learn what that one gets wrong.

An MLP alone overfits a table of a few hundred rows.
"""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from pipit_model.training.dataset import Indices

MOST_FEATURES = 2000  # beyond which the covariance takes too long
_SHRINKAGE = 0.3  # towards a multiple of the identity, for each feature per row


class WithShortcut(nn.Module):
    def __init__(self, network: nn.Sequential, x: NDArray[np.float32], targets: Indices) -> None:
        super().__init__()
        self.network = network
        nn.init.zeros_(network.get_parameter(f"{len(network) - 1}.weight"))
        self.weight, self.bias = _discriminant(torch.from_numpy(x), torch.from_numpy(targets))

    def forward(self, x: Tensor) -> Tensor:
        logits: Tensor = self.network(x) + nn.functional.linear(x, self.weight, self.bias)
        return logits


def _discriminant(x: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """Fisher's linear discriminant of x [N, F], as a weight [classes, F] and a bias."""
    (count, width), sizes = x.shape, targets.bincount()
    means = x.new_zeros(len(sizes), width).index_add_(0, targets, x) / sizes[:, None]
    rest = x - means[targets]
    covariance = (rest.T @ rest).double() / count
    covariance += (_SHRINKAGE * covariance.trace() / count + 1e-3) * torch.eye(width)
    weight = torch.linalg.solve(covariance, means.double().T).T.float().contiguous()
    return weight, (sizes / count).log() - (weight * means).sum(1) / 2
