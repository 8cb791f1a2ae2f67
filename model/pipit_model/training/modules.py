"""Builds the untrained network that a recipe describes."""

from torch import nn

from pipit_model.classifiers.layers import Shape
from pipit_model.training.recipe import Recipe

_ACTIVATIONS: dict[str, type[nn.Module]] = {
    "relu": nn.ReLU,
    "gelu": nn.GELU,
    "silu": nn.SiLU,
    "tanh": nn.Tanh,
    "sigmoid": nn.Sigmoid,
}
_SMALLEST_POOLED_SIDE = 4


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
