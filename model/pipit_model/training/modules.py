"""Builds the untrained network that a recipe describes."""

import torch
from torch import Tensor, nn

from pipit_model.classifiers.layers import Shape
from pipit_model.training.dataset import Dataset
from pipit_model.training.recipe import Recipe

_ACTIVATIONS = {x.__name__.lower(): x for x in (nn.ReLU, nn.GELU, nn.SiLU, nn.Tanh, nn.Sigmoid)}
_SMALLEST_POOLED_SIDE = 4
_MOST_SHORTCUT_FEATURES = 2000  # beyond which the covariance takes too long
_SHRINKAGE = 0.3  # of the covariance towards a multiple of the identity, for each feature per row


def untrained_module(recipe: Recipe, data: Dataset) -> nn.Module:
    network = build_module(recipe, data.input.shape, len(data.labels))
    if not recipe.shortcut or data.input.shape[0] > _MOST_SHORTCUT_FEATURES:
        return network
    return WithShortcut(network, data, recipe.balance)


def weighted_loss(logits: Tensor, targets: Tensor, class_weights: Tensor) -> Tensor:
    """torch's own mean divides by the batch's weights, which undoes them in a small batch."""
    return nn.functional.cross_entropy(logits, targets, class_weights, reduction="none").mean()


def build_module(recipe: Recipe, shape: Shape, classes: int) -> nn.Sequential:
    layers: list[nn.Module] = []
    width = shape[0]
    if len(shape) == 3:
        side = shape[1]
        for channels in recipe.channels:
            conv = nn.Conv2d(width, channels, 3, padding=1, bias=False)
            layers += _initialised(conv, recipe.activation), nn.BatchNorm2d(channels)
            layers.append(_ACTIVATIONS[recipe.activation]())
            if side >= 2 * _SMALLEST_POOLED_SIDE:
                layers.append(nn.MaxPool2d(2))
                side //= 2
            width = channels
        layers.append(nn.Flatten())
        width *= side * side
    for hidden in recipe.hidden:
        layers.append(_initialised(nn.Linear(width, hidden), recipe.activation))
        if recipe.layer_norm:
            layers.append(nn.LayerNorm(hidden))
        layers += _ACTIVATIONS[recipe.activation](), nn.Dropout(recipe.dropout)
        width = hidden
    return nn.Sequential(*layers, _initialised(nn.Linear(width, classes), None))


def _initialised(layer: nn.Linear | nn.Conv2d, activation: str | None) -> nn.Module:
    """He's variance suits the activations that pass half of their input, and Xavier's the rest."""
    if activation in ("relu", "gelu", "silu"):
        nn.init.kaiming_normal_(layer.weight, nonlinearity="relu")
    else:
        nn.init.xavier_normal_(layer.weight)
    if layer.bias is not None:
        nn.init.zeros_(layer.bias)
    return layer


class WithShortcut(nn.Module):
    """A linear model beside an MLP, which alone would overfit a table of a few hundred rows."""

    def __init__(self, network: nn.Sequential, data: Dataset, balance: bool) -> None:
        super().__init__()
        self.network = network
        nn.init.zeros_(network.get_parameter(f"{len(network) - 1}.weight"))
        x, targets = data.batch(data.training), data.targets[data.training]
        self.weight, self.bias = _discriminant(torch.from_numpy(x), torch.from_numpy(targets))
        self.bias += torch.from_numpy(data.class_weights(balance)).log()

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
