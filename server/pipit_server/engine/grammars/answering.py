"""The life of one grammar's process. The kernel enforces its limits by ending it."""

import contextlib
import os
import pickle
import socket
import sys
import time
from collections.abc import Callable
from functools import partial

from llguidance import LLTokenizer

from pipit_model.system import return_freed_memory
from pipit_server.engine.grammars.matchers import GrammarError, Matchers, index_vocabulary
from pipit_server.engine.grammars.protocol import CPU_SECONDS, MEMORY_MIB, Failure, Outlook
from pipit_server.logs import trace_without_message
from pipit_server.sandbox.limits import bytes_grown, limit_memory, limit_time

_CACHE_BYTES = 32 << 20
_MOST_FORCED, _MOST_MASKS = 32, 256  # how far one sequence looks ahead, and all of them together
# An ordinary mask takes well under a millisecond. A process that takes more than this allowance
# lowers its priority, so that it cannot slow the models' steps.
_SECONDS_FOR_FREE, _SECONDS_PER_MASK = 0.25, 0.003


def prepare() -> Callable[[socket.socket], None]:
    """Runs in the launcher, which is given a pickled tokenizer and the EOS ids."""
    try:
        tokenizer, eos = pickle.load(sys.stdin.buffer), pickle.load(sys.stdin.buffer)
    except (EOFError, pickle.UnpicklingError):
        sys.exit()  # the engine ended while it was sending them
    index = index_vocabulary(tokenizer, eos)
    with contextlib.suppress(GrammarError):  # a model of characters may have no quote
        Matchers(index, "json_schema", '{"type": "string"}')  # builds tables that children need
    return_freed_memory()
    return partial(_serve_grammar, index=index)


def _serve_grammar(link: socket.socket, index: LLTokenizer) -> None:
    try:
        limit_memory(MEMORY_MIB)
        _answer_questions(link, index)
    except (EOFError, ConnectionError, MemoryError):
        raise  # the engine has gone, or the exit status will report the limit
    except GrammarError as error:
        link.sendall(pickle.dumps((Failure("rejected", str(error)), 0)))
    except BaseException as error:  # a panic in Rust is no Exception
        link.sendall(pickle.dumps((Failure("error", trace_without_message(error)), 0)))


def _answer_questions(link: socket.socket, index: LLTokenizer) -> None:
    stream = link.makefile("rb")
    limit_time(CPU_SECONDS)
    matchers = Matchers(index, *pickle.load(stream))
    most_bytes = bytes_grown() + _CACHE_BYTES
    fair_seconds = time.process_time() + _SECONDS_FOR_FREE
    while True:
        matchers.keep_only(question := pickle.load(stream))
        replies = {sequence: reply for sequence, reply in question.items() if reply is not None}
        answer, masks, most_forced = {}, 0, min(_MOST_FORCED, _MOST_MASKS // len(replies))
        for sequence, (reply, drafted) in replies.items():
            limit_time(CPU_SECONDS)
            answer[sequence] = outlook = matchers.look_ahead(sequence, reply, most_forced, drafted)
            masks += len(outlook.masks) if isinstance(outlook, Outlook) else 1
            if bytes_grown() > most_bytes:
                matchers.keep_only(())  # each is built again from its reply
                most_bytes = max(most_bytes, bytes_grown())  # malloc may keep it
        fair_seconds += _SECONDS_PER_MASK * masks
        if time.process_time() > fair_seconds:
            os.nice(19)
        link.sendall(pickle.dumps((answer, bytes_grown())))
