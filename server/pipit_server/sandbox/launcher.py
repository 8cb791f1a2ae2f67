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
from typing import NamedTuple

# The launcher takes two commands. FORK comes with a socket, and the answer is a process id or minus
# an errno. A process id tells it to kill that child, and the answer is the child's exit status.
NUMBER = struct.Struct("<q")
FORK = 0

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
    """Its process takes tens of MB, so it starts when it is first needed, and again if it dies."""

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
                start_new_session=True,  # out of the reach of Ctrl-C
            )
        self._process, self._turn = process, threading.Lock()
        self._stop: Callable[[], None] = weakref.finalize(self, _stop, self._control, process)
        assert process.stdin
        with process.stdin as stream:
            stream.write(setup)

    @property
    def is_alive(self) -> bool:
        return self._process.poll() is None

    def ask(self, command: int, *descriptors: int) -> int:
        with self._turn:
            with contextlib.suppress(ConnectionError):
                socket.send_fds(self._control, [NUMBER.pack(command)], descriptors)
                if reply := self._control.recv(NUMBER.size, socket.MSG_WAITALL):
                    return int(NUMBER.unpack(reply)[0])
            self._stop()  # it may still be dying, and the next fork must not take it for alive
            raise ConnectionError("the launcher has ended")


def _stop(control: socket.socket, process: "subprocess.Popen[bytes]") -> None:
    control.close()
    if process.poll() is None:
        os.killpg(process.pid, signal.SIGKILL)  # with its children
        process.wait()
