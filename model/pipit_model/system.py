"""All that Pipit's Python does differently on Linux and on macOS.

Where macOS lacks a call of Linux's, the other way uses only what both have, so Linux can test it.
"""

import contextlib
import ctypes
import mmap
import os
import re
import resource
import signal
import sys
import time
from pathlib import Path

import psutil

IS_LINUX = sys.platform == "linux"

_CGROUPS = Path("/sys/fs/cgroup")
_MEMBERSHIP = Path("/proc/self/cgroup")
_PR_SET_PDEATHSIG = 1
_MACOS_OPEN_FILES = 10_240  # OPEN_MAX: macOS reports no hard limit, but may refuse more than this
_WATCH_EVERY_SECONDS = 0.02


class Confinement:
    """Kills this process when its parent ends, even if it is stopped or stuck holding the GIL,
    and can cap its memory. Make it before any thread is started.

    Linux does both itself. Elsewhere we fork a watchdog.
    """

    def __init__(self) -> None:
        self._process = psutil.Process()
        self._bytes_at_first = self._bytes_used()
        # Shared with the watchdog. Zero is no cap.
        self._cap = ctypes.c_int64.from_buffer(mmap.mmap(-1, mmap.PAGESIZE))
        parent = os.getppid()
        if IS_LINUX:
            ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
        elif os.fork() == 0:
            try:
                self._watch(parent)
            finally:
                os._exit(0)

    def cap_growth(self, size: int) -> None:
        """Past `size` bytes, an allocation fails on Linux. Elsewhere the process is aborted."""
        self._cap.value = self._bytes_at_first + size
        if IS_LINUX:
            set_soft_limit(resource.RLIMIT_AS, self._cap.value)

    def bytes_grown(self) -> int:
        return self._bytes_used() - self._bytes_at_first

    def _bytes_used(self) -> int:
        """macOS reserves addresses in large lumps, so there only resident memory counts."""
        memory = self._process.memory_info()
        return memory.vms if IS_LINUX else memory.rss

    def _watch(self, parent: int) -> None:
        """A process whose parent has ended gets another, and so does the watchdog."""
        while os.getppid() == self._process.pid:
            if self._process.ppid() != parent:
                self._process.kill()
            elif 0 < self._cap.value < self._bytes_used():
                self._process.send_signal(signal.SIGABRT)
            time.sleep(_WATCH_EVERY_SECONDS)


def set_soft_limit(kind: int, limit: int) -> None:
    with contextlib.suppress(ValueError, OSError):  # the operator's hard limit is lower already
        resource.setrlimit(kind, (limit, resource.getrlimit(kind)[1]))


def allow_many_open_files() -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    is_unlimited = hard == resource.RLIM_INFINITY
    set_soft_limit(resource.RLIMIT_NOFILE, max(soft, _MACOS_OPEN_FILES) if is_unlimited else hard)


def volunteer_for_oom_kill() -> None:
    """If the machine runs out of memory, Linux will end this process first."""
    with contextlib.suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text("1000")


def ask_for_huge_pages(mapping: mmap.mmap) -> None:
    if IS_LINUX:
        with contextlib.suppress(OSError):  # the kernel was built without them
            mapping.madvise(mmap.MADV_HUGEPAGE)


def return_freed_memory() -> None:
    """glibc keeps what was freed below the top of its heap, unless it is asked."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


def core_limits() -> list[float]:
    """The cores that the affinity and each control group allow. macOS has neither."""
    if not IS_LINUX:
        return []
    version_1 = _CGROUPS / "cpu"
    quotas = [_numbers(group / "cpu.max") for group in _control_groups()]
    quotas.append(
        _numbers(version_1 / "cpu.cfs_quota_us") + _numbers(version_1 / "cpu.cfs_period_us")
    )
    shares = [quota[0] / quota[1] for quota in quotas if len(quota) == 2]
    return [len(os.sched_getaffinity(0)), *shares]


def memory_limits() -> list[int]:
    """The bytes that each control group allows."""
    limits = _numbers(_CGROUPS / "memory" / "memory.limit_in_bytes")
    for group in _control_groups():
        limits += _numbers(group / "memory.max")
    return limits


def _control_groups() -> list[Path]:
    """The process's version 2 group and its ancestors, any of which may set a limit."""
    found = re.search("^0::/(.*)", _read(_MEMBERSHIP), re.MULTILINE)
    innermost = Path(found[1] if found else "")
    return [_CGROUPS / group for group in (innermost, *innermost.parents)]


def _numbers(path: Path) -> list[int]:
    """No limit is spelled "max" or -1, and both are left out."""
    return [int(word) for word in _read(path).split() if word.isdigit()]


def _read(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""
