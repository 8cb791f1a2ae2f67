"""The front end's handle on one worker process."""

import asyncio
import contextlib
import os
import pickle
import socket
import sys
from collections import deque
from collections.abc import Callable
from typing import Self

import psutil

from pipit_server.worker.messages import HEADER, Command, Event, Ping, Pong, frame


class WorkerProcess(asyncio.Protocol):
    """Always reads, whatever clients do, so the engine never waits on a socket."""

    on_event: Callable[[Event], None]  # set it before sending: the worker only ever answers
    _transport: asyncio.Transport

    def __init__(self, process: asyncio.subprocess.Process) -> None:
        self._process, self.pid = process, process.pid
        self._received = bytearray()
        self._unsent: list[Command] = []
        self._pings: deque[asyncio.Future[None]] = deque()

    @classmethod
    async def start(cls, device: str, threads: int, log_format: str) -> Self:
        # Idle threads of torch's or numpy's would spin on the cores that our kernels need.
        defaults = {"GOMP_SPINCOUNT": "20000", "OPENBLAS_NUM_THREADS": "1"}
        ours, theirs = socket.socketpair()
        with theirs:
            process = await asyncio.create_subprocess_exec(
                sys.executable,
                "-P",  # a file in the user's folder must not shadow a module
                *("-m", "pipit_server.worker.main"),
                *(str(theirs.fileno()), device, log_format),
                stdin=asyncio.subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                env={**defaults, **os.environ, "OMP_NUM_THREADS": str(threads)},  # for torch
                start_new_session=True,  # Ctrl-C is for the front end, which drains first
            )
        worker = cls(process)
        loop = asyncio.get_running_loop()
        worker._transport, _ = await loop.create_unix_connection(lambda: worker, sock=ours)
        return worker

    def send(self, command: Command) -> None:
        """Commands from one turn of the event loop are sent together, so they join one batch."""
        if not self._unsent:
            asyncio.get_running_loop().call_soon(self._flush)
        self._unsent.append(command)

    def _flush(self) -> None:
        commands, self._unsent = self._unsent, []
        if not self._transport.is_closing():
            # In one pickle, so that what a request's prompts share, such as a grammar, goes once.
            self._transport.write(frame(commands))

    def ping(self) -> asyncio.Future[None]:
        """Done once the worker is between two steps, and has read all that was sent before."""
        self._pings.append(asyncio.Future())
        self.send(Ping())
        return self._pings[-1]

    def data_received(self, data: bytes) -> None:
        self._received += data
        while len(self._received) >= HEADER.size:
            end = HEADER.size + HEADER.unpack_from(self._received)[0]
            if len(self._received) < end:
                return
            event = pickle.loads(self._received[HEADER.size : end])
            del self._received[:end]
            if not isinstance(event, Pong):
                self.on_event(event)
            elif not (ping := self._pings.popleft()).done():
                ping.set_result(None)

    def cpu_seconds(self) -> float:
        try:
            times = psutil.Process(self._process.pid).cpu_times()
        except psutil.Error:
            return 0
        return times.user + times.system

    async def wait(self) -> int:
        return await self._process.wait()

    async def kill(self) -> None:
        """There is no graceful stop, since the worker holds nothing that is worth saving."""
        self._transport.abort()
        with contextlib.suppress(ProcessLookupError):
            if self._process.returncode is None:
                self._process.kill()
        await self._process.wait()
