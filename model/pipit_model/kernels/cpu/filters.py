"""Turns a convolution's weights into the matrices that csrc/convolution.h multiplies."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from pipit_model.kernels.arrays import HostArray
from pipit_model.kernels.formats import GROUP, PANEL
from pipit_model.kernels.picture_windows import Window

# By the side of Winograd's squares: how three taps are mixed; the formats fine enough for the
# rounding that this magnifies; and the fewest outputs that repay reading the larger matrices.
_MIXES: dict[int, list[list[float]]] = {
    2: [[1, 0, 0], [1 / 2, 1 / 2, 1 / 2], [1 / 2, -1 / 2, 1 / 2], [0, 0, 1]],
    4: [
        [1 / 4, 0, 0],
        [-1 / 6, -1 / 6, -1 / 6],
        [-1 / 6, 1 / 6, -1 / 6],
        [1 / 24, 1 / 12, 1 / 6],
        [1 / 24, -1 / 12, 1 / 6],
        [0, 0, 1],
    ],
}
_SUITS = {4: (("float32",), 400), 2: (("float32", "float16", "int16"), 49)}


class Band(NamedTuple):
    """Neighbouring groups of a convolution, as one dense convolution."""

    first_channel: int
    channels: int
    first_output: int
    matrices: list[HostArray]  # each [outputs, inputs]


def bands(weight: HostArray, window: Window, shape: tuple[int, ...], dtype: str) -> Iterator[Band]:
    groups = shape[0] // weight.shape[1]
    outputs = len(weight) // groups
    merged = min(GROUP // math.gcd(GROUP, outputs), groups)  # so that bands meet between GROUPs
    is_plain = all(axis[:3] == (3, 1, 1) for axis in (window.down, window.across))
    places = math.prod(window.places(*shape[1:]))
    sides = [
        side for side, (dtypes, least) in _SUITS.items() if dtype in dtypes and places >= least
    ]
    for first in range(0, groups, merged):
        band = weight[first * outputs : (first + merged) * outputs]
        dense = _block_diagonal(band.reshape(-1, outputs, *weight.shape[1:]))
        if is_plain and sides and not (dense.shape[0] % PANEL or dense.shape[1] % PANEL):
            rows = _mixed(dense.transpose(2, 3, 0, 1).copy(), sides[0])
            matrices = [matrix for row in rows for matrix in _mixed(row, sides[0])]
        else:
            matrices = [np.moveaxis(dense, 1, 3).reshape(len(dense), -1)]
        yield Band(first * weight.shape[1], dense.shape[1], first * outputs, matrices)


def _block_diagonal(groups: HostArray) -> HostArray:
    count, outputs, inputs, *kernel = groups.shape
    if count == 1:
        return groups.squeeze(0)
    dense = np.zeros((count, outputs, count, inputs, *kernel), np.float32)
    for at, group in enumerate(groups):
        dense[at, :, at] = group
    return dense.reshape(count * outputs, count * inputs, *kernel)


def _mixed(taps: HostArray, side: int) -> list[HostArray]:
    """Value by value, since a matrix product's bits would depend on the processor."""
    return [taps[0] * a + taps[1] * b + taps[2] * c for a, b, c in _MIXES[side]]
