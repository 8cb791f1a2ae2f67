"""The formats that a transformer's matrices can be held in, by the names that `--dtype` takes."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import ml_dtypes
import numpy as np

from pipit_model.kernels.arrays import Array, HostArray

# csrc/kernels.h has the same numbers.
BLOCK = 256  # inputs whose integers share a float32 scale
GROUP = 64  # outputs that lie together
PANEL = 16  # outputs that a tile takes as a unit
SPAN = 32  # the inputs of a rotated matrix are padded to a multiple of this
_TOKEN_SCALE_BYTES = 12  # for each head, in a KV cache of integers

SHORT_HEAD_FROM = 4096  # tokens; a smaller head costs less than choosing among them


@dataclass(frozen=True)
class Role:
    """What a format may know about a matrix's place in its model."""

    # How many of its outputs, counted from the last, have errors that cost far more than most.
    sensitive_outputs: int = 0
    # Estimates how large each input is beside the others, as positive float32 [inputs].
    input_sizes: Callable[[], HostArray | None] = lambda: None
    is_drawn_from: bool = False  # whether its outputs are the logits of `Kernels.draw`


ORDINARY = Role()


@dataclass(frozen=True)
class WeightFormat:
    """Floats, or integers with a scale for each block. csrc/quantise.h explains their values."""

    name: str
    dtype: np.dtype[Any]  # of whatever is in floats: the weights, the KV cache, or neither
    bits: int = 0  # of the weights' integers, or 0 for floats
    attention_bits: int = 0  # the same for the C kernels' attention and KV cache
    is_rotated: bool = False  # which lets the activations be bytes too
    # For the few matrices whose outputs are all sensitive, such as the head.
    finer: "WeightFormat | None" = None
    splits_matrices: bool = False  # whether sensitive outputs among ordinary ones are `finer` too

    @property
    def floats(self) -> "WeightFormat":
        """The format in which the weights have this `dtype` too."""
        return FORMATS[self.dtype.name]

    def with_cache(self, floats: "WeightFormat", attention_bits: int) -> "WeightFormat":
        """Itself, if it is made of floats, since its name then says what the cache is."""
        if not self.bits:
            return self
        return replace(self, dtype=floats.dtype, attention_bits=attention_bits)

    def kv_bytes(self, head_dim: int) -> int:
        """The size of one head's key and value in the cache."""
        if not self.attention_bits:
            return 2 * head_dim * self.dtype.itemsize
        return 2 * (head_dim + -head_dim % PANEL) * self.attention_bits // 8 + _TOKEN_SCALE_BYTES

    def bytes_for(self, parameters: int) -> int:
        """The size of so many weights, if none of them is `finer`."""
        if not self.bits:
            return parameters * self.dtype.itemsize
        return parameters * self.bits // 8 + parameters // BLOCK * 4

    def extra_head_bytes(self, outputs: int, inputs: int) -> int:
        """The size of the rough copy of a head that is drawn from, or 0 if it gets none."""
        is_short = self.attention_bits and outputs >= SHORT_HEAD_FROM
        return INT4.bytes_for(outputs * inputs) if is_short else 0

    def split(self, weight: Array, role: Role) -> "list[tuple[WeightFormat, Array]]":
        """The weight's outputs in their order, in parts that are each held in one format."""
        ordinary = len(weight) - role.sensitive_outputs
        if not (self.finer and role.sensitive_outputs) or (ordinary and not self.splits_matrices):
            return [(self, weight)]
        cut = ordinary - ordinary % GROUP
        parts = (self, weight[:cut]), (self.finer, weight[cut:])
        return [(held, rows) for held, rows in parts if len(rows)]


FLOAT32 = WeightFormat("float32", np.dtype(np.float32))
FLOAT16 = WeightFormat("float16", np.dtype(np.float16))
BFLOAT16 = WeightFormat("bfloat16", np.dtype(ml_dtypes.bfloat16))
# Named for what is multiplied. Wider weights would overflow a block's int32 sum.
INT16 = WeightFormat("int16", FLOAT16.dtype, bits=12, attention_bits=16)
INT8 = WeightFormat("int8", FLOAT16.dtype, bits=8, attention_bits=8, is_rotated=True, finer=INT16)
INT4 = replace(INT8, name="int4", bits=4, finer=replace(INT8, finer=None), splits_matrices=True)
FORMATS = {each.name: each for each in (FLOAT32, FLOAT16, BFLOAT16, INT16, INT8, INT4)}


@dataclass(frozen=True)
class ValueRanges:
    """What a checkpoint tells about the sizes of a model's activations, before it has run."""

    saved_as: str = "F32"  # the type of its matrices, as safetensors names it
    has_gates: bool = False  # in its feed-forward layers
    overflows_float16: bool = False  # as models of its family have been seen to
    has_large_keys: bool = False  # which may vary too much for an 8-bit KV cache

    @property
    def fits_float16(self) -> bool:
        """Whether the inputs of its products are known to stay below 65,504.

        Without gates, each is one product away from a norm, which bounds it. A gate multiplies two
        such values, so then the only evidence is that the model was published in float16.
        """
        return not self.overflows_float16 and (not self.has_gates or self.saved_as == "F16")


def usual_format(device: str, dtype: str) -> str:
    """The name of a format as large as the one that `dtype` leads to on this type of device."""
    if dtype not in ("auto", "int16"):
        return dtype
    return "int16" if device == "cpu" else "float16"


def suited_formats(ranges: ValueRanges) -> dict[str, WeightFormat]:
    """FORMATS, with KV caches that can hold such a model's keys and values."""
    cache = BFLOAT16 if ranges.overflows_float16 else FLOAT16
    return {
        name: each.with_cache(cache, 16 if ranges.has_large_keys else each.attention_bits)
        for name, each in FORMATS.items()
    }
