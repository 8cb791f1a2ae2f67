"""The limits that a child sets on itself, and what its exit status then says."""

import contextlib
import ctypes
import os
import resource
import signal
from functools import cache
from pathlib import Path

import psutil

# Exit statuses. Any other signal came from outside, and is no fault of the child's input.
OUT_OF_TIME, OUT_OF_MEMORY, CRASHED = -signal.SIGPROF, -signal.SIGABRT, -signal.SIGSEGV
# Work whose child is killed from outside is resumed this many times, and then fails.
MOST_RESUMPTIONS = 2

_STACK_MIB = 8  # the usual size, so that the verdict on a deep input is the same everywhere
_PR_SET_PDEATHSIG = 1


@cache
def _birth() -> tuple[psutil.Process, int]:
    """The child, and the bytes that it began with. Only a child may call this."""
    process = psutil.Process()
    return process, process.memory_info().vms


def confine() -> None:
    """The first thing that a child does."""
    if prctl := getattr(ctypes.CDLL(None), "prctl", None):
        prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)  # a library's crash message may quote the input
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    with contextlib.suppress(OSError):  # if the machine runs out of memory, this goes first
        Path("/proc/self/oom_score_adj").write_text("1000")
    _set(resource.RLIMIT_CORE, 0)
    _set(resource.RLIMIT_STACK, _STACK_MIB << 20)
    _birth()


def limit_memory(mib: int) -> None:
    """Counted above what the child was born with. An allocation past it fails."""
    _set(resource.RLIMIT_AS, _birth()[1] + (mib << 20))


def limit_time(cpu_seconds: float) -> None:
    """Counted from this moment; 0 lifts it. CPU time gives the same verdict under any load."""
    signal.setitimer(signal.ITIMER_PROF, cpu_seconds)


def bytes_grown() -> int:
    process, at_birth = _birth()
    return process.memory_info().vms - at_birth


def _set(kind: int, limit: int) -> None:
    with contextlib.suppress(ValueError):  # the operator's hard limit is lower already
        resource.setrlimit(kind, (limit, resource.getrlimit(kind)[1]))
