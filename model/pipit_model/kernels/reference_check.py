"""Compares a backend with the reference, on the self-check's batch."""

from typing import Any

import numpy as np
import torch

from pipit_model.kernels.arrays import HostArray
from pipit_model.kernels.definitions import CPU
from pipit_model.kernels.interface import Kernels
from pipit_model.kernels.reference import ReferenceKernels
from pipit_model.kernels.self_check import KernelMismatchError, Noise, Sizes, exercise

# Of the largest value. A 16-bit cache can round a key the other way, and a GPU also rounds the
# operands of its products.
_TOLERANCE = {"float32": 1e-4, "float16": 1e-2, "bfloat16": 5e-2}


def normal_noise() -> Noise:
    generator = torch.Generator().manual_seed(0)

    def noise(*shape: int) -> HostArray:
        return torch.randn(shape, generator=generator).numpy()

    return noise


def compare_with_reference(kernels: Kernels[Any], sizes: Sizes | None = None) -> None:
    """With a model's own `sizes`, the reference runs on the same device, which is quicker."""
    reference = ReferenceKernels(kernels.device if sizes else CPU, kernels.weights)
    sizes, tolerance = sizes or Sizes(), _TOLERANCE[kernels.weights.dtype.name]
    expected = exercise(reference, sizes, normal_noise())
    for name, result in exercise(kernels, sizes, normal_noise()).items():
        with np.errstate(invalid="ignore"):
            error = np.abs(result - expected[name]).max()
        scale = np.abs(expected[name]).max() if result.dtype == np.float32 else 0
        if not error <= tolerance * scale:
            raise KernelMismatchError(f"{kernels.name}: {name} is off by {error:.3g}")
