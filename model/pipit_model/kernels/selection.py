"""Chooses the device, and the fastest backend that passes the self-check on it."""

import logging
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from pipit_model.formats import FORMATS
from pipit_model.formats.floats import BFLOAT16, FloatFormat
from pipit_model.formats.interface import WeightFormat
from pipit_model.kernels.interface import Kernels
from pipit_model.kernels.reference import ReferenceKernels
from pipit_model.kernels.self_check import compare_with_reference

logger = logging.getLogger(__name__)

DTYPES = {name: each.dtype for name, each in FORMATS.items() if isinstance(each, FloatFormat)}


class DeviceError(Exception):
    """The device that was asked for is absent, too small, or lacks the format."""


def choose_device(name: str) -> torch.device:
    """`name` is auto, cpu or cuda."""
    if name != "cpu" and torch.cuda.is_available():
        return torch.device("cuda", torch.cuda.current_device())
    if name == "cuda":
        cause = "sees no GPU" if torch.version.cuda else "was built without CUDA"
        raise DeviceError(f"device cuda was asked for, but torch {torch.__version__} {cause}")
    return torch.device("cpu")


def choose_kernels(
    device: torch.device,
    dtype: str,
    threads: int,
    deterministic: bool = False,
    half_dtype: str = "float16",
    overflows_float16: bool = False,
) -> Kernels[Any]:
    """`dtype` is a format's name or `auto`. Where int16 would gain nothing, `half_dtype` is used.

    `deterministic` asks for a fixed order of summation where that is not the default.
    """
    formats = FORMATS
    if overflows_float16:
        half_dtype = BFLOAT16.name
        formats = {name: own.with_cache(BFLOAT16) for name, own in FORMATS.items()}
    if device.type == "cuda":
        if dtype == "int4":
            raise DeviceError("--dtype int4 runs only on the CPU: use int8, or add --device cpu")
        weights = formats[half_dtype if dtype in ("auto", "int16") else dtype]
        candidates = _cuda_candidates(device, weights, deterministic)
    else:
        weights = formats[half_dtype if dtype == "auto" else dtype]
        candidates = _cpu_candidates(formats["int16"] if dtype == "auto" else weights, threads)
    for build in candidates:
        try:
            kernels = build()
            compare_with_reference(kernels)
        except Exception as error:
            logger.warning("A %s backend failed its self-check: %s", device.type, error)
        else:
            return kernels
    logger.warning(
        "FALLING BACK TO THE REFERENCE KERNELS on %s. They are several times slower, and a seeded "
        "request may get different answers under different load.",
        device.type,
    )
    return ReferenceKernels(device, weights)


def _cuda_candidates(
    device: torch.device, weights: WeightFormat, fixed_order: bool
) -> list[Callable[[], Kernels[Any]]]:
    try:
        from pipit_model.kernels.cuda.backend import CudaKernels
    except ImportError as error:
        logger.warning("The CUDA kernels need Triton: pip install triton. (%s)", error)
        return []
    return [partial(CudaKernels, device, weights, fixed_order)]


def _cpu_candidates(weights: WeightFormat, threads: int) -> list[Callable[[], Kernels[Any]]]:
    try:
        from pipit_model.kernels.cpu import backend
    except ImportError as error:
        logger.warning(
            "The C kernels are not built. Install a C compiler and Python's headers, then "
            "reinstall Pipit. (%s)",
            error,
        )
        return []
    if not backend.variants():
        logger.warning("The C kernels need AVX2 or NEON, which this processor lacks.")
    return [partial(backend.CpuKernels, weights, threads, name) for name in backend.variants()]
