"""Weights in 8 bits, the same for every backend.

    weight[o, k] = centre[k] + spread[k] * scales[o, k // BLOCK] * values[o, k]

A few inputs of a trained model are far larger than the rest, and the weights that meet them vary
little from output to output. Taking out each input's own centre and spread gives those weights a
finer grid, without calibration data. On GPT-2's head it cuts the KL divergence a hundredfold.
"""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

BLOCK = 256  # inputs that share a scale; csrc/kernels.h has the same number

_SAMPLED_ROWS = 1024
_ROWS_AT_ONCE = 512


@dataclass(frozen=True)
class Quantised:
    values: Tensor  # [outputs, inputs] int8
    scales: Tensor  # [outputs, blocks] float32
    centre: Tensor  # [inputs] float32
    spread: Tensor  # [inputs] float32

    def restored(self) -> Tensor:
        scales = self.scales.repeat_interleave(BLOCK, 1)[:, : len(self.centre)]
        return self.centre + self.spread * (scales * self.values)


def cache_dtype(dtype: torch.dtype) -> torch.dtype:
    """Only weights are quantised."""
    return torch.float16 if dtype == torch.int8 else dtype


def quantise(weight: Tensor) -> Quantised:
    outputs, inputs = weight.shape
    # numpy, because torch's order of summation depends on the number of threads.
    sample = weight[:: max(outputs // _SAMPLED_ROWS, 1)].float().contiguous().numpy()
    sample = np.nan_to_num(sample, posinf=0, neginf=0).astype(np.float64)
    deviation = sample.std(0)
    deviation = np.maximum(deviation, deviation.mean() / 100) if deviation.any() else deviation + 1
    centre, spread = (torch.from_numpy(x).float() for x in (sample.mean(0), deviation))

    values = torch.empty(outputs, inputs, dtype=torch.int8)
    scales = torch.empty(outputs, -(-inputs // BLOCK))
    for first in range(0, outputs, _ROWS_AT_ONCE):
        rows = slice(first, first + _ROWS_AT_ONCE)
        normal = functional.pad((weight[rows].float() - centre) / spread, (0, -inputs % BLOCK))
        blocks = normal.unflatten(1, (-1, BLOCK))  # [rows, blocks, BLOCK]
        scales[rows] = blocks.abs().amax(2) / 127
        rounded = blocks.div_(scales[rows, :, None]).nan_to_num_(0, 0, 0).round_()
        values[rows] = rounded.flatten(1)[:, :inputs]
    return Quantised(values, scales, centre, spread)
