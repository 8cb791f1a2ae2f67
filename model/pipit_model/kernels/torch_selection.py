"""Chooses among the backends that run on torch: for a GPU, or where the C kernels cannot run."""

import logging
from typing import Any

import torch

from pipit_model.kernels.definitions import CPU, Device
from pipit_model.kernels.devices import DeviceError
from pipit_model.kernels.formats import (
    BFLOAT16,
    FLOAT16,
    FLOAT32,
    FORMATS,
    ValueRanges,
    WeightFormat,
    suited_formats,
)
from pipit_model.kernels.interface import Kernels
from pipit_model.kernels.reference import ReferenceKernels, TorchKernels
from pipit_model.kernels.reference_check import compare_with_reference
from pipit_model.kernels.torch_arrays import torch_device

logger = logging.getLogger(__name__)

_TRITON_FROM = (8, 0)  # before this, its products miss the tensor cores and spill registers


def choose_for_gpu(device: Device, dtype: str, ranges: ValueRanges) -> Kernels[Any]:
    if dtype == "int4":
        raise DeviceError("--dtype int4 runs only on the CPU: use int8, or add --device cpu")
    wants_floats = dtype in ("auto", "int16")  # int16 would gain nothing there
    weights = _safe_floats(device, ranges) if wants_floats else suited_formats(ranges)[dtype]
    if not ranges.fits_float16:  # on a GPU, int8's activations have the type of its cache
        weights = weights.with_cache(BFLOAT16, weights.attention_bits)
    return _triton_or_torch(device, weights)


def fall_back_to_reference(dtype: str, ranges: ValueRanges) -> ReferenceKernels:
    logger.warning(
        "FALLING BACK TO THE REFERENCE KERNELS on cpu. They are several times slower, and a seeded "
        "request may get different answers under different load."
    )
    # They multiply in float32, so integers would cost accuracy and save nothing.
    wants_floats = dtype == "auto" or FORMATS[dtype].bits
    return ReferenceKernels(CPU, _safe_floats(CPU, ranges) if wants_floats else FORMATS[dtype])


def fall_back_to_torch(device: Device, weights: WeightFormat, cause: str) -> TorchKernels:
    kernels = torch_kernels(device, weights)
    logger.warning(
        "FALLING BACK TO TORCH'S OWN OPERATIONS, in %s, because %s. They are slower, most of all "
        "for few streams, and a seeded request may get different answers under different load.",
        kernels.weights.name,
        cause,
    )
    return kernels


def torch_kernels(device: Device, weights: WeightFormat) -> TorchKernels:
    """In the floats that suit the format."""
    must_widen = weights.floats == BFLOAT16 and _lacks_bfloat16(device)
    return TorchKernels(device, FLOAT32 if must_widen else weights.floats)


def _safe_floats(device: Device, ranges: ValueRanges) -> WeightFormat:
    if ranges.saved_as == "BF16" and not _lacks_bfloat16(device):
        return BFLOAT16
    if ranges.fits_float16:
        return FLOAT16
    # The reference kernels hold every format in float32, so rounding would gain them nothing.
    return BFLOAT16 if device.type == "cuda" else FLOAT32


def _capability(device: Device) -> tuple[int, int]:
    return torch.cuda.get_device_capability(torch_device(device))


def _lacks_bfloat16(device: Device) -> bool:
    return device.type == "cuda" and _capability(device) < (8, 0)


def _triton_or_torch(device: Device, weights: WeightFormat) -> Kernels[Any]:
    if (capability := _capability(device)) < _TRITON_FROM:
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
