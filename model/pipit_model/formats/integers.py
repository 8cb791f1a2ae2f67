"""Weights as integers with a scale for each block."""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from pipit_model.formats.floats import FLOAT16, FloatFormat
from pipit_model.formats.packer import BLOCK, SHORT_HEAD_FROM, Packer, Weights
from pipit_model.formats.role import ORDINARY, Role

if TYPE_CHECKING:
    from torch import Tensor

_PANEL, _SCALE_BYTES = 16, 12  # as in csrc/kernels.h


@dataclass(frozen=True)
class IntegerFormat:
    name: str
    bits: int
    attention_bits: int
    is_rotated: bool = False  # which lets the activations be bytes too
    # For a head that is drawn from. Most draws read few of its rows, so they can be finer.
    head: "IntegerFormat | None" = None
    cache: FloatFormat = FLOAT16

    def with_cache(self, cache: FloatFormat) -> "IntegerFormat":
        return replace(self, cache=cache)

    def with_attention_bits(self, bits: int) -> "IntegerFormat":
        return replace(self, attention_bits=bits)

    def kv_bytes(self, head_dim: int) -> int:
        if not self.attention_bits:
            return self.cache.kv_bytes(head_dim)
        return 2 * (head_dim + -head_dim % _PANEL) * self.attention_bits // 8 + _SCALE_BYTES

    def bytes_for(self, parameters: int, sensitive: int = 0) -> int:
        return parameters * self.bits // 8 + parameters // BLOCK * 4

    def extra_head_bytes(self, outputs: int, inputs: int) -> int:
        count = outputs * inputs
        finer = self.head.bytes_for(count) - self.bytes_for(count) if self.head else 0
        return finer + (replace(self, bits=4).bytes_for(count) if outputs >= SHORT_HEAD_FROM else 0)

    def rounded(self, weight: "Tensor", role: Role = ORDINARY) -> "Tensor":
        from pipit_model.formats.quantise import quantise
        from pipit_model.formats.quantise_rotated import round_rotated

        if self.head and role.is_drawn_from:
            return self.head.rounded(weight)
        if self.is_rotated:
            return round_rotated(weight, self.bits, role.input_sizes())
        return quantise(weight, self.bits).restored()

    def pack(self, weight: "Tensor", packer: Packer[Weights], role: Role = ORDINARY) -> Weights:
        if self.head and role.is_drawn_from:
            return self.head.pack(weight, packer)
        return packer.integers(weight, self.bits, role.input_sizes() if self.is_rotated else None)


# Named for what is multiplied. Wider weights would overflow a block's int32 sum.
INT16 = IntegerFormat("int16", bits=12, attention_bits=16)
INT8 = IntegerFormat("int8", bits=8, attention_bits=8, is_rotated=True, head=INT16)
