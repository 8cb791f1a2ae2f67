"""Runs jobs in other processes, so that a crash, a hang or a spoilt CUDA context ends one job."""

import contextlib
import multiprocessing
import time
import traceback
from importlib import import_module
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from typing import Any, NamedTuple

import psutil


class Job(NamedTuple):
    title: str
    function: str  # module.name, with a leading dot for this package: only the lanes import torch
    arguments: tuple[Any, ...]


class Outcome(NamedTuple):
    passed: bool | None  # None: it was not run, or not to its end
    value: Any  # the job's result, or why it failed


class Lane:
    """One process, kept between jobs so that they can share a loaded model."""

    def __init__(self) -> None:
        self._running: tuple[BaseProcess, Connection] | None = None

    def run(self, job: Job, deadline: float) -> Outcome:
        """`deadline` is on time.monotonic()."""
        if time.monotonic() >= deadline:
            return Outcome(None, "no time was left to start it")
        _, link = self._running = self._running or _start()
        try:
            link.send(job)
            if not link.poll(max(deadline - time.monotonic(), 0)):
                outcome, is_sound = Outcome(None, "it ran out of time"), False
            else:
                outcome, is_sound = link.recv()
        except (EOFError, ConnectionError):
            outcome, is_sound = Outcome(False, "its process died"), False
        if not is_sound:
            self.close()
        return outcome

    def close(self) -> None:
        if self._running:
            process, link = self._running
            with contextlib.suppress(psutil.NoSuchProcess):
                for child in psutil.Process(process.pid).children():  # such as a server
                    child.kill()
            process.kill()
            process.join()
            link.close()
            self._running = None


def _start() -> tuple[BaseProcess, Connection]:
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    process = context.Process(target=_serve, args=(theirs,))
    process.start()
    theirs.close()
    return process, ours


def _serve(link: Connection) -> None:
    while True:
        job = link.recv()
        module, name = job.function.rsplit(".", 1)
        try:
            function = getattr(import_module(module, __package__), name)
            link.send((Outcome(True, function(*job.arguments)), True))
        except ModuleNotFoundError as error:
            link.send((Outcome(None, f"it needs {error.name}"), True))
        except Exception as error:
            # After anything but a wrong result, the CUDA context may be beyond use.
            link.send((Outcome(False, traceback.format_exc(-6)), isinstance(error, AssertionError)))
