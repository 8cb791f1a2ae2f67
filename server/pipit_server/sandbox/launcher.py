"""The handle on a launcher. Its methods block, and any thread may call them."""

import contextlib
import os
import signal
import socket
import struct
import subprocess
import sys
import threading
import weakref
from collections.abc import Callable
from typing import IO, ClassVar, NamedTuple

import psutil

# The launcher takes two commands. FORK comes with a socket, and the answer is a process id or minus
# an errno. A process id tells it to kill that child, and the answer is the child's exit status.
NUMBER = struct.Struct("<q")
FORK = 0

# It answers within milliseconds, but its first answer waits for its imports and its preparation.
_PATIENCE_SECONDS, _LOOK_EVERY_SECONDS = 60, 0.2

# Libraries must start no threads before a fork, nor reserve address space, which the limit counts.
_ENVIRONMENT = {
    "TOKENIZERS_PARALLELISM": "false",
    "OPENBLAS_NUM_THREADS": "1",
    "MALLOC_ARENA_MAX": "1",
    "ARROW_DEFAULT_MEMORY_POOL": "system",
    "JE_ARROW_MALLOC_CONF": "background_thread:false",
}


class Child(NamedTuple):
    pid: int
    link: socket.socket
    launcher: "_LauncherProcess"

    def end(self) -> int:
        """Kills it, closes the link, and gives its exit status. Call it once."""
        with self.link, contextlib.suppress(OSError):
            return self.launcher.ask(self.pid)
        return -signal.SIGKILL  # its launcher has ended, which killed it


class Launcher:
    """Its process takes tens of MB, so it starts when first needed, and again if it fails."""

    def __init__(self, prepare: str, setup: bytes = b"") -> None:
        """`prepare` names a function as `module:name`. The launcher calls it, with `setup` on its
        standard input, and gets the function that each child runs with its end of a socket pair."""
        self._prepare, self._setup = prepare, setup
        self._process: _LauncherProcess | None = None
        self._starting = threading.Lock()

    def start(self) -> "_LauncherProcess":
        with self._starting:
            if self._process is None or not self._process.is_alive:
                self._process = _LauncherProcess(self._prepare, self._setup)
            return self._process

    def fork(self) -> Child:
        process, (ours, theirs) = self.start(), socket.socketpair()
        with theirs, contextlib.ExitStack() as on_failure:
            on_failure.enter_context(ours)
            if (pid := process.ask(FORK, theirs.fileno())) < 0:
                raise OSError(-pid, os.strerror(-pid))
            on_failure.pop_all()
        return Child(pid, ours, process)


class _LauncherProcess:
    started: ClassVar = weakref.WeakSet["_LauncherProcess"]()

    def __init__(self, prepare: str, setup: bytes) -> None:
        self._control, theirs = socket.socketpair()
        module = "pipit_server.sandbox.launcher_main"
        paths = os.pathsep.join(filter(None, sys.path))  # a script may have added to them
        with theirs:
            process = subprocess.Popen(
                [sys.executable, "-P", "-m", module, str(theirs.fileno()), prepare],
                stdin=subprocess.PIPE,
                pass_fds=[theirs.fileno()],
                env=os.environ | _ENVIRONMENT | {"PYTHONPATH": paths},
                # Out of the reach of Ctrl-C. It stays in our session, so that if we die while it is
                # stopped, the kernel hangs it up.
                process_group=0,
            )
        self._process, self._turn = process, threading.Lock()
        self.stop: Callable[[], None] = weakref.finalize(self, _stop, self._control, process)
        self.started.add(self)
        self._control.settimeout(_LOOK_EVERY_SECONDS)
        # On a thread, since a launcher that is frozen would never take it all.
        threading.Thread(target=_feed, args=(process.stdin, setup), daemon=True).start()

    @property
    def is_alive(self) -> bool:
        return self._process.poll() is None

    def ask(self, command: int, *descriptors: int) -> int:
        with self._turn:
            with contextlib.suppress(OSError, psutil.NoSuchProcess):
                if descriptors:  # macOS is unreliable with an empty list of them
                    socket.send_fds(self._control, [NUMBER.pack(command)], descriptors)
                else:
                    self._control.sendall(NUMBER.pack(command))
                if reply := self._receive():
                    return int(NUMBER.unpack(reply)[0])
            self.stop()  # it may still be dying, and the next fork must not take it for alive
            raise ConnectionError("the launcher has ended")

    def _receive(self) -> bytes:
        """Empty if it has ended, is stopped or hangs."""
        for _ in range(round(_PATIENCE_SECONDS / _LOOK_EVERY_SECONDS)):
            with contextlib.suppress(TimeoutError):
                return self._control.recv(NUMBER.size)
            if psutil.Process(self._process.pid).status() == psutil.STATUS_STOPPED:
                break
        return b""


def kill_launchers() -> None:
    """For a shutdown, which would otherwise join the threads that are waiting for their answers."""
    for process in list(_LauncherProcess.started):
        process.stop()


def _feed(stream: IO[bytes], data: bytes) -> None:
    with contextlib.suppress(BrokenPipeError), stream:
        stream.write(data)


def _stop(control: socket.socket, process: "subprocess.Popen[bytes]") -> None:
    control.close()
    if process.poll() is None:
        os.killpg(process.pid, signal.SIGKILL)  # with its children
        process.wait()
