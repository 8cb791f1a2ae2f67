"""Checks the C kernels without torch, against a stored checksum of each result of the self-check.

Every variant gives the same bits, and the tests compare those with the reference. After a change
to the arithmetic, `python -m pipit_model.kernels.cpu.known_results` writes the checksums again.
"""

import json
import math
import random
from pathlib import Path

import numpy as np

from pipit_model.kernels.arrays import HostArray
from pipit_model.kernels.cpu.backend import CpuKernels, variants
from pipit_model.kernels.formats import suited_formats
from pipit_model.kernels.formats.interface import WeightFormat
from pipit_model.kernels.formats.ranges import ValueRanges
from pipit_model.kernels.self_check import KernelMismatchError, Noise, exercise, tiny_sizes

STORED = Path(__file__).with_suffix(".json")
_TOLERANCE = 1e-5  # for another system's `log`, which may differ in its last bit


def portable_noise() -> Noise:
    """Uniform, with a deviation near 1, and the same with any numpy and on any processor."""
    generator = random.Random(0)

    def noise(*shape: int) -> HostArray:
        integers = np.frombuffer(generator.randbytes(2 * math.prod(shape)), "<i2")
        return (integers.astype(np.float32) / 19_000).reshape(shape)

    return noise


def check(kernels: CpuKernels) -> None:
    expected = json.loads(STORED.read_bytes())[_key(kernels.weights)]
    for name, checksum in _checksums(kernels).items():
        if not (error := abs(checksum - expected[name])) <= _TOLERANCE:
            raise KernelMismatchError(f"{kernels.name}: {name} is off by {error:.3g}")


def all_checksums(variant: str) -> dict[str, dict[str, float]]:
    formats = {
        _key(weights): weights
        for has_large_keys in (False, True)
        for weights in suited_formats(ValueRanges(has_large_keys=has_large_keys)).values()
    }
    return {key: _checksums(CpuKernels(weights, 1, variant)) for key, weights in formats.items()}


def _key(weights: WeightFormat) -> str:
    return f"{weights.name}, {weights.attention_bits or 'float'} attention"


def _checksums(kernels: CpuKernels) -> dict[str, float]:
    """A random weighted mean of each result, scaled to be about as large as one of its values."""
    noise, checksums = portable_noise(), {}
    for name, result in exercise(kernels, tiny_sizes(kernels.weights), noise).items():
        total = (result.astype(np.float64) * noise(*result.shape)).sum()
        checksums[name] = round(float(total) / math.sqrt(result.size), 7)
    return checksums


if __name__ == "__main__":
    STORED.write_text(json.dumps(all_checksums(variants()[0]), indent=1) + "\n")
