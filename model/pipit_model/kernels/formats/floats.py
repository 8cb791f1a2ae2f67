"""Weights as floats, with a cache of the same type."""

from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np

from pipit_model.kernels.formats.role import NONE_SENSITIVE, Sensitive


@dataclass(frozen=True)
class FloatFormat:
    dtype: np.dtype[Any]
    attention_bits: int = 0

    @property
    def name(self) -> str:
        return self.dtype.name

    @property
    def cache(self) -> "FloatFormat":
        return self

    def with_cache(self, cache: "FloatFormat", attention_bits: int) -> "FloatFormat":
        return self

    def kv_bytes(self, head_dim: int) -> int:
        return 2 * head_dim * self.dtype.itemsize

    def bytes_for(self, parameters: int, sensitive: Sensitive = NONE_SENSITIVE) -> int:
        return parameters * self.dtype.itemsize

    def extra_head_bytes(self, outputs: int, inputs: int) -> int:
        return 0


FLOAT32 = FloatFormat(np.dtype(np.float32))
FLOAT16 = FloatFormat(np.dtype(np.float16))
BFLOAT16 = FloatFormat(np.dtype(ml_dtypes.bfloat16))
