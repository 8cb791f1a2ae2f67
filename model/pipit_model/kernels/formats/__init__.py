"""The formats that a transformer's matrices can be held in, by the names that `--dtype` takes."""

from pipit_model.kernels.formats.floats import BFLOAT16, FLOAT16, FLOAT32
from pipit_model.kernels.formats.integers import INT8, INT16
from pipit_model.kernels.formats.interface import WeightFormat
from pipit_model.kernels.formats.nibbles import INT4
from pipit_model.kernels.formats.ranges import ValueRanges

FORMATS: dict[str, WeightFormat] = {
    each.name: each for each in (FLOAT32, FLOAT16, BFLOAT16, INT16, INT8, INT4)
}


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
