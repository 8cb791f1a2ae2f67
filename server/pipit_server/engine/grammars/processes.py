"""The engine's handles on the grammars' processes. All waiting is done on their own threads."""

import contextlib
import os
import pickle
import signal
import socket
import subprocess
import sys
import threading
import weakref
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial

import psutil

from pipit_server.engine.decoder.messages import Grammar
from pipit_server.engine.grammars.protocol import (
    CPU_SECONDS,
    FORK,
    MEMORY_MIB,
    NUMBER,
    Answer,
    Failure,
    Question,
)

_LIMITS_BY_STATUS: dict[int, str] = {
    -signal.SIGPROF: f"it is too complex: it takes more than the limit of {CPU_SECONDS} s",
    -signal.SIGABRT: f"it is too complex: it takes more than the limit of {MEMORY_MIB} MiB",
    -signal.SIGSEGV: "it is nested too deeply, counting its references",
}


class Launcher:
    """Its process takes tens of MB, so it starts with the first grammar, and again if it dies."""

    def __init__(self, pickled_tokenizer: bytes, eos: frozenset[int]) -> None:
        self._setup = pickled_tokenizer + pickle.dumps(sorted(eos))
        self._process: _LauncherProcess | None = None
        self._starting = threading.Lock()

    def fork(self, link: socket.socket) -> tuple[int, Callable[[], int]]:
        """Returns the new process's id, and a function that ends it and gives its status."""
        with self._starting:
            if self._process is None or not self._process.is_alive:
                self._process = _LauncherProcess(self._setup)
            process = self._process
        if (child := process.ask(FORK, link.fileno())) < 0:
            raise OSError(-child, os.strerror(-child))
        return child, partial(process.ask, child)


class _LauncherProcess:
    def __init__(self, setup: bytes) -> None:
        self._control, theirs = socket.socketpair()
        module = "pipit_server.engine.grammars.launcher_main"
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", module, str(theirs.fileno())],
                stdin=subprocess.PIPE,
                pass_fds=[theirs.fileno()],
                env=os.environ
                | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))}  # a script may add to it
                | {"TOKENIZERS_PARALLELISM": "false"},
                start_new_session=True,  # out of the reach of Ctrl-C
            )
        self._turn = threading.Lock()
        weakref.finalize(self, _stop, self._control, self._process)
        assert self._process.stdin
        with self._process.stdin as stream:
            stream.write(setup)

    @property
    def is_alive(self) -> bool:
        return self._process.poll() is None

    def ask(self, command: int, *descriptors: int) -> int:
        with self._turn:
            socket.send_fds(self._control, [NUMBER.pack(command)], descriptors)
            if not (reply := self._control.recv(NUMBER.size, socket.MSG_WAITALL)):
                raise ConnectionError("the launcher has ended")
        return int(NUMBER.unpack(reply)[0])


def _stop(control: socket.socket, process: "subprocess.Popen[bytes]") -> None:
    control.close()
    if process.poll() is None:
        os.killpg(process.pid, signal.SIGKILL)  # with its children
        process.wait()


class GrammarProcess:
    """The first question starts it."""

    def __init__(self, launcher: Launcher, grammar: Grammar) -> None:
        self._launcher, self._grammar = launcher, grammar
        self._thread = ThreadPoolExecutor(1, "grammar")
        self._link, self._theirs = socket.socketpair()
        self._stream = self._link.makefile("rb")
        self._reap: Callable[[], int] | None = None
        self.compiled_bytes: int | None = None  # its own memory, once it has compiled

    def ask(self, question: Question) -> Future[Answer]:
        """One at a time, and none after a failure of the whole."""
        return self._thread.submit(self._exchange, question)

    def close(self) -> None:
        """Ends it even in the middle of a question."""
        with contextlib.suppress(OSError):  # it has ended already
            self._link.shutdown(socket.SHUT_RDWR)
        self._thread.submit(self._release)
        self._thread.shutdown(wait=False)

    def _exchange(self, question: Question) -> Answer:
        message, child = pickle.dumps(question), None
        try:
            if self.compiled_bytes is None:
                with self._theirs:
                    child, self._reap = self._launcher.fork(self._theirs)
                message = pickle.dumps(tuple(self._grammar)) + message
            with contextlib.suppress(ConnectionError):  # it may have left its last word
                self._link.sendall(message)
            answer: Answer = pickle.load(self._stream)
        except (OSError, EOFError, pickle.UnpicklingError) as error:
            status = self._end()
            if status in _LIMITS_BY_STATUS:
                return Failure("rejected", _LIMITS_BY_STATUS[status])
            return Failure("error", f"it ended with status {status}" if status else repr(error))
        if child:
            self.compiled_bytes = _bytes_beyond_parent(child)
        return answer

    def _end(self) -> int:
        reap, self._reap = self._reap, None
        with contextlib.suppress(OSError):  # with the launcher gone, the closed link ends it
            return reap() if reap else 0
        return 0

    def _release(self) -> None:
        self._end()
        for own in (self._stream, self._link, self._theirs):
            own.close()


def _bytes_beyond_parent(child: int) -> int:
    try:
        process = psutil.Process(child)
        return max(process.memory_info().vms - psutil.Process(process.ppid()).memory_info().vms, 0)
    except psutil.Error:
        return 0
