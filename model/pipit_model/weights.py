"""Puts a checkpoint's parts on a backend's device."""

from typing import Any

import torch
from torch import Tensor

from pipit_model.checkpoint.layout import Part
from pipit_model.kernels.interface import Kernels, Norm
from pipit_model.spec import NormKind


def copy_to(kernels: Kernels[Any], tensor: Tensor) -> Tensor:
    """A copy, so that the model does not change with the file that was mapped."""
    return tensor.to(kernels.device, torch.float32, copy=True)


def load_norm(kernels: Kernels[Any], part: Part, kind: NormKind, epsilon: float) -> Norm:
    weight, bias = part.read()
    own_bias = None if bias is None else copy_to(kernels, bias)
    return Norm(kind, copy_to(kernels, weight), own_bias, epsilon)


def rotary_tables(
    kernels: Kernels[Any], frequencies: tuple[float, ...], context: int
) -> tuple[Tensor, Tensor]:
    # The angles are float32, as in training. Their cosines go through float64, so that they do not
    # depend on which float32 routine this processor has.
    positions = torch.arange(context, dtype=torch.float32)
    angles = torch.outer(positions, torch.tensor(frequencies)).double()
    return copy_to(kernels, angles.cos()), copy_to(kernels, angles.sin())
