# mypy: allow-untyped-decorators
"""The matrix product, with its bias, activation, gate and residual."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from pipit_model.kernels.cuda.launching import (
    await_inputs,
    has_large_shared_memory,
    launch_options,
    prefetch,
)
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
_SMALL_FOR_MANY_OUTPUTS = Tile(16, 64, 128, warps=4, stages=4)
_MEDIUM = Tile(64, 32, 128, warps=4, stages=4)
_LARGE = Tile(128, 128, 64, warps=8, stages=3)
# Exact float32 products cannot use the tensor cores, and keep their operands in registers.
_FLOAT32 = Tile(32, 32, 16, warps=4, stages=3)
# Weights that are widened in registers are summed in another order by the instruction that Hopper
# uses for four warps. With two warps, every tile uses one instruction and gives the same bits.
_INT8 = [Tile(16, 32, 128, 2, 4), Tile(32, 32, 128, 2, 4), Tile(128, 32, 64, 2, 3)]
_ENOUGH_PROGRAMS = 96
_DEEP_STAGES = 6
_MOST_PREFETCHED_BYTES = 6 << 20  # fetching a larger matrix early slows the kernel before it
_PREFETCHERS = tl.constexpr(128)


def choose_tile(rows: int, layer: Matrix, is_gated: bool) -> Tile:
    """The tiles were timed on an H100. Those of one format all sum in the same order."""
    outputs = layer.weight.shape[0]
    if layer.dtype == torch.float32:
        return _FLOAT32
    if layer.scalings is not None:
        tile = next((tile for tile in _INT8 if rows <= tile.rows), _INT8[-1])
        return tile._replace(rows=min(tile.rows, 64)) if is_gated else tile
    if rows > _MEDIUM.rows:
        programs = -(-rows // _LARGE.rows) * -(-outputs // _LARGE.outputs)
        if programs < _ENOUGH_PROGRAMS:
            return _MEDIUM
        tile = _LARGE if has_large_shared_memory() else _LARGE._replace(inputs=32, stages=4)
        return tile._replace(outputs=64) if is_gated else tile  # two sums fill the registers
    tile = _SMALL if rows <= _SMALL.rows else _MEDIUM
    if not has_large_shared_memory():
        return tile
    if tile is _SMALL and outputs > _ENOUGH_PROGRAMS * _SMALL_FOR_MANY_OUTPUTS.outputs:
        return _SMALL_FOR_MANY_OUTPUTS
    return tile._replace(stages=_DEEP_STAGES)


def linear(
    x: Tensor,
    layer: Matrix,
    activation: Activation | None = None,
    gate: Matrix | None = None,
    residual: Tensor | None = None,
    changes: tuple[Tensor, Tensor] | None = None,
) -> Tensor:
    rows, (outputs, inputs) = x.shape[0], layer.weight.shape
    dtype = layer.dtype
    # An activation feeds the next product, which would round it anyway.
    is_operand = activation is not None and residual is None
    out = x.new_empty((rows, outputs), dtype=dtype if is_operand else torch.float32)
    if rows:
        tile = choose_tile(rows, layer, is_gated=gate is not None)
        row_bytes = inputs * layer.weight.itemsize
        is_small = row_bytes * outputs * (2 if gate else 1) <= _MOST_PREFETCHED_BYTES
        # Rows vary fastest, so the programs that share weights run together.
        _linear[-(-rows // tile.rows), -(-outputs // tile.outputs)](
            x.to(dtype),
            layer.weight,
            layer.scalings,
            layer.bias,
            gate.weight if gate else None,
            gate.scalings if gate else None,
            gate.bias if gate else None,
            # Not None, which would be another kernel to compile when an adapter is first used.
            *(changes or (x.new_empty(0, dtype=torch.float32),) * 2),
            residual,
            out,
            int(changes is not None),
            row_bytes if is_small and row_bytes % 16 == 0 else 0,
            rows,
            outputs,
            inputs,
            activation,
            tile.rows,
            tile.outputs,
            tile.inputs,
            **launch_options(warps=tile.warps),
            num_stages=tile.stages,
        )
    return out


@triton.jit(do_not_specialize=["has_changes", "bytes_ahead", "rows"])
def _linear(
    x: tl.tensor,
    weight: tl.tensor,
    scalings: tl.tensor,
    bias: tl.tensor,
    gate_weight: tl.tensor,
    gate_scalings: tl.tensor,
    gate_bias: tl.tensor,
    change: tl.tensor,
    gate_change: tl.tensor,
    residual: tl.tensor,
    out: tl.tensor,
    has_changes: tl.tensor,
    bytes_ahead: tl.tensor,
    rows: tl.tensor,
    outputs: tl.tensor,
    inputs: tl.tensor,
    ACTIVATION: tl.constexpr,
    ROWS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    if CHAINED:
        # The weights do not depend on the kernel before, so memory need not idle while it ends.
        nth = tl.arange(0, _PREFETCHERS)
        output = tl.program_id(1) * OUTPUTS + nth
        is_wanted = (nth < OUTPUTS) & (output < outputs) & (tl.program_id(0) == 0)
        prefetch(weight + output.to(tl.int64) * inputs, tl.where(is_wanted, bytes_ahead, 0))
        if gate_weight is not None:
            prefetch(
                gate_weight + output.to(tl.int64) * inputs, tl.where(is_wanted, bytes_ahead, 0)
            )
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    column = tl.program_id(1) * OUTPUTS + tl.arange(0, OUTPUTS)
    has_row, has_column = row < rows, column < outputs
    depth = tl.arange(0, INPUTS)
    x_at = row.to(tl.int64)[:, None] * inputs + depth[None, :]  # [ROWS, INPUTS]
    weight_at = column.to(tl.int64)[None, :] * inputs + depth[:, None]  # [INPUTS, OUTPUTS]

    if bias is not None:
        shift = tl.load(bias + column, has_column, other=0.0)[None, :]
    await_inputs(CHAINED)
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

    out_at = row.to(tl.int64)[:, None] * outputs + column[None, :]
    has_out = has_row[:, None] & has_column[None, :]
    if has_changes:
        y += tl.load(change + out_at, has_out, other=0.0)
        if gate_weight is not None:
            gated += tl.load(gate_change + out_at, has_out, other=0.0)
    if bias is not None:
        y += shift
    if gate_bias is not None:
        gated += tl.load(gate_bias + column, has_column, other=0.0)[None, :]
    if gate_weight is not None:
        y *= _activate(gated, ACTIVATION)
    else:
        y = _activate(y, ACTIVATION)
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
    elif ACTIVATION == "sigmoid":
        x = tl.sigmoid(x)
    elif ACTIVATION == "relu":
        x = tl.where(x < 0, 0.0, x)  # unlike a maximum, this keeps NaN
    elif ACTIVATION == "tanh":
        x = 2 * tl.sigmoid(2 * x) - 1
    return x
