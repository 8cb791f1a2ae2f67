"""Holds the engines, and gives the next step to the one that has had the least time."""

import gc
import logging
import queue
import threading
import time
from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from functools import partial
from pkgutil import resolve_name
from typing import Any, NamedTuple, Protocol
from weakref import WeakValueDictionary

import torch

from pipit_model.checkpoint.errors import CheckpointError
from pipit_model.kernels.devices import DeviceError
from pipit_server.engine import host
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


class Shareable(Steppable, Protocol):
    """The engine of a recipe that has `shared_as`. It serves all models that are alike in that."""

    def join(self, model: int, recipe: Any) -> None:
        """On another thread than the one that steps."""

    def leave(self, model: int) -> None: ...
    def step(self) -> dict[int, Any]:
        """The reports, by model."""


@dataclass(eq=False)
class _Hosted:
    engine: Any  # Steppable, or Shareable
    facts: Facts
    first_model: int
    is_shareable: bool
    seconds: float = 0  # spent in its steps
    unreported: float = 0  # seconds
    is_due: bool = False  # it has work, or its gauges have changed


class _Built(NamedTuple):
    model: int
    hosted: _Hosted


class _Woken(NamedTuple):
    """Another thread has prepared work for the engine that was built for this model."""

    first_model: int


_Message = Command | _Built | LoadFailed | _Woken


class Worker:
    """Any thread may `send`. One thread calls `turn`, and models load on threads of their own."""

    def __init__(self) -> None:
        self._inbox: queue.SimpleQueue[_Message] = queue.SimpleQueue()
        self._models: dict[int, _Hosted] = {}
        self._shareable = WeakValueDictionary[Hashable, _Hosted]()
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
        hosted = min((own for own in self._models.values() if own.is_due), key=lambda m: m.seconds)
        start, report = time.perf_counter(), hosted.engine.step()
        self._clock = hosted.seconds
        took = time.perf_counter() - start
        hosted.seconds, hosted.unreported = hosted.seconds + took, hosted.unreported + took
        hosted.is_due = hosted.engine.has_work
        if report is None or report == {}:
            return
        reports = report if hosted.is_shareable else {hosted.first_model: report}
        share, hosted.unreported = hosted.unreported / len(reports), 0
        for model, own in reports.items():
            yield messages.Stepped(model, own, share)

    def load(self, command: Load) -> Any:
        """On the caller's thread. Returns the facts, and the model serves from the next turn."""
        model, kind, recipe = command
        key = getattr(recipe, "shared_as", None)
        with self._loading:
            if (hosted := self._shareable.get(key)) is None:
                wake = partial(self._inbox.put, _Woken(model))
                engine, facts = resolve_name(kind.engine)(recipe, wake)
                hosted = _Hosted(engine, facts, model, is_shareable=key is not None)
            if hosted.is_shareable:
                hosted.engine.join(model, recipe)
                self._shareable[key] = hosted
        self._inbox.put(_Built(model, hosted))
        return hosted.facts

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
            case _Woken(first_model):
                for model in self._models:
                    if self._models[model].first_model == first_model:
                        self._wake(model)
            case messages.Ping():
                return messages.Pong()
            case messages.Unload(model) if model in self._models:
                if self._models[model].is_shareable:
                    self._models[model].engine.leave(model)
                del self._models[model]
                gc.collect()
                host.return_freed_memory()
                torch.cuda.empty_cache()  # so that the next model sees the memory as free
            case Load():
                threading.Thread(target=self._try_to_load, args=(message,), daemon=True).start()
            case _Built(model, hosted):
                self._models[model] = hosted
                return messages.Loaded(model, hosted.facts)
            case LoadFailed():
                return message
        return None

    def _wake(self, model: int) -> Steppable:
        hosted = self._models[model]
        hosted.seconds = max(hosted.seconds, self._clock)  # idling earns no credit
        hosted.is_due = True
        engine: Steppable = hosted.engine
        return engine

    def _try_to_load(self, command: Load) -> None:
        try:
            self.load(command)
        except (CheckpointError, DeviceError, PoolTooLargeError) as error:
            self._inbox.put(LoadFailed(command.model, str(error)))
        except Exception as error:
            logger.exception("Loading a model failed")
            self._inbox.put(LoadFailed(command.model, f"{type(error).__name__}: {error}"))
