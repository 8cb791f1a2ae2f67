"""Rounds weights to four or eight bits. This is the definition, which csrc/quantise.h follows.

    weight[o] = centre + spread * rotate(scales[o, k // BLOCK] * levels[o, k])

Rotating a block mixes its inputs, so any block looks like normal noise. Then one scale serves 256
weights, and in four bits one table of levels serves every matrix. The activations are rotated to
match, which also spreads their outliers, so that they fit in a byte.
"""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from pipit_model.kernels.formats import BLOCK, SPAN
from pipit_model.kernels.torch_quantise import centre_and_spread

Floats = NDArray[np.float32]

# With their negatives. On normal noise, these are as good as the best 16 real numbers.
_LEVELS = np.array([1, 3, 5, 7, 9, 12, 15, 20], np.float32)
_MIDPOINTS = (_LEVELS[:-1] + _LEVELS[1:]) / 2
_DEVIATION = np.float32(7.4)  # of the noise that they suit
_FITS = 2


def round_rotated(weight: Tensor, bits: int, input_sizes: Floats | None) -> Tensor:
    outputs, inputs = weight.shape
    measured = centre_and_spread(weight, torch.empty(min(outputs, 64), inputs))
    centre, deviation = (figure.numpy()[:, None] for figure in measured)
    sizes = np.float32(1) if input_sizes is None else input_sizes[:, None]
    # This balances the weights against the activations, whose errors multiply.
    spread = np.sqrt(deviation / sizes) * _signs(inputs)[:, None]
    restored = np.empty((inputs, outputs), np.float32)
    with np.errstate(all="ignore"):
        for first in range(0, inputs, BLOCK):
            part = slice(first, first + BLOCK)
            block = (weight[:, part].T.float().numpy() - centre[part]) / spread[part]
            padded = np.zeros((-(-len(block) // SPAN) * SPAN, max(outputs, 2)), np.float32)
            padded[: len(block), :outputs] = block  # numpy would sum a lone column in another order
            rounded = _round_block(padded, bits)[: len(block), :outputs]
            restored[part] = centre[part] + spread[part] * rounded
    return torch.from_numpy(restored).T


def _signs(count: int) -> Floats:
    """Scattered, so that inputs which are all alike do not turn into one large value."""
    hashes = np.arange(count, dtype=np.uint32) ** 2 * np.uint32(0x9E3779B1)
    return np.where(hashes >> 31, -1, 1).astype(np.float32)


def _round_block(block: Floats, bits: int) -> Floats:
    """[inputs, outputs]"""
    levels, scale = (_fit_levels if bits == 4 else _fit_bytes)(_rotate(block))
    scale /= np.float32(len(block) & -len(block))  # rotating twice multiplies by that
    return _rotate(levels) * scale


def _fit_levels(turned: Floats) -> tuple[Floats, Floats]:
    size, energy = np.abs(turned), np.square(turned).sum(0)
    scale = np.sqrt(energy / np.float32(len(turned))) / _DEVIATION
    for _ in range(_FITS):
        levels = _LEVELS[(size > _MIDPOINTS[:, None, None] * scale).sum(0)]
        # Least squares would shrink every product by 1%. This leaves them unbiased.
        scale = np.where(energy == 0, 0, energy / (levels * size).sum(0))
    return np.where(turned > 0, levels, -levels), scale


def _fit_bytes(turned: Floats) -> tuple[Floats, Floats]:
    largest = np.abs(turned).max(0)
    scale = np.where(np.isfinite(largest), largest / np.float32(127), np.float32("nan"))
    return np.nan_to_num(turned / scale, posinf=0, neginf=0).clip(-127, 127).round(), scale


def _rotate(block: Floats) -> Floats:
    """Hadamard's transform, over runs of the largest power of two that divides the inputs."""
    half = 1
    while len(block) % (2 * half) == 0:
        low, high = block.reshape(-1, 2, half * block.shape[1]).swapaxes(0, 1)
        block = np.stack([low + high, low - high], 1).reshape(block.shape)
        half *= 2
    return block
