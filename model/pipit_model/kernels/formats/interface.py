"""What every weight format knows."""

from typing import Protocol

from pipit_model.kernels.formats.floats import FloatFormat
from pipit_model.kernels.formats.role import NONE_SENSITIVE, Sensitive


class WeightFormat(Protocol):
    """Its sizes. `rounding.py` defines the values that it holds."""

    @property
    def name(self) -> str: ...

    @property
    def cache(self) -> FloatFormat:
        """The type of the keys and values beside such weights, wherever those are floats."""

    @property
    def attention_bits(self) -> int:
        """The width of the integers in the C kernels' attention and KV cache, or 0 for floats."""

    def kv_bytes(self, head_dim: int) -> int:
        """The size of one head's key and value in the cache."""

    def with_cache(self, cache: FloatFormat, attention_bits: int) -> "WeightFormat":
        """Itself, if it is made of floats, since its name then says what the cache is."""

    def bytes_for(self, parameters: int, sensitive: Sensitive = NONE_SENSITIVE) -> int:
        """The size of so many weights."""

    def extra_head_bytes(self, outputs: int, inputs: int) -> int:
        """The size of the rough copy of a head that is drawn from, or 0 if it gets none."""
