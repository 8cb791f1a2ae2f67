"""The limits that a child sets on itself, and what its exit status then says."""

import os
import resource
import signal
from functools import cache

from pipit_model import system

# Exit statuses. Any other signal came from outside, and is no fault of the child's input.
OUT_OF_TIME, OUT_OF_MEMORY, CRASHED = -signal.SIGPROF, -signal.SIGABRT, -signal.SIGSEGV
# Work whose child is killed from outside is resumed this many times, and then fails.
MOST_RESUMPTIONS = 2

_STACK_MIB = 8  # the usual size, so that the verdict on a deep input is the same everywhere
_confinement = cache(system.Confinement)  # only a child may call this


def confine() -> None:
    """The first thing that a child does."""
    _confinement()
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)  # a library's crash message may quote the input
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    system.volunteer_for_oom_kill()
    system.set_soft_limit(resource.RLIMIT_CORE, 0)
    system.set_soft_limit(resource.RLIMIT_STACK, _STACK_MIB << 20)


def limit_memory(mib: int) -> None:
    """Counted above what the child was born with."""
    _confinement().cap_growth(mib << 20)


def limit_time(cpu_seconds: float) -> None:
    """Counted from this moment; 0 lifts it. CPU time gives the same verdict under any load."""
    signal.setitimer(signal.ITIMER_PROF, cpu_seconds)


def bytes_grown() -> int:
    return _confinement().bytes_grown()
