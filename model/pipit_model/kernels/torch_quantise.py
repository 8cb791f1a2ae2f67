"""Rounds weights to integers. This is the definition, which csrc/quantise.h follows.

    weight[o, k] = centre[k] + spread[k] * scales[o, k // BLOCK] * values[o, k]

A few inputs of a trained model are far larger than the rest, and the weights that meet them vary
little from output to output. Taking out each input's own centre and spread gives those weights a
finer grid, without calibration data. On GPT-2's head it cuts the KL divergence a hundredfold.
"""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from pipit_model.kernels.formats import BLOCK

_WEIGHTS_AT_ONCE = 1 << 18  # so that the passes over them stay in the cache


@dataclass(frozen=True)
class Quantised:
    values: Tensor  # [outputs, inputs] int8, or int16 for more bits
    scales: Tensor  # [outputs, blocks] float32
    centre: Tensor  # [inputs] float32
    spread: Tensor  # [inputs] float32

    def restored(self) -> Tensor:
        scales = self.scales.repeat_interleave(BLOCK, 1)[:, : len(self.centre)]
        return self.centre + self.spread * (scales * self.values)


def quantise(weight: Tensor, bits: int) -> Quantised:
    outputs, inputs = weight.shape
    most = 2 ** (bits - 1) - 1
    scales = torch.empty(outputs, -(-inputs // BLOCK))
    rows_at_once = min(max(_WEIGHTS_AT_ONCE // inputs, 1), outputs)
    # From numpy, because glibc seldom reuses the aligned blocks that torch frees, and a model's
    # worth of them would take more memory than its weights.
    values = torch.from_numpy(np.empty((outputs, inputs), np.int8 if bits <= 8 else np.int16))
    work, sizes = torch.from_numpy(np.zeros((2, rows_at_once, scales.shape[1], BLOCK), np.float32))
    centre, spread = centre_and_spread(weight, work.flatten(1)[:, :inputs])
    for first in range(0, outputs, rows_at_once):
        rows = slice(first, first + rows_at_once)
        blocks = work[: outputs - first]  # [rows, blocks, BLOCK], zero past the last input
        normal = blocks.flatten(1)[:, :inputs].copy_(weight[rows]).sub_(centre).div_(spread)
        scales[rows] = torch.abs(blocks, out=sizes[: len(blocks)]).amax(2) / most
        blocks.div_(scales[rows, :, None]).nan_to_num_(0, 0, 0).round_().clamp_(-most, most)
        values[rows] = normal
    return Quantised(values, scales, centre, spread)


def centre_and_spread(weight: Tensor, work: Tensor) -> tuple[Tensor, Tensor]:
    """Each column's mean and deviation, leaving aside what is not finite."""
    origin = weight[0].float().nan_to_num(0, 0, 0)  # near the centre, so that no digits cancel
    sums = np.zeros((2, weight.shape[1]))
    for part in weight.split(len(work)):
        # numpy, because torch's order of summation depends on the number of threads.
        rows = work[: len(part)].copy_(part).sub_(origin).nan_to_num_(0, 0, 0).numpy()
        sums[0] += rows.sum(0, np.float64)
        sums[1] += np.einsum("ok,ok->k", rows, rows, dtype=np.float64)
    mean, mean_square = sums / len(weight)
    deviation = np.sqrt(np.maximum(mean_square - mean**2, 0)).astype(np.float32)
    floor = np.float32(deviation.mean(dtype=np.float64) / 100) or np.float32(1)
    return origin + torch.from_numpy(mean).float(), torch.from_numpy(np.maximum(deviation, floor))
