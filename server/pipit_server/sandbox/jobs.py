"""Runs jobs in a launcher's children, for callers on any event loop."""

import asyncio
import contextlib
import os
import pickle
import signal
import socket
from collections.abc import AsyncGenerator
from concurrent.futures import Future, ThreadPoolExecutor
from types import SimpleNamespace

import psutil

from pipit_server.sandbox.job_loop import Order, Reply
from pipit_server.sandbox.launcher import NUMBER, Child, Launcher

_PATIENCE_SECONDS = 10  # for a child that uses no CPU time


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

    async def run(self, order: Order) -> AsyncGenerator[Reply, None]:
        """Raises ChildEnded. The child runs ahead only until its link is full, and is killed if
        this is closed before the last reply."""
        child = await self._take()
        try:
            reply = await _exchange(child, order)
            while not reply.is_last:
                yield reply
                reply = await _exchange(child)
        except (OSError, EOFError):
            ending = asyncio.wrap_future(self._end(child))
            raise ChildEnded(await asyncio.shield(ending)) from None
        except BaseException:
            self._end(child)
            raise
        if order.is_long:
            self._end(child)
        else:
            self._idle.append(child)
        yield reply

    async def _take(self) -> Child:
        if self._pid != os.getpid():  # a script has forked, and must not share its parent's links
            self._begin()
        with contextlib.suppress(IndexError):
            while not _is_waiting(child := self._idle.pop()):
                self._end(child)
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

    def _end(self, child: Child) -> Future[int]:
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


async def _exchange(child: Child, order: Order | None = None) -> Reply:
    """Sends the order, if there is one, and waits for the next reply."""
    loop = asyncio.get_running_loop()
    watchdog = loop.create_task(_cut_off_when_still(child))
    try:
        pieces: list[bytes] = []  # a large file is one of them, and is not copied
        if order:
            pickle.dump(order, SimpleNamespace(write=pieces.append), pickle.HIGHEST_PROTOCOL)
        for piece in pieces:
            await loop.sock_sendall(child.link, piece)
        [size] = NUMBER.unpack(await _receive(child, NUMBER.size))
        reply: Reply = pickle.loads(await _receive(child, size))
        return reply
    finally:
        watchdog.cancel()


async def _cut_off_when_still(child: Child) -> None:
    """A child that is stopped or stuck uses no CPU time, so its own limit would never end it."""
    used = None
    with contextlib.suppress(psutil.NoSuchProcess, OSError):
        while True:
            await asyncio.sleep(_PATIENCE_SECONDS)
            before, used = used, psutil.Process(child.pid).cpu_times()
            if used == before:
                child.link.shutdown(socket.SHUT_RDWR)


async def _receive(child: Child, size: int) -> bytearray:
    missing = memoryview(data := bytearray(size))
    while missing:
        if not (count := await asyncio.get_running_loop().sock_recv_into(child.link, missing)):
            raise EOFError
        missing = missing[count:]
    return data
