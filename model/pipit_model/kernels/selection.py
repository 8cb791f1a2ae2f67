"""Chooses the fastest backend that passes the self-check on a device."""

import logging
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from pipit_model.kernels.devices import DeviceError
from pipit_model.kernels.formats import suited_formats
from pipit_model.kernels.formats.floats import BFLOAT16, FLOAT32
from pipit_model.kernels.formats.interface import WeightFormat
from pipit_model.kernels.interface import Kernels
from pipit_model.kernels.plain.backend import TorchKernels
from pipit_model.kernels.reference import ReferenceKernels
from pipit_model.kernels.self_check import compare_with_reference

logger = logging.getLogger(__name__)

_TRITON_FROM = (8, 0)  # before this, its products miss the tensor cores and spill registers


def choose_kernels(
    device: torch.device,
    dtype: str,
    threads: int,
    half_dtype: str = "float16",
    overflows_float16: bool = False,
    has_large_keys: bool = False,
) -> Kernels[Any]:
    """`dtype` is a format's name or `auto`. Where int16 gains nothing, `half_dtype` is used."""
    formats = suited_formats(overflows_float16, has_large_keys)
    if overflows_float16:
        half_dtype = BFLOAT16.name
    if device.type == "cuda":
        if dtype == "int4":
            raise DeviceError("--dtype int4 runs only on the CPU: use int8, or add --device cpu")
        if not overflows_float16 and _lacks_bfloat16(device):
            half_dtype = "float16"
        weights = formats[half_dtype if dtype in ("auto", "int16") else dtype]
        return _triton_or_torch(device, weights)
    weights = formats[half_dtype if dtype == "auto" else dtype]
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
