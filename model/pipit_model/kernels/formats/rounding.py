"""The values that each format holds for a weight. Every backend must agree with them."""

import torch
from torch import Tensor

from pipit_model.kernels.formats.integers import IntegerFormat
from pipit_model.kernels.formats.interface import WeightFormat
from pipit_model.kernels.formats.quantise import quantise
from pipit_model.kernels.formats.quantise_rotated import round_rotated
from pipit_model.kernels.formats.role import ORDINARY, Role
from pipit_model.kernels.torch_arrays import torch_dtype


def rounded(weights: WeightFormat, weight: Tensor, role: Role = ORDINARY) -> Tensor:
    """A weight [outputs, inputs] may come in any float type and strides."""
    if not isinstance(weights, IntegerFormat):
        return weight.to(torch_dtype(weights.cache.dtype))
    parts = [
        round_rotated(rows, held.bits, role.input_sizes())
        if held.is_rotated
        else quantise(rows, held.bits).restored()
        for held, rows in weights.split(weight, role)
    ]
    return torch.cat(parts)
