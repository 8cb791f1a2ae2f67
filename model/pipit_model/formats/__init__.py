"""The formats that a transformer's matrices can be held in, by the names that `--dtype` takes.

A format's name and sizes are known without importing torch.
"""

from pipit_model.formats.floats import BFLOAT16, FLOAT16, FLOAT32
from pipit_model.formats.integers import INT8, INT16
from pipit_model.formats.interface import WeightFormat
from pipit_model.formats.nibbles import INT4

FORMATS: dict[str, WeightFormat] = {
    each.name: each for each in (FLOAT32, FLOAT16, BFLOAT16, INT16, INT8, INT4)
}
