"""What NVIDIA's driver tells without torch, which takes over a second to import."""

import contextlib
import ctypes
import os
from pathlib import Path

_LIBRARY = "libcuda.so.1"
_GPUS = Path("/proc/driver/nvidia/gpus")


def may_have_gpu() -> bool:
    """Without its library no program can use one. This does not start the driver."""
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return False
    try:
        ctypes.CDLL(_LIBRARY)
    except OSError:
        return any(_GPUS.glob("*"))  # as in a container that was not given the library
    return True


def has_gpu() -> bool:
    return may_have_gpu() and (version_and_count()[1] > 0 or any(_GPUS.glob("*")))


def version_and_count() -> tuple[int, int]:
    """The newest CUDA that it runs, as 12080 for 12.8; and how many GPUs it has."""
    version, count = ctypes.c_int(), ctypes.c_int()
    with contextlib.suppress(OSError, AttributeError):
        driver = ctypes.CDLL(_LIBRARY)
        driver.cuDriverGetVersion(ctypes.byref(version))
        if driver.cuInit(0) == 0:
            driver.cuDeviceGetCount(ctypes.byref(count))
    return version.value, count.value
