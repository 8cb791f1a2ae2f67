"""Chooses the fastest backend that passes the self-check on a device."""

import logging
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from pipit_model.kernels.devices import DeviceError
from pipit_model.kernels.formats import suited_formats
from pipit_model.kernels.formats.floats import BFLOAT16, FLOAT16, FLOAT32, FloatFormat
from pipit_model.kernels.formats.interface import WeightFormat
from pipit_model.kernels.formats.ranges import ValueRanges
from pipit_model.kernels.interface import Kernels
from pipit_model.kernels.plain.backend import TorchKernels
from pipit_model.kernels.reference import ReferenceKernels
from pipit_model.kernels.self_check import compare_with_reference

logger = logging.getLogger(__name__)

_TRITON_FROM = (8, 0)  # before this, its products miss the tensor cores and spill registers


def choose_kernels(
    device: torch.device, dtype: str, threads: int, ranges: ValueRanges | None = None
) -> Kernels[Any]:
    """`dtype` is a format's name or `auto`. Where int16 gains nothing, floats are used."""
    ranges = ranges or ValueRanges()
    formats, floats = suited_formats(ranges), _safe_floats(device, ranges)
    if device.type == "cuda":
        if dtype == "int4":
            raise DeviceError("--dtype int4 runs only on the CPU: use int8, or add --device cpu")
        weights = floats if dtype in ("auto", "int16") else formats[dtype]
        if not ranges.fits_float16:  # on a GPU, int8's activations have the type of its cache
            weights = weights.with_cache(BFLOAT16, weights.attention_bits)
        return _triton_or_torch(device, weights)
    weights = floats if dtype == "auto" else formats[dtype]
    for build in _cpu_candidates(formats["int16"] if dtype == "auto" else weights, threads):
        try:
            compare_with_reference(kernels := build())
        except Exception as error:
            logger.warning("A cpu backend failed its self-check: %s", error)
        else:
            return kernels
    logger.warning(
        "FALLING BACK TO THE REFERENCE KERNELS on cpu. They are several times slower, and a seeded "
        "request may get different answers under different load."
    )
    return ReferenceKernels(device, weights)


def fall_back_to_torch(device: torch.device, weights: WeightFormat, cause: str) -> TorchKernels:
    kernels = torch_kernels(device, weights)
    logger.warning(
        "FALLING BACK TO TORCH'S OWN OPERATIONS, in %s, because %s. They are slower, most of all "
        "for few streams, and a seeded request may get different answers under different load.",
        kernels.weights.name,
        cause,
    )
    return kernels


def torch_kernels(device: torch.device, weights: WeightFormat) -> TorchKernels:
    """In the floats that suit the format."""
    must_widen = weights.cache == BFLOAT16 and _lacks_bfloat16(device)
    return TorchKernels(device, FLOAT32 if must_widen else weights.cache)


def _safe_floats(device: torch.device, ranges: ValueRanges) -> FloatFormat:
    if ranges.saved_as == "BF16" and not _lacks_bfloat16(device):
        return BFLOAT16
    if ranges.fits_float16:
        return FLOAT16
    # The reference kernels hold every format in float32, so rounding would gain them nothing.
    return BFLOAT16 if device.type == "cuda" else FLOAT32


def _lacks_bfloat16(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_capability(device) < (8, 0)


def _triton_or_torch(device: torch.device, weights: WeightFormat) -> Kernels[Any]:
    if (capability := torch.cuda.get_device_capability(device)) < _TRITON_FROM:
        cause = "the Triton kernels need compute capability 8.0, and this GPU has {}.{}"
        return fall_back_to_torch(device, weights, cause.format(*capability))
    try:
        from pipit_model.kernels.cuda.backend import CudaKernels
    except ImportError as error:
        return fall_back_to_torch(device, weights, f"the CUDA kernels need Triton ({error})")
    try:
        compare_with_reference(kernels := CudaKernels(device, weights))
    except Exception as error:
        return fall_back_to_torch(device, weights, f"the Triton kernels failed: {error}")
    return kernels


def _cpu_candidates(weights: WeightFormat, threads: int) -> list[Callable[[], Kernels[Any]]]:
    try:
        from pipit_model.kernels.cpu import backend
    except ImportError as error:
        logger.warning(
            "The C kernels are not built. Install a C compiler and Python's headers, then "
            "install Pipit again from its source, with pip's --no-cache-dir. (%s)",
            error,
        )
        return []
    if not backend.variants():
        logger.warning("The C kernels need AVX2 or NEON, which this processor lacks.")
    return [partial(backend.CpuKernels, weights, threads, name) for name in backend.variants()]
