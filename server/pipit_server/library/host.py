"""Holds one model as a server would, but with the worker's loop in this process."""

import asyncio
import contextlib
import os
import signal
import sys
import threading
from collections.abc import Callable, Coroutine, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Generic, TypeVar

from pipit_client.errors import error_class
from pipit_server.config.options import ModelOptions
from pipit_server.config.settings import SettingsError, load_settings
from pipit_server.engine.host import default_threads
from pipit_server.errors import ServiceError
from pipit_server.metrics import Metrics
from pipit_server.service.admission.call import Call
from pipit_server.service.admission.lanes import Lanes
from pipit_server.service.catalogue import Model
from pipit_server.service.loader import open_model
from pipit_server.supervisor.dispatch import Dispatch
from pipit_server.worker.loop import Worker

T = TypeVar("T")

_IDLE_SECONDS = 0.001


class Host(Generic[Model]):
    def __init__(
        self, source: str | os.PathLike[str], flags: Mapping[str, Any], wanted: type[Model]
    ) -> None:
        known = ["device", "threads", *ModelOptions.model_fields]
        if unknown := flags.keys() - set(known):
            raise TypeError(f"unknown argument `{min(unknown)}`; the flags are {', '.join(known)}")
        given = {k: os.fspath(v) if isinstance(v, os.PathLike) else v for k, v in flags.items()}
        try:
            settings = load_settings([os.fspath(source)], given | {"max_waiting": sys.maxsize}, {})
        except SettingsError as error:
            raise ValueError(str(error)) from None
        self._worker, self.turn = Worker(), threading.Lock()
        self._dispatch = Dispatch(self._worker)
        self._threads = settings.threads or default_threads()
        [only] = settings.for_one_model().models
        model, command = open_model(only, settings.device, self._threads, self._dispatch, Metrics())
        if not isinstance(model, wanted):
            raise ValueError(f"{model.name} is {model.noun}, not {wanted.noun}")
        model.attach(self._worker.load(command))
        self.model = model

    def step(self, timeout: float) -> bool:
        """False if there was nothing to do."""
        with _holding_interrupts():
            events = list(self._worker.turn(timeout))
            for event in events:
                self._dispatch.deliver(event)
        return bool(events) or self._worker.is_busy

    def run(self, work: Callable[[Call], Coroutine[Any, Any, T]]) -> T:
        """On a thread of its own, since the caller's may have an event loop, as in a notebook."""
        call = Call("library", "", {})
        with self.turn, client_errors(), ThreadPoolExecutor(1) as thread:
            try:
                return thread.submit(asyncio.run, self._drive(call, work)).result()
            finally:
                call.has_ended = True

    async def _drive(self, call: Call, work: Callable[[Call], Coroutine[Any, Any, T]]) -> T:
        call.lanes, task = Lanes(self._threads), asyncio.create_task(work(call))
        with contextlib.closing(call.cleanup):
            while not task.done():
                if call.has_ended:
                    task.cancel()
                await asyncio.wait([task], timeout=0 if self.step(0) else _IDLE_SECONDS)
        return task.result()


@contextlib.contextmanager
def _holding_interrupts() -> Iterator[None]:
    """Ctrl+C waits for the end of a step, in the middle of which it would cost the prefix cache."""
    usual = signal.getsignal(signal.SIGINT)
    if threading.current_thread() is not threading.main_thread() or not callable(usual):
        yield
        return
    held: list[Any] = []
    signal.signal(signal.SIGINT, lambda *arguments: held.append(arguments))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, usual)
        if held:
            usual(*held[0])


@contextlib.contextmanager
def client_errors(place: str = "") -> Iterator[None]:
    """A script gets the same exceptions whether or not it goes through a server."""
    try:
        yield
    except ServiceError as error:
        raise error_class(error.type)(place + error.message, error.param) from None
