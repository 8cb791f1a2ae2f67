"""The life of one grammar's process. The kernel enforces its limits by ending it."""

import contextlib
import os
import pickle
import resource
import signal
import socket
import time
from pathlib import Path

import psutil
from llguidance import LLTokenizer

from pipit_server.engine.grammars.matchers import GrammarError, Matchers
from pipit_server.engine.grammars.protocol import CPU_SECONDS, MEMORY_MIB, Failure
from pipit_server.logs import trace_without_message

_STACK_MIB = 8  # the usual size, so that the verdict on a deep grammar is the same everywhere
_CACHE_BYTES = 32 << 20
# Ordinary masks take well under a millisecond. Past this, the process yields to the models' steps.
_SECONDS_FOR_FREE, _SECONDS_PER_MASK = 0.25, 0.003


def serve_grammar(link: socket.socket, index: LLTokenizer) -> None:
    try:
        _confine()
        _answer_questions(link, index)
    except (EOFError, ConnectionError):
        return
    except MemoryError:
        os.abort()  # as Rust does
    except GrammarError as error:
        link.sendall(pickle.dumps(Failure("rejected", str(error))))
    except BaseException as error:  # a panic in Rust is no Exception
        link.sendall(pickle.dumps(Failure("error", trace_without_message(error))))


def _confine() -> None:
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)  # Rust's last words may quote the grammar
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    with contextlib.suppress(OSError):  # if the machine runs out of memory, this goes first
        Path("/proc/self/oom_score_adj").write_text("1000")
    for kind, limit in (
        (resource.RLIMIT_CORE, 0),
        (resource.RLIMIT_STACK, _STACK_MIB << 20),
        (resource.RLIMIT_AS, psutil.Process().memory_info().vms + (MEMORY_MIB << 20)),
    ):
        with contextlib.suppress(ValueError):  # it is lower already
            resource.setrlimit(kind, (limit, limit))


def _answer_questions(link: socket.socket, index: LLTokenizer) -> None:
    stream, process = link.makefile("rb"), psutil.Process()
    signal.setitimer(signal.ITIMER_PROF, CPU_SECONDS)
    matchers = Matchers(index, *pickle.load(stream))
    most_bytes = process.memory_info().vms + _CACHE_BYTES
    fair_seconds = time.process_time() + _SECONDS_FOR_FREE
    while True:
        tokens, ended = pickle.load(stream)
        for sequence in ended:
            matchers.end(sequence)
        answer = {}
        for sequence, new in tokens.items():
            signal.setitimer(signal.ITIMER_PROF, CPU_SECONDS)
            answer[sequence] = matchers.mask_after(sequence, new)
            if process.memory_info().vms > most_bytes:
                matchers.drop_caches()
                most_bytes = max(most_bytes, process.memory_info().vms)  # malloc may keep it
        fair_seconds += _SECONDS_PER_MASK * len(tokens)
        if time.process_time() > fair_seconds:
            os.nice(19)
        link.sendall(pickle.dumps(answer))
