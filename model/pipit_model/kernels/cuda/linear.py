# mypy: allow-untyped-decorators
"""The matrix product, with its bias, activation, gate and residual."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from pipit_model.kernels.cuda.matrix import Matrix, restore
from pipit_model.kernels.definitions import Activation


class Tile(NamedTuple):
    rows: int
    outputs: int
    inputs: int
    warps: int
    stages: int


# Narrow and deep, so that even a small matrix is read by many multiprocessors at once.
_SMALL = Tile(16, 16, 256, warps=2, stages=4)
_SMALL_INT8 = _SMALL._replace(inputs=128)  # restoring the weights takes registers
_MEDIUM = Tile(64, 32, 128, warps=4, stages=4)
_LARGE = Tile(128, 128, 64, warps=8, stages=3)
_LARGE_GATED = _LARGE._replace(outputs=64)  # two sums have to fit in the registers
# Exact float32 products cannot use the tensor cores, and keep their operands in registers.
_FLOAT32 = Tile(32, 32, 16, warps=4, stages=3)
_ENOUGH_PROGRAMS = 96


def choose_tile(rows: int, outputs: int, dtype: torch.dtype, fixed_order: bool) -> Tile:
    """With `fixed_order`, a row meets the same instructions however many rows there are."""
    if dtype == torch.float32:
        return _FLOAT32
    if fixed_order:
        return _MEDIUM
    if rows <= _SMALL.rows:
        return _SMALL
    programs = -(-rows // _LARGE.rows) * -(-outputs // _LARGE.outputs)
    return _LARGE if rows > _MEDIUM.rows and programs >= _ENOUGH_PROGRAMS else _MEDIUM


def linear(
    x: Tensor,
    layer: Matrix,
    activation: Activation | None,
    gate: Matrix | None,
    residual: Tensor | None,
    fixed_order: bool,
) -> Tensor:
    rows, (outputs, inputs) = x.shape[0], layer.weight.shape
    dtype = layer.dtype
    # An activation feeds the next product, which would round it anyway.
    is_operand = activation is not None and residual is None
    out = x.new_empty((rows, outputs), dtype=dtype if is_operand else torch.float32)
    if rows:
        tile = choose_tile(rows, outputs, dtype, fixed_order)
        if gate and tile is _LARGE:
            tile = _LARGE_GATED
        elif layer.scalings is not None and tile is _SMALL:
            tile = _SMALL_INT8
        # Rows vary fastest, so the programs that share weights run together.
        _linear[-(-rows // tile.rows), -(-outputs // tile.outputs)](
            x.to(dtype),
            layer.weight,
            layer.scalings,
            layer.bias,
            gate.weight if gate else None,
            gate.scalings if gate else None,
            gate.bias if gate else None,
            residual,
            out,
            rows,
            outputs,
            inputs,
            activation,
            tile.rows,
            tile.outputs,
            tile.inputs,
            num_warps=tile.warps,
            num_stages=tile.stages,
        )
    return out


@triton.jit(do_not_specialize=["rows"])
def _linear(
    x: tl.tensor,
    weight: tl.tensor,
    scalings: tl.tensor,
    bias: tl.tensor,
    gate_weight: tl.tensor,
    gate_scalings: tl.tensor,
    gate_bias: tl.tensor,
    residual: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,
    outputs: tl.tensor,
    inputs: tl.tensor,
    ACTIVATION: tl.constexpr,
    ROWS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
) -> None:
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    column = tl.program_id(1) * OUTPUTS + tl.arange(0, OUTPUTS)
    has_row, has_column = row < rows, column < outputs
    depth = tl.arange(0, INPUTS)
    x_at = row.to(tl.int64)[:, None] * inputs + depth[None, :]  # [ROWS, INPUTS]
    weight_at = column.to(tl.int64)[None, :] * inputs + depth[:, None]  # [INPUTS, OUTPUTS]

    y = tl.zeros((ROWS, OUTPUTS), tl.float32)
    gated = tl.zeros((ROWS, OUTPUTS), tl.float32)
    for first in range(0, inputs, INPUTS):
        inside = depth < inputs - first
        left = tl.load(x + first + x_at, has_row[:, None] & inside[None, :], other=0.0)
        has_weight = inside[:, None] & has_column[None, :]
        right = tl.load(weight + first + weight_at, has_weight, other=0.0)
        # A tile's inputs never straddle two blocks of scales.
        where = (
            inputs,
            first + depth[:, None],
            inside[:, None],
            first,
            column[None, :],
            has_column[None, :],
        )
        if scalings is not None:
            right = restore(right, scalings, *where).to(left.dtype)
        y = tl.dot(left, right, y, input_precision="ieee")  # float32 would default to TF32
        if gate_weight is not None:
            right = tl.load(gate_weight + first + weight_at, has_weight, other=0.0)
            if gate_scalings is not None:
                right = restore(right, gate_scalings, *where).to(left.dtype)
            gated = tl.dot(left, right, gated, input_precision="ieee")

    if bias is not None:
        y += tl.load(bias + column, has_column, other=0.0)[None, :]
    if gate_bias is not None:
        gated += tl.load(gate_bias + column, has_column, other=0.0)[None, :]
    if gate_weight is not None:
        y *= _activate(gated, ACTIVATION)
    else:
        y = _activate(y, ACTIVATION)
    out_at = row.to(tl.int64)[:, None] * outputs + column[None, :]
    has_out = has_row[:, None] & has_column[None, :]
    if residual is not None:
        y += tl.load(residual + out_at, has_out, other=0.0)
    tl.store(out + out_at, y, has_out)


@triton.jit
def _activate(x: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    if ACTIVATION == "gelu_tanh":
        # (1 + tanh(z)) / 2 is sigmoid(2 * z), and the factor is 2 * sqrt(2 / pi).
        x *= tl.sigmoid(1.5957691216057308 * (x + 0.044715 * x * x * x))
    elif ACTIVATION == "gelu":
        x *= 0.5 + 0.5 * tl.erf(x * 0.7071067811865476)
    elif ACTIVATION == "silu":
        x *= tl.sigmoid(x)
    elif ACTIVATION == "relu":
        x = tl.where(x < 0, 0.0, x)  # unlike a maximum, this keeps NaN
    return x
