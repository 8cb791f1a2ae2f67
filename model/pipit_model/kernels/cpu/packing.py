"""Lays a matrix out as csrc/kernels.h describes it."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from pipit_model.kernels.arrays import Arrays, DType, HostArray
from pipit_model.kernels.cpu.arrays import Convert
from pipit_model.kernels.cpu.memory import Slabs, aligned_empty
from pipit_model.kernels.formats import (
    BFLOAT16,
    BLOCK,
    GROUP,
    ORDINARY,
    PANEL,
    SPAN,
    Role,
    WeightFormat,
)
from pipit_model.kernels.interface import LowRank

_BUNDLE = 8


class Weights(NamedTuple):
    inputs: int
    outputs: int
    items: HostArray
    unit: float = 1
    # Only for integers.
    bits: int = 0
    scales: HostArray | None = None
    centre: HostArray | None = None
    spread: HostArray | None = None
    below: "Weights | None" = None  # further outputs, in other bits, after whole groups of these
    is_row_major: bool = False


class Change(NamedTuple):
    down: HostArray
    up: HostArray
    first_ranks: HostArray
    unit: float


@dataclass(frozen=True)
class PackedMatrix:
    weights: Weights
    outputs: int
    bias: HostArray | None
    changes: dict[int, Change] = field(default_factory=dict)  # by adapter; recordings see it live
    rough: Weights | None = None  # a head's copy in four bits, which csrc/short_head.h explains


# csrc/quantise.h. It takes a weight, whether that is transposed, the input sizes, and what to fill.
Quantise = Callable[[HostArray, bool, HostArray | None, Weights], None]


class CpuPacker:
    """Each method takes a weight [outputs, inputs]."""

    def __init__(self, quantise: Quantise, convert: Convert) -> None:
        self._quantise, self._convert = quantise, convert
        self._memory = Slabs()

    def pack(self, weights: WeightFormat, weight: HostArray, role: Role = ORDINARY) -> Weights:
        if not weights.bits:
            return self._floats(weight, weights.dtype)
        packed = None
        for held, rows in reversed(weights.split(weight, role)):
            sizes = role.input_sizes() if held.is_rotated else None
            packed = self.integers(rows, held.bits, sizes)._replace(below=packed)
        assert packed
        return packed

    def _floats(self, weight: HostArray, dtype: DType) -> Weights:
        outputs, inputs = weight.shape
        items = self._memory.empty(-(-outputs // GROUP), inputs, GROUP, dtype=dtype)
        packed = self._fill(Weights(inputs, outputs, items), weight)
        return self._as_float16(packed) if dtype == BFLOAT16.dtype else packed

    def _as_float16(self, packed: Weights) -> Weights:
        """Turns bfloat16, in place, into float16 multiples of a unit.

        Widening those takes one instruction and not two. Every weight above a billionth of the
        largest stays exact, and the others are off by far less than a float32 sum can show.
        """
        # Floats of one sign are in the order of their bits, and numpy compares integers faster.
        items = packed.items.ravel()
        extremes = [items[items.view(bits).argmax()] for bits in (np.int16, np.uint16)]
        largest = float(np.abs(np.array(extremes, np.float32)).max())
        if not 2**-60 < largest < 2**60:  # or NaN
            return packed
        unit = math.ldexp(1, math.frexp(largest)[1] - 15)
        self._convert(items, 1 / unit, items.view(np.float16))
        return packed._replace(items=packed.items.view(np.float16), unit=unit)

    def integers(self, weight: HostArray, bits: int, input_sizes: HostArray | None) -> Weights:
        """Those of 8 bits or fewer are rotated."""
        outputs, inputs = weight.shape
        stored = inputs + -inputs % (SPAN if bits <= 8 else _BUNDLE)
        groups, bundles, blocks = -(-outputs // GROUP), stored // _BUNDLE, -(-inputs // BLOCK)
        items = self._memory.empty(groups, bundles, bits * GROUP, dtype=np.uint8)
        scales = aligned_empty((groups, blocks, GROUP), np.float32)
        centre, spread = (aligned_empty((inputs,), np.float32) for _ in range(2))
        packed = Weights(inputs, outputs, items, 1, bits, scales, centre, spread)
        return self._fill(packed, weight, input_sizes)

    def _fill(
        self, packed: Weights, weight: HostArray, input_sizes: HostArray | None = None
    ) -> Weights:
        weight = weight.astype(np.float32) if weight.dtype == np.float64 else weight
        is_transposed = weight.flags.f_contiguous
        source = weight.T if is_transposed else np.ascontiguousarray(weight)
        self._quantise(source, is_transposed, input_sizes, packed)
        return packed


def make_row_major(packed: Weights) -> Weights:
    """Transposes each group's words in place."""
    for words in packed.items.reshape(len(packed.items), -1).view(np.int32):
        words[:] = words.reshape(-1, GROUP).T.ravel()
    return packed._replace(is_row_major=True)


def pack_change(change: LowRank, arrays: Arrays, dtype: DType) -> Change:
    down, up = change
    down = np.pad(down, ((0, -len(down) % PANEL), (0, 0)))
    up = np.pad(up, ((0, -len(up) % GROUP), (0, len(down) - up.shape[1])))
    grouped = up.reshape(-1, GROUP, len(down)).swapaxes(1, 2)  # [groups, rank, GROUP]
    # A group keeps only the run of ranks that reaches it.
    reaches = np.asarray(grouped.any(2))
    first, last = reaches.argmax(1), len(down) - reaches[:, ::-1].argmax(1)
    reach = (last - first)[reaches.any(1)].max(initial=1)
    first = np.minimum(first, len(down) - reach)
    kept = grouped[np.arange(len(grouped))[:, None], first[:, None] + np.arange(reach)]
    panels = down.reshape(-1, PANEL, down.shape[1]).swapaxes(1, 2)  # [panels, inputs, PANEL]
    # In units that bring them well inside float16's range.
    down_unit, up_unit = (math.ldexp(1, math.frexp(np.abs(x).max())[1] - 8) for x in (panels, kept))
    return Change(
        down=arrays.from_host(panels / down_unit, dtype),
        up=arrays.from_host(kept / up_unit, dtype),
        first_ranks=first.astype(np.int32),
        unit=down_unit * up_unit,
    )
