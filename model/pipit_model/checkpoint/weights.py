"""Puts a checkpoint's parts on a backend's device."""

import logging
import sys
import time
from collections.abc import Iterator, Sequence
from typing import Any, TypeVar

import numpy as np
from tqdm import tqdm

from pipit_model.checkpoint.parts import Part
from pipit_model.kernels.arrays import Array, HostArray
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


def copy_to(kernels: Kernels[Any], values: HostArray) -> Array:
    return kernels.from_host(values, np.float32)


def load_norm(
    kernels: Kernels[Any], part: Part, kind: NormKind, epsilon: float, offset: float = 0
) -> Norm:
    weight, bias = part.read()
    scale = copy_to(kernels, weight.astype(np.float32) + offset)
    return Norm(kind, scale, None if bias is None else copy_to(kernels, bias), epsilon)


def rotary_tables(
    kernels: Kernels[Any], rotation: Rotation, context: int, short_length: int | None = None
) -> tuple[Array, Array]:
    runs = [(min(short_length or context, context), rotation.frequencies)]
    if short_length and short_length < context:
        runs.append((context, rotation.long_frequencies))
    # The angles are float32, as in training. Their cosines go through float64, so that they do not
    # depend on which float32 routine this processor has.
    parts = [np.outer(np.arange(n, dtype=np.float32), np.array(f, np.float32)) for n, f in runs]
    angles, size = np.concatenate(parts, dtype=np.float64), rotation.magnitude
    return copy_to(kernels, np.cos(angles) * size), copy_to(kernels, np.sin(angles) * size)
