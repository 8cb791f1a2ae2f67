"""Chooses the device. A GPU that is there and cannot be used is never passed over in silence."""

import logging
from functools import cache

from pipit_model.extras import has_torch, missing_torch
from pipit_model.kernels import nvidia_driver
from pipit_model.kernels.definitions import CPU, Device

logger = logging.getLogger(__name__)
_warn_once = cache(logger.warning)


class DeviceError(Exception):
    """The device that was asked for is absent, too small, or lacks the format."""


def may_choose_gpu(name: str) -> bool:
    """Whether `choose_device` would have to ask torch."""
    return name == "cuda" or (name == "auto" and nvidia_driver.may_have_gpu())


def choose_device(name: str) -> Device:
    """`name` is auto, cpu or cuda."""
    if not may_choose_gpu(name):
        return CPU
    if has_torch():
        from pipit_model.kernels import gpu

        device, fault = gpu.examine()
        if device is not None:
            return device
        if name == "cuda":
            raise DeviceError(f"device cuda was asked for, but {fault or gpu.why_absent()}")
    elif name == "cuda":
        raise DeviceError(missing_torch("device cuda"))
    else:
        fault = missing_torch("using it") if nvidia_driver.has_gpu() else None
    if fault:
        _warn_once(
            f"RUNNING ON THE CPU, although there is a GPU (--device cpu hides this): {fault}"
        )
    return CPU
