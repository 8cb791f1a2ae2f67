# mypy: allow-untyped-decorators
"""A matrix on the GPU, and how a kernel reads its weights."""

from dataclasses import dataclass, field

import torch
import triton
import triton.language as tl
from torch import Tensor

from pipit_model.kernels.formats import BLOCK, WeightFormat
from pipit_model.kernels.torch_arrays import torch_dtype
from pipit_model.kernels.torch_quantise import quantise

_BLOCK = tl.constexpr(BLOCK)


@dataclass(frozen=True)
class Matrix:
    weight: Tensor  # [outputs, inputs], contiguous
    dtype: torch.dtype  # what it is multiplied in; integers are widened in registers
    bias: Tensor | None  # [outputs] float32
    # For int8 weights, end to end in float32: the centre, the spread, and the scales.
    scalings: Tensor | None = None
    # By adapter, the two factors of its low-rank change: down and then up.
    changes: dict[int, tuple["Matrix", "Matrix"]] = field(default_factory=dict)


def pack(
    weight: Tensor, bias: Tensor | None, weights: WeightFormat, device: torch.device
) -> Matrix:
    stored = multiplied = torch_dtype(weights.dtype)
    scalings = None
    if weights.bits:
        small = quantise(weight, weights.bits)
        weight, stored = small.values, small.values.dtype
        scalings = torch.cat([small.centre, small.spread, small.scales.flatten()]).to(device)
    return Matrix(
        torch.empty(weight.shape, dtype=stored, device=device).copy_(weight),
        multiplied,
        None if bias is None else bias.to(device, torch.float32, copy=True),
        scalings,
    )


@triton.jit
def restore(
    values: tl.tensor,
    scalings: tl.tensor,
    inputs: tl.tensor,
    input: tl.tensor,
    has_input: tl.tensor,
    first_input: tl.tensor,
    output: tl.tensor,
    has_output: tl.tensor,
) -> tl.tensor:
    """Int8 `values` as float32. `first_input` is any input in the same block as `input`."""
    centre = tl.load(scalings + input, has_input, other=0.0)
    spread = tl.load(scalings + inputs + input, has_input, other=0.0)
    scale_at = 2 * inputs + output * tl.cdiv(inputs, _BLOCK) + first_input // _BLOCK
    scale = tl.load(scalings + scale_at, has_output, other=0.0)
    return centre + spread * (scale * values.to(tl.float32))
