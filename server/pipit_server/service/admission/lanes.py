"""Turns for the work whose cost a request can choose, which must stay off the event loop.

Work on a thread must also avoid long calls that hold the GIL, since those stop the loop too.
"""

import asyncio
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple, TypeVar

T = TypeVar("T")


class Lane:
    """Callers take turns, because each has only a few jobs in the threads' queue."""

    def __init__(self, name: str, threads: int, per_caller: int) -> None:
        self._threads = ThreadPoolExecutor(threads, name)
        self._turns = defaultdict[str, asyncio.Semaphore](lambda: asyncio.Semaphore(per_caller))

    async def run(self, caller: str, work: Callable[[], T]) -> T:
        """If this is cancelled, work that has not begun never does."""
        turn = self._turns[caller]

        def end_turn(done: asyncio.Future[T]) -> None:
            turn.release()
            if not done.cancelled():
                done.exception()  # marks it as seen, or asyncio would log it for abandoned work

        await turn.acquire()
        job = self._threads.submit(work)
        result = asyncio.wrap_future(job)
        result.add_done_callback(end_turn)
        try:
            await asyncio.wait([result])
            return result.result()
        finally:
            job.cancel()
            del job, result  # an error would form a cycle with them, and keep the input alive


class Slots:
    """For work in other processes. Callers take turns, as in a lane."""

    def __init__(self, count: int) -> None:
        self._free = asyncio.Semaphore(count)
        self._turns = defaultdict[str, asyncio.Semaphore](lambda: asyncio.Semaphore(count))

    async def take(self, caller: str) -> None:
        await self._turns[caller].acquire()
        try:
            await self._free.acquire()
        except asyncio.CancelledError:
            self._turns[caller].release()
            raise

    def release(self, caller: str) -> None:
        self._free.release()
        self._turns[caller].release()


class Tiers(NamedTuple):
    """Each slot stands for a process with limits, so their number bounds the total memory."""

    brief: Slots
    long: Slots


class Lanes:
    """Separate lanes for light and heavy work, so that a prompt never waits for a large table."""

    def __init__(self, engine_threads: int) -> None:
        self.light = Lane("light", threads=2, per_caller=2)
        self.heavy = Lane("heavy", threads=4, per_caller=2)
        self.tables = Tiers(brief=Slots(2), long=Slots(3))
        # Few, so that a flood of pictures leaves the engine most of the cores.
        decoders = max(engine_threads // 2, 1)
        self.pictures = Tiers(brief=Slots(max(decoders, 2)), long=Slots(min(decoders, 2)))
