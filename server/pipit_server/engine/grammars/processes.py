"""The engine's handles on the grammars' processes. All waiting is done on their own threads."""

import contextlib
import pickle
import socket
from concurrent.futures import Future, ThreadPoolExecutor

import psutil

from pipit_server.engine.decoder.messages import Grammar
from pipit_server.engine.grammars.protocol import CPU_SECONDS, MEMORY_MIB, Answer, Failure, Question
from pipit_server.sandbox import launcher, limits

_LIMITS_BY_STATUS: dict[int, str] = {
    limits.OUT_OF_TIME: f"it is too complex: it takes more than the limit of {CPU_SECONDS} s",
    limits.OUT_OF_MEMORY: f"it is too complex: it takes more than the limit of {MEMORY_MIB} MiB",
    limits.CRASHED: "it is nested too deeply, counting its references",
}


class Launcher(launcher.Launcher):
    """Its children share its index of one vocabulary."""

    def __init__(self, pickled_tokenizer: bytes, eos: frozenset[int]) -> None:
        setup = pickled_tokenizer + pickle.dumps(sorted(eos))
        super().__init__("pipit_server.engine.grammars.answering:prepare", setup)


class GrammarProcess:
    """The first question starts it. If it is killed from outside, another takes its place."""

    def __init__(self, launcher: Launcher, grammar: Grammar) -> None:
        self._launcher, self._grammar = launcher, grammar
        self._thread = ThreadPoolExecutor(1, "grammar")
        self._child: _Child | None = None
        self._tokens: dict[int, list[int]] = {}  # all of each sequence's so far
        self._is_closed = False
        self.compiled_bytes: int | None = None  # its own memory, once it has compiled

    def ask(self, question: Question) -> Future[Answer]:
        """One at a time, and none after a failure of the whole."""
        return self._thread.submit(self._answer, question)

    def close(self) -> None:
        """Ends it even in the middle of a question."""
        self._is_closed = True
        if child := self._child:
            with contextlib.suppress(OSError):  # it has ended already
                child.process.link.shutdown(socket.SHUT_RDWR)
        self._thread.submit(self._end)
        self._thread.shutdown(wait=False)

    def _answer(self, question: Question) -> Answer:
        for sequence in question.ended:
            self._tokens.pop(sequence, None)
        for sequence, new in question.tokens.items():
            self._tokens.setdefault(sequence, []).extend(new)
        for _ in range(limits.MOST_RESUMPTIONS + 1):
            try:
                return self._exchange(question)
            except (OSError, EOFError, pickle.UnpicklingError) as error:
                if (status := self._end()) in _LIMITS_BY_STATUS:
                    return Failure("rejected", _LIMITS_BY_STATUS[status])
                cause = f"it ended with status {status}" if status else repr(error)
            if self._is_closed:
                break
        return Failure("error", cause)

    def _exchange(self, question: Question) -> Answer:
        introduction = b""
        if (child := self._child) is None:
            child = self._child = _Child(self._launcher)
            introduction = pickle.dumps(tuple(self._grammar))
        if self._is_closed:  # during the fork, when there was no link to shut down
            raise EOFError
        child.sequences.difference_update(question.ended)
        unknown = question.tokens.keys() - child.sequences
        child.sequences |= unknown
        tokens = question.tokens | {sequence: self._tokens[sequence] for sequence in unknown}
        message = introduction + pickle.dumps(question._replace(tokens=tokens))
        with contextlib.suppress(ConnectionError):  # it may have left its last word
            child.process.link.sendall(message)
        answer: Answer = pickle.load(child.stream)
        if introduction:
            self.compiled_bytes = _bytes_beyond_parent(child.process.pid)
        return answer

    def _end(self) -> int:
        if (child := self._child) is None:
            return 0
        self._child = None
        with child.stream:
            return child.process.end()


class _Child:
    def __init__(self, launcher: Launcher) -> None:
        self.process = launcher.fork()
        self.stream = self.process.link.makefile("rb")
        self.sequences: set[int] = set()  # whose earlier tokens it has been sent


def _bytes_beyond_parent(child: int) -> int:
    try:
        process = psutil.Process(child)
        return max(process.memory_info().vms - psutil.Process(process.ppid()).memory_info().vms, 0)
    except psutil.Error:
        return 0
