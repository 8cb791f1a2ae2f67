"""Puts a checkpoint's parts on a backend's device."""

import logging
import sys
import time
from collections.abc import Iterator, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor
from tqdm import tqdm

from pipit_model.checkpoint.parts import Part
from pipit_model.kernels.definitions import NormKind, Rotation
from pipit_model.kernels.interface import Kernels, Norm

logger = logging.getLogger(__name__)

Layer = TypeVar("Layer")

_QUIET_SECONDS = 2


def with_progress(layers: Sequence[Layer]) -> Iterator[Layer]:
    """A load that takes a while shows a bar on a terminal, and elsewhere lines in the log."""
    if sys.stderr.isatty():
        yield from tqdm(layers, "loading", unit="layer", leave=False, delay=_QUIET_SECONDS)
        return
    due = time.monotonic() + _QUIET_SECONDS
    for done, layer in enumerate(layers):
        if time.monotonic() >= due:
            logger.info("Loaded %d of %d layers", done, len(layers))
            due = time.monotonic() + _QUIET_SECONDS
        yield layer


def copy_to(kernels: Kernels[Any], tensor: Tensor) -> Tensor:
    """A copy, so that the model does not change with the file that was mapped."""
    return tensor.to(kernels.device, torch.float32, copy=True)


def load_norm(
    kernels: Kernels[Any], part: Part, kind: NormKind, epsilon: float, offset: float = 0
) -> Norm:
    weight, bias = part.read()
    bias = None if bias is None else copy_to(kernels, bias)
    return Norm(kind, copy_to(kernels, weight) + offset, bias, epsilon)


def rotary_tables(
    kernels: Kernels[Any], rotation: Rotation, context: int, short_length: int | None = None
) -> tuple[Tensor, Tensor]:
    runs = [(min(short_length or context, context), rotation.frequencies)]
    if short_length and short_length < context:
        runs.append((context, rotation.long_frequencies))
    # The angles are float32, as in training. Their cosines go through float64, so that they do not
    # depend on which float32 routine this processor has.
    parts = [torch.outer(torch.arange(n).float(), torch.tensor(speeds)) for n, speeds in runs]
    angles, size = torch.cat(parts).double(), rotation.magnitude
    return copy_to(kernels, angles.cos().mul_(size)), copy_to(kernels, angles.sin().mul_(size))
