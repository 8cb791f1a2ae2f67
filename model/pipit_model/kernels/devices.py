"""Chooses the device. A GPU that is there and cannot be used is never passed over in silence."""

import contextlib
import ctypes
import logging
import os
import warnings
from functools import cache
from pathlib import Path

import torch

logger = logging.getLogger(__name__)
_warn_once = cache(logger.warning)

_DRIVERS_GPUS = Path("/proc/driver/nvidia/gpus")
_TORCH = f"torch {torch.__version__}"


class DeviceError(Exception):
    """The device that was asked for is absent, too small, or lacks the format."""


def choose_device(name: str) -> torch.device:
    """`name` is auto, cpu or cuda."""
    if name == "cpu":
        return torch.device("cpu")
    is_usable, fault = _examine_gpu()
    if is_usable:
        return torch.device("cuda", torch.cuda.current_device())
    if name == "cuda":
        absent = "sees no GPU" if torch.version.cuda else "was built without CUDA"
        raise DeviceError(f"device cuda was asked for, but {fault or f'{_TORCH} {absent}'}")
    if fault:
        _warn_once(
            f"RUNNING ON THE CPU, although there is a GPU: {fault}. --device cpu hides this."
        )
    return torch.device("cpu")


def _examine_gpu() -> tuple[bool, str | None]:
    """Whether torch can compute on one; and if it cannot though there is one, why."""
    with warnings.catch_warnings(action="ignore"):  # we say it better
        if not torch.cuda.is_available():
            return False, _why_unseen()
        try:
            (torch.ones(8, 8, device="cuda") @ torch.ones(8, 8, device="cuda")).sum().item()
        except RuntimeError as error:
            return False, _why_failing(error)
    return True, None


def _why_unseen() -> str | None:
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return None
    newest, gpus = _ask_driver()
    if not (gpus or any(_DRIVERS_GPUS.glob("*"))):
        return None
    if not newest:
        return "the driver's library, libcuda, is missing. Start a container with --gpus all"
    wanted = f"install a build of torch for CUDA {newest // 1000}.{newest % 1000 // 10} or earlier"
    if torch.version.cuda is None:
        return f"{_TORCH} was built without CUDA: {wanted}"
    if int(torch.version.cuda.partition(".")[0]) > newest // 1000:
        cause = f"{_TORCH} needs a driver for CUDA {torch.version.cuda}"
        return f"{cause}: update the driver, or {wanted}, such as cu126"
    return f"{_TORCH} cannot open it: see nvidia-smi, /dev/nvidia* and CUDA_VISIBLE_DEVICES"


def _why_failing(error: RuntimeError) -> str:
    cause = f"{_TORCH} fails on it ({str(error).partition(chr(10))[0]})"
    with contextlib.suppress(RuntimeError):
        major, minor = torch.cuda.get_device_capability()
        if not {f"sm_{major}{n}" for n in range(minor + 1)} & set(torch.cuda.get_arch_list()):
            build = "an older CUDA, such as cu126" if major < 8 else "a newer CUDA"
            return f"{_TORCH} has no kernels for sm_{major}{minor}: install its build for {build}"
    return cause


def _ask_driver() -> tuple[int, int]:
    """The newest CUDA that it runs, as 12080 for 12.8; and how many GPUs it has."""
    version, count = ctypes.c_int(), ctypes.c_int()
    with contextlib.suppress(OSError, AttributeError):
        driver = ctypes.CDLL("libcuda.so.1")
        driver.cuDriverGetVersion(ctypes.byref(version))
        if driver.cuInit(0) == 0:
            driver.cuDeviceGetCount(ctypes.byref(count))
    return version.value, count.value
