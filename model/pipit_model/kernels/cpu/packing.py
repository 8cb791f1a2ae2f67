"""Lays a matrix out as csrc/kernels.h describes it."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.dlpack import from_dlpack, to_dlpack  # type: ignore[attr-defined]

from pipit_model.kernels.cpu.memory import Slabs
from pipit_model.kernels.formats.integers import IntegerFormat
from pipit_model.kernels.formats.interface import WeightFormat
from pipit_model.kernels.formats.packer import BLOCK, GROUP, SPAN
from pipit_model.kernels.formats.role import ORDINARY, Role
from pipit_model.kernels.low_rank import LowRank

Capsule = Any  # a DLPack view, which keeps its tensor alive

_PANEL, _BUNDLE = 16, 8


class Weights(NamedTuple):
    inputs: int
    outputs: int
    items: Capsule
    unit: float = 1
    # Only for integers.
    bits: int = 0
    scales: Capsule = None
    centre: Capsule = None
    spread: Capsule = None
    below: "Weights | None" = None  # further outputs, in other bits, after whole groups of these
    is_row_major: bool = False


class Change(NamedTuple):
    down: Capsule
    up: Capsule
    first_ranks: Capsule
    unit: float


@dataclass(frozen=True)
class PackedMatrix:
    weights: Weights
    outputs: int
    bias: Capsule | None
    changes: dict[int, Change] = field(default_factory=dict)  # by adapter; recordings see it live
    rough: Weights | None = None  # a head's copy in four bits, which csrc/short_head.h explains


class CpuPacker:
    """Each method takes a weight [outputs, inputs]."""

    def __init__(self, quantise: Callable[[Capsule, bool, Capsule | None, Weights], None]) -> None:
        self._quantise = quantise
        self._memory = Slabs()

    def pack(self, weights: WeightFormat, weight: Tensor, role: Role = ORDINARY) -> Weights:
        if not isinstance(weights, IntegerFormat):
            return self._floats(weight, weights.cache.dtype)
        packed = None
        for held, rows in reversed(weights.split(weight, role)):
            sizes = role.input_sizes() if held.is_rotated else None
            packed = self.integers(rows, held.bits, sizes)._replace(below=packed)
        assert packed
        return packed

    def _floats(self, weight: Tensor, dtype: torch.dtype) -> Weights:
        outputs, inputs = weight.shape
        whole, rest = divmod(outputs, GROUP)
        grouped = self._memory.empty(whole + bool(rest), inputs, GROUP, dtype=dtype)
        grouped[:whole] = weight[: whole * GROUP].unflatten(0, (whole, GROUP)).mT
        if rest:
            grouped[whole] = 0
            grouped[whole, :, :rest] = weight[whole * GROUP :].T
        grouped, unit = _as_float16(grouped) if dtype == torch.bfloat16 else (grouped, 1.0)
        return Weights(inputs, outputs, to_dlpack(grouped), unit)

    def integers(self, weight: Tensor, bits: int, input_sizes: Tensor | None) -> Weights:
        """Those of 8 bits or fewer are rotated."""
        outputs, inputs = weight.shape
        stored = inputs + -inputs % (SPAN if bits <= 8 else _BUNDLE)
        groups, bundles, blocks = -(-outputs // GROUP), stored // _BUNDLE, -(-inputs // BLOCK)
        items = self._memory.empty(groups, bundles, bits * GROUP, dtype=torch.uint8)
        shapes = (groups, blocks, GROUP), (inputs,), (inputs,)
        scalings = (to_dlpack(torch.empty(shape, dtype=torch.float32)) for shape in shapes)
        packed = Weights(inputs, outputs, to_dlpack(items), 1, bits, *scalings)
        weight = weight.float() if weight.dtype == torch.float64 else weight
        transposed = weight.T.is_contiguous()
        source = weight.T if transposed else weight.contiguous()
        sizes = None if input_sizes is None else to_dlpack(input_sizes)
        self._quantise(to_dlpack(source), transposed, sizes, packed)
        return packed


def make_row_major(packed: Weights) -> Weights:
    """Transposes each group's words in place. That uses up the capsule, so `packed` is spent."""
    items = from_dlpack(packed.items)
    for words in items.flatten(1).view(torch.int32).numpy():
        words[:] = words.reshape(-1, GROUP).T.ravel()
    return packed._replace(items=to_dlpack(items), is_row_major=True)


def pack_change(change: LowRank, dtype: torch.dtype) -> Change:
    down, up = (factor.numpy() for factor in change)
    down = np.pad(down, ((0, -len(down) % _PANEL), (0, 0)))
    up = np.pad(up, ((0, -len(up) % GROUP), (0, len(down) - up.shape[1])))
    grouped = up.reshape(-1, GROUP, len(down)).swapaxes(1, 2)  # [groups, rank, GROUP]
    # A group keeps only the run of ranks that reaches it.
    reaches = np.asarray(grouped.any(2))
    first, last = reaches.argmax(1), len(down) - reaches[:, ::-1].argmax(1)
    reach = (last - first)[reaches.any(1)].max(initial=1)
    first = np.minimum(first, len(down) - reach)
    kept = grouped[np.arange(len(grouped))[:, None], first[:, None] + np.arange(reach)]
    panels = down.reshape(-1, _PANEL, down.shape[1]).swapaxes(1, 2)  # [panels, inputs, PANEL]
    # In units that bring them well inside float16's range.
    units = [math.ldexp(1, math.frexp(np.abs(factor).max())[1] - 8) for factor in (panels, kept)]
    factors = (
        torch.empty(factor.shape, dtype=dtype).copy_(torch.from_numpy(factor / unit))
        for factor, unit in zip((panels, kept), units, strict=True)
    )
    tensors = (*factors, torch.from_numpy(first.astype(np.int32)))
    return Change(*map(to_dlpack, tensors), math.prod(units))  # type: ignore[call-arg]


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
