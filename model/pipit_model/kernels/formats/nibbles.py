"""Weights in four bits, with the sensitive ones in eight."""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from pipit_model.kernels.formats.floats import FloatFormat
from pipit_model.kernels.formats.integers import INT8, IntegerFormat
from pipit_model.kernels.formats.packer import BLOCK, GROUP, Packer, Weights
from pipit_model.kernels.formats.role import NONE_SENSITIVE, ORDINARY, Role, Sensitive

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True)
class NibbleFormat:
    name: str
    finer: IntegerFormat

    @property
    def cache(self) -> FloatFormat:
        return self.finer.cache

    def with_cache(self, cache: FloatFormat) -> "NibbleFormat":
        return replace(self, finer=self.finer.with_cache(cache))

    @property
    def attention_bits(self) -> int:
        return self.finer.attention_bits

    def with_attention_bits(self, bits: int) -> "NibbleFormat":
        return replace(self, finer=self.finer.with_attention_bits(bits))

    def kv_bytes(self, head_dim: int) -> int:
        return self.finer.kv_bytes(head_dim)

    def bytes_for(self, parameters: int, sensitive: Sensitive = NONE_SENSITIVE) -> int:
        others = parameters - sensitive.in_all
        return others // 2 + others // BLOCK * 4 + self.finer.bytes_for(sensitive.in_all)

    def extra_head_bytes(self, outputs: int, inputs: int) -> int:
        return self.finer.extra_head_bytes(outputs, inputs)

    def rounded(self, weight: "Tensor", role: Role = ORDINARY) -> "Tensor":
        import torch

        from pipit_model.kernels.formats.quantise_rotated import round_rotated

        coarse, fine = _split(weight, role)
        parts = [round_rotated(coarse, 4, role.input_sizes())] if len(coarse) else []
        return torch.cat([*parts, self.finer.rounded(fine, role)] if len(fine) else parts)

    def pack(self, weight: "Tensor", packer: Packer[Weights], role: Role = ORDINARY) -> Weights:
        coarse, fine = _split(weight, role)
        below = self.finer.pack(fine, packer, role) if len(fine) else None
        if below is not None and not len(coarse):
            return below
        return packer.nibbles(coarse, role.input_sizes(), below)


def _split(weight: "Tensor", role: Role) -> "tuple[Tensor, Tensor]":
    cut = len(weight) - role.sensitive_outputs
    cut -= cut % GROUP if role.sensitive_outputs else 0
    return weight[:cut], weight[cut:]


INT4 = NibbleFormat("int4", replace(INT8, finer=None))
