"""Weights as integers with a scale for each block, and a float16 cache."""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from pipit_model.formats.floats import FLOAT16, FloatFormat
from pipit_model.formats.packer import BLOCK, Packer, Weights
from pipit_model.formats.role import ORDINARY, Role

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True)
class IntegerFormat:
    name: str
    bits: int
    cache: FloatFormat = FLOAT16

    def with_cache(self, cache: FloatFormat) -> "IntegerFormat":
        return replace(self, cache=cache)

    def bytes_for(self, parameters: int, sensitive: int = 0) -> int:
        return parameters * self.bits // 8 + parameters // BLOCK * 4

    def rounded(self, weight: "Tensor", role: Role = ORDINARY) -> "Tensor":
        from pipit_model.formats.quantise import quantise

        return quantise(weight, self.bits).restored()

    def pack(self, weight: "Tensor", packer: Packer[Weights], role: Role = ORDINARY) -> Weights:
        return packer.integers(weight, self.bits)


# Named for what is multiplied. Wider weights would overflow a block's int32 sum.
INT16 = IntegerFormat("int16", bits=12)
INT8 = IntegerFormat("int8", bits=8)
