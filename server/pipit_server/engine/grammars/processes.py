"""The engine's handles on the grammars' processes. All waiting is done on their own threads."""

import contextlib
import pickle
import socket
from concurrent.futures import Future, ThreadPoolExecutor
from typing import cast

import psutil

from pipit_server.engine.decoder.messages import Grammar
from pipit_server.engine.grammars.protocol import CPU_SECONDS, MEMORY_MIB, Answer, Failure, Question
from pipit_server.sandbox import limits
from pipit_server.sandbox.launcher import Child, Launcher

_LIMITS_BY_STATUS: dict[int, str] = {
    limits.OUT_OF_TIME: f"it is too complex: it takes more than the limit of {CPU_SECONDS} s",
    limits.OUT_OF_MEMORY: f"it is too complex: it takes more than the limit of {MEMORY_MIB} MiB",
    limits.CRASHED: "it is nested too deeply, counting its references",
}


class GrammarLauncher(Launcher):
    """Indexes one vocabulary for llguidance, and forks the processes that share that index."""

    def __init__(
        self, pickled_tokenizer: bytes, eos: frozenset[int], hang_seconds: float | None = None
    ) -> None:
        setup = pickled_tokenizer + pickle.dumps(sorted(eos))
        super().__init__("pipit_server.engine.grammars.answering:prepare", setup)
        self.hang_seconds = hang_seconds


class GrammarProcess:
    """Starts at the first question. If it is killed or frozen, another takes its place."""

    def __init__(self, launcher: GrammarLauncher, grammar: Grammar) -> None:
        self._launcher, self._grammar = launcher, grammar
        self._thread = ThreadPoolExecutor(1, "grammar")
        self._child: Child | None = None
        self._is_closed = False
        self.compiled_bytes: int | None = None  # the memory that its grammar takes

    def ask(self, question: Question) -> Future[Answer]:
        """Ask again only once this has been answered, and not with a `Failure`."""
        return self._thread.submit(self._answer, question)

    def close(self) -> None:
        """Ends it even in the middle of a question."""
        self._is_closed = True
        if child := self._child:
            with contextlib.suppress(OSError):  # it has ended already
                child.link.shutdown(socket.SHUT_RDWR)
        self._thread.submit(self._end)
        self._thread.shutdown(wait=False)

    def _answer(self, question: Question) -> Answer:
        for _ in range(limits.MOST_RESUMPTIONS + 1):
            try:
                return self._exchange(question)
            except (OSError, EOFError, pickle.UnpicklingError, psutil.Error) as error:
                if (status := self._end()) in _LIMITS_BY_STATUS:
                    return Failure("rejected", _LIMITS_BY_STATUS[status])
                cause = f"it ended with status {status}" if status else repr(error)
            if self._is_closed:
                break
        return Failure("error", cause)

    def _exchange(self, question: Question) -> Answer:
        introduction = b""
        if (child := self._child) is None:
            child = self._child = self._launcher.fork()
            child.link.settimeout(self._launcher.hang_seconds)
            introduction = pickle.dumps(tuple(self._grammar))
        if self._is_closed:  # it was closed during the fork, when there was no link to shut down
            raise EOFError
        with contextlib.suppress(ConnectionError):  # it may have sent a failure before it ended
            child.link.sendall(introduction + pickle.dumps(question))
        _wait_for_answer(child)
        with child.link.makefile("rb") as stream:
            answer, size = cast(tuple[Answer, int], pickle.load(stream))
        if introduction:
            self.compiled_bytes = size
        return answer

    def _end(self) -> int:
        child, self._child = self._child, None
        return child.end() if child else 0


def _wait_for_answer(child: Child) -> None:
    """A child that is still computing gets more time, since its own limit will end it."""
    while True:
        try:
            child.link.recv(1, socket.MSG_PEEK)
            return
        except TimeoutError:
            if psutil.Process(child.pid).status() != psutil.STATUS_RUNNING:
                raise
