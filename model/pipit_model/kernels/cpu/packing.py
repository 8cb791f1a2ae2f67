"""Lays a matrix out as csrc/kernels.h describes it."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils.dlpack import to_dlpack  # type: ignore[attr-defined]

from pipit_model.kernels.cpu.memory import Slabs
from pipit_model.kernels.quantise import quantise

Capsule = Any  # a DLPack view, which keeps its tensor alive

_GROUP = 64


@dataclass(frozen=True)
class PackedMatrix:
    inputs: int
    outputs: int
    # The inputs and outputs again, the weights, their unit and the bias; then int8's scalings.
    arguments: tuple[Any, ...]


def pack(weight: Tensor, bias: Tensor | None, dtype: torch.dtype, memory: Slabs) -> PackedMatrix:
    outputs, inputs = weight.shape
    if dtype == torch.int8:
        small = quantise(weight)
        # Two neighbouring inputs are multiplied at once, so they travel as one 16-bit item.
        even = functional.pad(small.values, (0, 1)) if inputs % 2 else small.values
        grouped = _by_group(even.view(torch.int16), torch.int16, memory)
        scalings = [_by_group(small.scales, torch.float32, memory), small.centre, small.spread]
    else:
        grouped, scalings = _by_group(weight, dtype, memory), []
    grouped, unit = _as_float16(grouped) if dtype == torch.bfloat16 else (grouped, 1.0)
    own_bias = None if bias is None else to_dlpack(bias.to(torch.float32, copy=True))
    arguments = (inputs, outputs, to_dlpack(grouped), unit, own_bias, *map(to_dlpack, scalings))
    return PackedMatrix(inputs, outputs, arguments)


def _as_float16(weights: Tensor) -> tuple[Tensor, float]:
    """Turns bfloat16, in place, into float16 multiples of the unit that it also returns.

    Widening those takes one instruction and not two. Every weight above a billionth of the
    largest stays exact, and the others are off by far less than a float32 sum can show.
    """
    largest = float(torch.stack(weights.aminmax()).abs().max())
    if not 2**-60 < largest < 2**60:  # or NaN
        return weights, 1.0
    unit = math.ldexp(1, math.frexp(largest)[1] - 15)
    return weights.view(torch.float16).copy_(weights.div_(unit)), unit


def _by_group(matrix: Tensor, dtype: torch.dtype, memory: Slabs) -> Tensor:
    """[outputs, depth] -> [groups, depth, _GROUP], with zeros after the last output."""
    whole, rest = divmod(len(matrix), _GROUP)
    grouped = memory.empty(whole + bool(rest), matrix.shape[1], _GROUP, dtype=dtype)
    grouped[:whole] = matrix[: whole * _GROUP].unflatten(0, (whole, _GROUP)).mT
    if rest:
        grouped[whole] = 0
        grouped[whole, :, :rest] = matrix[whole * _GROUP :].T
    return grouped
