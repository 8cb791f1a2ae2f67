"""Weights in four bits, with the sensitive ones in eight."""

from dataclasses import dataclass, replace

from pipit_model.kernels.arrays import Array
from pipit_model.kernels.formats.integers import INT8, IntegerFormat
from pipit_model.kernels.formats.packer import GROUP
from pipit_model.kernels.formats.role import NONE_SENSITIVE, Role, Sensitive

_BYTES = replace(INT8, finer=None)


@dataclass(frozen=True)
class NibbleFormat(IntegerFormat):
    finer: IntegerFormat = _BYTES  # for all sensitive outputs, even those among ordinary ones

    def bytes_for(self, parameters: int, sensitive: Sensitive = NONE_SENSITIVE) -> int:
        others = parameters - sensitive.in_all
        return super().bytes_for(others) + self.finer.bytes_for(sensitive.in_all)

    def split(self, weight: Array, role: Role) -> list[tuple[IntegerFormat, Array]]:
        cut = len(weight) - role.sensitive_outputs
        cut -= cut % GROUP if role.sensitive_outputs else 0
        parts = (self, weight[:cut]), (self.finer, weight[cut:])
        return [(held, rows) for held, rows in parts if len(rows)]


INT4 = NibbleFormat("int4", 4, attention_bits=8, is_rotated=True)
