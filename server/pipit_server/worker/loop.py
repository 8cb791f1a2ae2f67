"""Holds the engines, and gives the next step to the one that has had the least time."""

import gc
import logging
import queue
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pkgutil import resolve_name
from typing import Any, NamedTuple, Protocol

import torch

from pipit_model.checkpoint.errors import CheckpointError
from pipit_model.kernels.selection import DeviceError
from pipit_server.engine.facts import Facts
from pipit_server.engine.limits import PoolTooLargeError
from pipit_server.logs import trace_without_message
from pipit_server.worker import messages
from pipit_server.worker.messages import Command, Event, Load, LoadFailed

logger = logging.getLogger(__name__)


class Steppable(Protocol):
    """What the worker needs of an engine."""

    @property
    def has_work(self) -> bool: ...
    def add(self, request: Any) -> None: ...
    def abort(self, request_id: int) -> None: ...
    def step(self) -> Any:
        """A report for its served model, or None if there is no news."""


@dataclass
class _Hosted:
    engine: Steppable
    seconds: float = 0  # spent in its steps
    is_due: bool = False  # it has work, or its gauges have changed


class _Built(NamedTuple):
    model: int
    engine: Steppable
    facts: Facts


class _Woken(NamedTuple):
    """Another thread has prepared work for this model."""

    model: int


_Message = Command | _Built | LoadFailed | _Woken


class Worker:
    """Any thread may `send`. One thread calls `turn`, and models load on threads of their own."""

    def __init__(self) -> None:
        self._inbox: queue.SimpleQueue[_Message] = queue.SimpleQueue()
        self._models: dict[int, _Hosted] = {}
        self._clock = 0.0
        self._loading = threading.Lock()  # one at a time, so that each sees what memory is left

    @property
    def is_busy(self) -> bool:
        return any(model.is_due for model in self._models.values())

    def send(self, command: Command) -> None:
        self._inbox.put(command)

    def turn(self, timeout: float | None = None) -> Iterator[Event]:
        """Obey all that was sent, and take one step. With nothing to step, it waits."""
        while not self._inbox.empty() or not self.is_busy:
            try:
                message = self._inbox.get(timeout=timeout)
            except queue.Empty:
                return
            if (answer := self._handle(message)) is not None:
                yield answer
        _, model = min((m.seconds, model) for model, m in self._models.items() if m.is_due)
        hosted, start = self._models[model], time.perf_counter()
        report = hosted.engine.step()
        self._clock = hosted.seconds
        hosted.seconds += time.perf_counter() - start
        hosted.is_due = hosted.engine.has_work
        if report is not None:
            yield messages.Stepped(model, report)

    def load(self, command: Load) -> Any:
        """On the caller's thread. Returns the facts, and the model serves from the next turn."""
        wake = partial(self._inbox.put, _Woken(command.model))
        with self._loading:
            engine, facts = resolve_name(command.kind.engine)(command.recipe, wake)
        self._inbox.put(_Built(command.model, engine, facts))
        return facts

    def _handle(self, message: _Message) -> Event | None:
        match message:
            case messages.Add(model, request):
                try:
                    self._wake(model).add(request)
                except Exception as error:  # the engine has not changed, so no other suffers
                    logger.error("The engine refused a request:\n%s", trace_without_message(error))
                    return messages.AddFailed(request.id)
            case messages.Abort(model, request_id) if model in self._models:
                self._wake(model).abort(request_id)
            case _Woken(model) if model in self._models:
                self._wake(model)
            case messages.Ping():
                return messages.Pong()
            case messages.Unload(model) if model in self._models:
                del self._models[model]
                gc.collect()
                torch.cuda.empty_cache()  # so that the next model sees the memory as free
            case Load():
                threading.Thread(target=self._try_to_load, args=(message,), daemon=True).start()
            case _Built(model, engine, facts):
                self._models[model] = _Hosted(engine)
                return messages.Loaded(model, facts)
            case LoadFailed():
                return message
        return None

    def _wake(self, model: int) -> Steppable:
        hosted = self._models[model]
        hosted.seconds = max(hosted.seconds, self._clock)  # idling earns no credit
        hosted.is_due = True
        return hosted.engine

    def _try_to_load(self, command: Load) -> None:
        try:
            self.load(command)
        except (CheckpointError, DeviceError, PoolTooLargeError) as error:
            self._inbox.put(LoadFailed(command.model, str(error)))
        except Exception as error:
            logger.exception("Loading a model failed")
            self._inbox.put(LoadFailed(command.model, f"{type(error).__name__}: {error}"))
