"""How many cores and how much memory this process may really use, in a container too."""

import gc
import math
import os

import psutil

from pipit_model import system
from pipit_model.kernels.definitions import Device

# A small model's step is too short to share among more.
_MOST_THREADS = 16
_KEPT_BYTES = 32 << 20
_OBJECTS_BETWEEN_COLLECTIONS = 10_000


def default_threads() -> int:
    cores = psutil.cpu_count(logical=False) or os.cpu_count() or 1
    return math.ceil(min(_MOST_THREADS, cores, *system.core_limits()))


def free_memory() -> int:
    # Not the group's own usage, which counts file pages that the kernel would give back.
    used = psutil.Process().memory_info().rss
    left = (limit - used for limit in system.memory_limits())
    return max(min([psutil.virtual_memory().available, *left]), 0)


def free_bytes(device: Device) -> int:
    if device.type == "cpu":
        return free_memory()
    from pipit_model.kernels import gpu

    return gpu.free_bytes(device)


def keep_freed_blocks(size: int = _KEPT_BYTES) -> None:
    """Makes glibc keep `size` freed bytes, or each layer of a large step would fault its outputs
    in afresh. Unlike `mallopt`, this leaves it free to keep more."""
    # Whenever glibc unmaps a block, it raises its limit to twice that block's size.
    mapped_block = bytes(size // 2)
    del mapped_block


def collect_seldom() -> None:
    """Call it after the imports, so that no garbage collection pauses a stream to walk them.
    The threshold is above the number of short-lived objects that one large step makes."""
    gc.freeze()
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
