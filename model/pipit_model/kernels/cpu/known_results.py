"""Checks the C kernels without torch, against a stored checksum of each result of the self-check.

Every variant gives the same bits, and the tests compare those with the reference. After a change
to the arithmetic, `python -m tests.support.known_results` writes the checksums again.
"""

import json
import math
import random
from pathlib import Path

import numpy as np

from pipit_model.kernels.arrays import HostArray
from pipit_model.kernels.cpu.backend import CpuKernels
from pipit_model.kernels.formats import WeightFormat
from pipit_model.kernels.self_check import KernelMismatchError, Noise, Sizes, exercise

STORED = Path(__file__).with_suffix(".json")
_TOLERANCE = 1e-5  # for another system's `log`, which may differ in its last bit


def portable_noise() -> Noise:
    """Uniform, with a deviation near 1, and the same with any numpy and on any processor."""
    generator = random.Random(0)

    def noise(*shape: int) -> HostArray:
        integers = np.frombuffer(generator.randbytes(2 * math.prod(shape)), "<i2")
        return (integers.astype(np.float32) / 19_000).reshape(shape)

    return noise


def tiny_sizes(weights: WeightFormat) -> Sizes:
    """Attention in integers takes 128 keys at a time, so it needs a longer sequence."""
    return Sizes(tokens=135) if weights.attention_bits else Sizes()


def check(kernels: CpuKernels) -> None:
    expected = json.loads(STORED.read_bytes())[key(kernels.weights)]
    for name, checksum in checksums(kernels).items():
        if not (error := abs(checksum - expected[name])) <= _TOLERANCE:
            raise KernelMismatchError(f"{kernels.name}: {name} is off by {error:.3g}")


def key(weights: WeightFormat) -> str:
    return f"{weights.name}, {weights.attention_bits or 'float'} attention"


def checksums(kernels: CpuKernels) -> dict[str, float]:
    """A random weighted mean of each result, scaled to be about as large as one of its values."""
    noise, sums = portable_noise(), {}
    for name, result in exercise(kernels, tiny_sizes(kernels.weights), noise).items():
        total = (result.astype(np.float64) * noise(*result.shape)).sum()
        sums[name] = round(float(total) / math.sqrt(result.size), 7)
    return sums
