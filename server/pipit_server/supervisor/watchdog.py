"""Tells a worker that hangs from one that is idle, slow or loading."""

import asyncio
import itertools
from collections.abc import Callable

from pipit_server.supervisor.worker_process import WorkerProcess

# A step that is still computing may only be slow, so it gets this many times as long.
BUSY_PATIENCE = 4
_BUSY_SHARE = 0.02  # of one core
# Time is counted in checks, so that a pause of the whole machine is not taken for a hang.
_CHECKS = 10


async def until_hung(
    worker: WorkerProcess, hang_seconds: float, is_loading: Callable[[], bool]
) -> str:
    """Returns what was seen. An idle worker answers a ping at once, and a busy one after a step."""
    pause, has_answered = hang_seconds / _CHECKS, False
    while True:
        answer, cpu_seconds, busy_periods = worker.ping(), worker.cpu_seconds(), 0
        for check in itertools.count(1):
            await asyncio.sleep(pause)
            if answer.done():
                has_answered = True
                break
            if check % _CHECKS:
                continue
            before, cpu_seconds = cpu_seconds, worker.cpu_seconds()
            is_starting = is_loading() or not has_answered
            # Reading from a slow disk takes little CPU time, but some.
            if cpu_seconds - before <= (0 if is_starting else _BUSY_SHARE * hang_seconds):
                return f"hung: it did nothing for {hang_seconds:g} s"
            busy_periods += not is_starting
            if busy_periods == BUSY_PATIENCE:
                return f"hung: one step took more than {BUSY_PATIENCE * hang_seconds:g} s"
