"""How many cores and how much memory this process may really use, in a container too."""

import ctypes
import gc
import math
import os
import re
from pathlib import Path

import psutil

_CGROUPS = Path("/sys/fs/cgroup")
_MEMBERSHIP = Path("/proc/self/cgroup")
# A small model's step is too short to share among more.
_MOST_THREADS = 16
_KEPT_BYTES = 32 << 20
_OBJECTS_BETWEEN_COLLECTIONS = 10_000


def default_threads(cgroups: Path = _CGROUPS, membership: Path = _MEMBERSHIP) -> int:
    counts = [_MOST_THREADS, psutil.cpu_count(logical=False) or os.cpu_count() or 1]
    if hasattr(os, "sched_getaffinity"):
        counts.append(len(os.sched_getaffinity(0)))
    version_1 = cgroups / "cpu"
    quotas = [_numbers(group / "cpu.max") for group in _control_groups(cgroups, membership)]
    quotas.append(
        _numbers(version_1 / "cpu.cfs_quota_us") + _numbers(version_1 / "cpu.cfs_period_us")
    )
    counts += [math.ceil(quota[0] / quota[1]) for quota in quotas if len(quota) == 2]
    return max(min(counts), 1)


def free_memory(cgroups: Path = _CGROUPS, membership: Path = _MEMBERSHIP) -> int:
    limits = _numbers(cgroups / "memory" / "memory.limit_in_bytes")
    for group in _control_groups(cgroups, membership):
        limits += _numbers(group / "memory.max")
    # Not the group's own usage, which counts file pages that the kernel would give back.
    used = psutil.Process().memory_info().rss
    return max(min([psutil.virtual_memory().available, *(limit - used for limit in limits)]), 0)


def return_freed_memory() -> None:
    """glibc keeps what was freed below the top of its heap, unless it is asked."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


def keep_freed_blocks(size: int = _KEPT_BYTES) -> None:
    """Makes glibc keep `size` freed bytes, or each layer of a large step would fault its outputs
    in afresh. Unlike `mallopt`, this leaves it free to keep more."""
    # Whenever glibc unmaps a block, it raises its limit to twice that block's size.
    mapped_block = bytes(size // 2)
    del mapped_block


def _control_groups(cgroups: Path, membership: Path) -> list[Path]:
    """The process's version 2 group and its ancestors, any of which may set a limit."""
    found = re.search("^0::/(.*)", _read(membership), re.MULTILINE)
    innermost = Path(found[1] if found else "")
    return [cgroups / group for group in (innermost, *innermost.parents)]


def _numbers(path: Path) -> list[int]:
    """No limit is spelled "max" or -1, and both are left out."""
    return [int(word) for word in _read(path).split() if word.isdigit()]


def _read(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""


def collect_seldom() -> None:
    """Call it after the imports, so that no garbage collection pauses a stream to walk them.
    The threshold is above the number of short-lived objects that one large step makes."""
    gc.freeze()
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
