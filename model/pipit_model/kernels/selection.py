"""Chooses the fastest backend that passes its self-check on a device."""

import logging
from typing import Any

from pipit_model.extras import has_torch, missing_torch
from pipit_model.kernels.definitions import Device
from pipit_model.kernels.devices import DeviceError as DeviceError  # the documented name
from pipit_model.kernels.formats import FORMATS, ValueRanges, WeightFormat, suited_formats
from pipit_model.kernels.interface import Kernels

logger = logging.getLogger(__name__)


def choose_kernels(
    device: Device, dtype: str, threads: int, ranges: ValueRanges | None = None
) -> Kernels[Any]:
    """`dtype` is a format's name or `auto`. Where int16 gains nothing, floats are used."""
    ranges = ranges or ValueRanges()
    if device.type == "cpu":
        weights = suited_formats(ranges)["int16" if dtype == "auto" else dtype]
        if kernels := _c_kernels(weights, threads):
            return kernels
        if not has_torch():
            raise DeviceError(
                missing_torch("the C kernels cannot run here, and doing without them")
            )
    from pipit_model.kernels import torch_selection

    if device.type == "cpu":
        return torch_selection.fall_back_to_reference(dtype, ranges)
    return torch_selection.choose_for_gpu(device, dtype, ranges)


def choose_classifier_kernels(device: Device, dtype: str, threads: int) -> Kernels[Any]:
    if device.type == "cpu":
        return choose_kernels(device, dtype, threads)
    from pipit_model.kernels import torch_selection

    # cuDNN does the work, and Triton would add only risk. Integers would be served as float16,
    # and no norm bounds a classifier's activations.
    floats = FORMATS["float32" if dtype in ("int16", "int8") else dtype]
    return torch_selection.torch_kernels(device, floats)


def _c_kernels(weights: WeightFormat, threads: int) -> Kernels[Any] | None:
    try:
        from pipit_model.kernels.cpu import backend, known_results
    except ImportError as error:
        logger.warning(
            "The C kernels are not built. Install a C compiler and Python's headers, then "
            "install Pipit again from its source, with pip's --no-cache-dir. (%s)",
            error,
        )
        return None
    if not backend.variants():
        logger.warning("The C kernels need AVX2 or NEON, which this processor lacks.")
    for variant in backend.variants():
        try:
            known_results.check(kernels := backend.CpuKernels(weights, threads, variant))
        except Exception as error:
            logger.warning("A cpu backend failed its self-check: %s", error)
        else:
            return kernels
    return None
