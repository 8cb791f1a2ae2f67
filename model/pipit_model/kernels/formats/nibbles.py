"""Weights in four bits, with the sensitive ones in eight."""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from pipit_model.kernels.formats.integers import INT8, IntegerFormat
from pipit_model.kernels.formats.packer import GROUP, Packer, Weights
from pipit_model.kernels.formats.role import NONE_SENSITIVE, ORDINARY, Role, Sensitive

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True)
class NibbleFormat(IntegerFormat):
    finer: IntegerFormat  # for all sensitive outputs, even where they share a matrix with others

    def bytes_for(self, parameters: int, sensitive: Sensitive = NONE_SENSITIVE) -> int:
        others = parameters - sensitive.in_all
        return super().bytes_for(others) + self.finer.bytes_for(sensitive.in_all)

    def rounded(self, weight: "Tensor", role: Role = ORDINARY) -> "Tensor":
        import torch

        from pipit_model.kernels.formats.quantise_rotated import round_rotated

        coarse, fine = _split(weight, role)
        parts = [round_rotated(coarse, self.bits, role.input_sizes())] if len(coarse) else []
        return torch.cat([*parts, self.finer.rounded(fine, role)] if len(fine) else parts)

    def pack(self, weight: "Tensor", packer: Packer[Weights], role: Role = ORDINARY) -> Weights:
        coarse, fine = _split(weight, role)
        below = self.finer.pack(fine, packer, role) if len(fine) else None
        if below is not None and not len(coarse):
            return below
        return packer.integers(coarse, self.bits, role.input_sizes(), below)


def _split(weight: "Tensor", role: Role) -> "tuple[Tensor, Tensor]":
    cut = len(weight) - role.sensitive_outputs
    cut -= cut % GROUP if role.sensitive_outputs else 0
    return weight[:cut], weight[cut:]


INT4 = NibbleFormat("int4", 4, attention_bits=8, is_rotated=True, finer=replace(INT8, finer=None))
