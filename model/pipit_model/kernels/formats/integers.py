"""Weights as integers with a scale for each block."""

from dataclasses import dataclass, replace

from pipit_model.kernels.arrays import Array
from pipit_model.kernels.formats.floats import FLOAT16, FloatFormat
from pipit_model.kernels.formats.packer import BLOCK, SHORT_HEAD_FROM
from pipit_model.kernels.formats.role import NONE_SENSITIVE, Role, Sensitive

_PANEL, _SCALE_BYTES = 16, 12  # as in csrc/kernels.h


@dataclass(frozen=True)
class IntegerFormat:
    name: str
    bits: int
    attention_bits: int
    is_rotated: bool = False  # which lets the activations be bytes too
    # For the few matrices whose outputs are all sensitive, such as the head.
    finer: "IntegerFormat | None" = None
    cache: FloatFormat = FLOAT16

    def with_cache(self, cache: FloatFormat, attention_bits: int) -> "IntegerFormat":
        return replace(self, cache=cache, attention_bits=attention_bits)

    def kv_bytes(self, head_dim: int) -> int:
        if not self.attention_bits:
            return self.cache.kv_bytes(head_dim)
        return 2 * (head_dim + -head_dim % _PANEL) * self.attention_bits // 8 + _SCALE_BYTES

    def bytes_for(self, parameters: int, sensitive: Sensitive = NONE_SENSITIVE) -> int:
        if self.finer and (count := sensitive.in_whole_matrices):
            return self.bytes_for(parameters - count) + self.finer.bytes_for(count)
        return parameters * self.bits // 8 + parameters // BLOCK * 4

    def extra_head_bytes(self, outputs: int, inputs: int) -> int:
        is_short = self.attention_bits and outputs >= SHORT_HEAD_FROM
        return replace(self, bits=4).bytes_for(outputs * inputs) if is_short else 0

    def split(self, weight: Array, role: Role) -> "list[tuple[IntegerFormat, Array]]":
        """The weight's outputs in their order, in parts that are each held in one format."""
        is_sensitive = role.sensitive_outputs == len(weight)
        return [(self.finer if self.finer and is_sensitive else self, weight)]


# Named for what is multiplied. Wider weights would overflow a block's int32 sum.
INT16 = IntegerFormat("int16", bits=12, attention_bits=16)
INT8 = IntegerFormat("int8", bits=8, attention_bits=8, is_rotated=True, finer=INT16)
