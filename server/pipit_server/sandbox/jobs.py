"""Runs jobs in a launcher's children, for callers on any event loop."""

import asyncio
import contextlib
import os
import pickle
import signal
from concurrent.futures import Future, ThreadPoolExecutor
from types import SimpleNamespace
from typing import Any

from pipit_server.sandbox.job_loop import Order, Reply
from pipit_server.sandbox.launcher import NUMBER, Child, Launcher

_RECEIVED_AT_ONCE = 1 << 18
# A child that is stopped or stuck uses no CPU time, so its own limit would never end it.
_PATIENCE_SECONDS, _PATIENCE_PER_CPU_SECOND = 30, 10


class ChildEnded(Exception):
    def __init__(self, status: int) -> None:
        super().__init__(f"it ended with status {status}")
        self.status = status


class Pool:
    """Keeps the children that are between jobs, since a small job is far quicker than a fork."""

    def __init__(self, prepare: str) -> None:
        self._prepare = prepare
        self._begin()

    def _begin(self) -> None:
        self._pid, self._launcher = os.getpid(), Launcher(self._prepare)
        self._idle: list[Child] = []
        # One thread, so that a child's memory is free before the next child is forked.
        self._thread = ThreadPoolExecutor(1, "sandbox")

    def start(self) -> None:
        """Spares the first job the wait for the launcher's imports."""
        self._launcher.start()

    async def take(self) -> Child:
        if self._pid != os.getpid():  # a script has forked, and must not share its parent's links
            self._begin()
        with contextlib.suppress(IndexError):
            while not _is_waiting(child := self._idle.pop()):
                self.end(child)
            return child
        forking = self._thread.submit(self._launcher.fork)
        try:
            child = await asyncio.wrap_future(forking)
        except asyncio.CancelledError:
            self._thread.submit(_end_unwanted, forking)
            raise
        except ConnectionError:
            raise ChildEnded(-signal.SIGKILL) from None
        child.link.setblocking(False)
        return child

    def keep(self, child: Child) -> None:
        self._idle.append(child)

    def end(self, child: Child) -> Future[int]:
        return self._thread.submit(child.end)


def _is_waiting(child: Child) -> bool:
    """An idle child says nothing, so its link can be read only if it has ended."""
    try:
        child.link.recv(1)
    except OSError as error:
        return isinstance(error, BlockingIOError) and child.launcher.is_alive
    return False


def _end_unwanted(forking: Future[Child]) -> None:
    if not (forking.cancelled() or forking.exception()):
        forking.result().end()


class Job:
    """One order in one child. The child runs ahead of `next` only until their link is full."""

    def __init__(self, pool: Pool, order: Order) -> None:
        self._pool, self._order = pool, order
        self._child: Child | None = None
        self._received = bytearray()
        self.is_done = False

    async def next(self) -> Any:
        """The job's next value. Raises what the job raised, or ChildEnded."""
        is_new = self._child is None
        child = self._child = self._child or await self._pool.take()
        patience = _PATIENCE_SECONDS + _PATIENCE_PER_CPU_SECOND * self._order.cpu_seconds
        try:
            async with asyncio.timeout(patience):
                if is_new:
                    await self._send(child)
                value, self.is_done, error = await self._receive(child)
        except (OSError, EOFError):
            self._child = None
            ending = asyncio.wrap_future(self._pool.end(child))
            raise ChildEnded(await asyncio.shield(ending)) from None
        if self.is_done and not self._order.is_long:
            self._child = None
            self._pool.keep(child)
        if error:
            try:
                raise error
            finally:
                del error  # it would form a cycle with this frame, and keep the input alive
        return value

    def close(self) -> None:
        """Kills the child if it is still at work."""
        if child := self._child:
            self._child = None
            self._pool.end(child)

    async def _send(self, child: Child) -> None:
        pieces: list[bytes] = []  # a large file is one of them, and is not copied
        pickle.dump(self._order, SimpleNamespace(write=pieces.append), pickle.HIGHEST_PROTOCOL)
        for piece in pieces:
            await asyncio.get_running_loop().sock_sendall(child.link, piece)

    async def _receive(self, child: Child) -> Reply:
        await self._fill(child, NUMBER.size)
        await self._fill(child, end := NUMBER.size + NUMBER.unpack_from(self._received)[0])
        reply: Reply = pickle.loads(memoryview(self._received)[NUMBER.size : end])
        del self._received[:end]
        return reply

    async def _fill(self, child: Child, size: int) -> None:
        loop = asyncio.get_running_loop()
        while len(self._received) < size:
            if not (data := await loop.sock_recv(child.link, _RECEIVED_AT_ONCE)):
                raise EOFError
            self._received += data
