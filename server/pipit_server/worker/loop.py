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
from typing import NamedTuple
from weakref import WeakValueDictionary

from pipit_model.checkpoint.errors import CheckpointError
from pipit_model.kernels.devices import DeviceError, choose_device
from pipit_model.system import return_freed_memory
from pipit_server.engine.contract import HostedEngine, LoadEngine
from pipit_server.engine.facts import Facts
from pipit_server.engine.host import free_bytes
from pipit_server.engine.limits import PoolTooLargeError
from pipit_server.logs import trace_without_message
from pipit_server.worker import messages
from pipit_server.worker.messages import Command, Event, Load, LoadFailed, Measure, Measured

logger = logging.getLogger(__name__)


@dataclass(eq=False)
class _Hosted:
    engine: HostedEngine
    facts: Facts
    first_model: int
    seconds: float = 0  # spent in its steps
    unreported: float = 0  # seconds of steps that no report has counted yet
    is_due: bool = False  # it has work, or its gauges have changed


class _Built(NamedTuple):
    model: int
    hosted: _Hosted


class _Woken(NamedTuple):
    """Another thread has prepared work for the engine that was built for this model."""

    first_model: int


_Message = Command | _Built | LoadFailed | Measured | _Woken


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
        """Carries out all commands, and takes one step. With no work, it waits for a command."""
        while not self._inbox.empty() or not self.is_busy:
            try:
                message = self._inbox.get(timeout=timeout)
            except queue.Empty:
                return
            if (answer := self._handle(message)) is not None:
                yield answer
        hosted = min((h for h in self._models.values() if h.is_due), key=lambda h: h.seconds)
        start, reports = time.perf_counter(), hosted.engine.step()
        self._clock = hosted.seconds
        took = time.perf_counter() - start
        hosted.seconds, hosted.unreported = hosted.seconds + took, hosted.unreported + took
        hosted.is_due = hosted.engine.has_work
        if not reports:
            return
        share, hosted.unreported = hosted.unreported / len(reports), 0
        yield from (messages.Stepped(model, report, share) for model, report in reports.items())

    def load(self, command: Load) -> Facts:
        """On the caller's thread. Returns the facts, and the model serves from the next turn."""
        model, kind, recipe = command
        with self._loading:
            if (hosted := self._shareable.get(recipe.shared_as)) is None:
                load: LoadEngine = resolve_name(kind.engine)
                engine, facts = load(recipe, partial(self._inbox.put, _Woken(model)))
                hosted = _Hosted(engine, facts, model)
            hosted.engine.join(model, recipe)
            if recipe.shared_as is not None:
                self._shareable[recipe.shared_as] = hosted
        self._inbox.put(_Built(model, hosted))
        return hosted.facts

    def _handle(self, message: _Message) -> Event | None:
        match message:
            case messages.AddRequest(model, request):
                try:
                    self._wake(model).add(request)
                except Exception as error:  # the engine is unchanged, so other requests go on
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
                self._models[model].engine.leave(model)
                device = self._models.pop(model).facts.device
                gc.collect()
                return_freed_memory()
                if device == "cuda":
                    from pipit_model.kernels import gpu

                    gpu.release_memory()
            case Load() | Measure():
                threading.Thread(target=self._try_to_load, args=(message,), daemon=True).start()
            case _Built(model, hosted):
                self._models[model] = hosted
                return messages.Loaded(model, hosted.facts)
            case LoadFailed() | Measured():
                return message
        return None

    def _wake(self, model: int) -> HostedEngine:
        hosted = self._models[model]
        hosted.seconds = max(hosted.seconds, self._clock)  # no credit for time spent idle
        hosted.is_due = True
        return hosted.engine

    def _try_to_load(self, command: Load | Measure) -> None:
        try:
            if isinstance(command, Load):
                self.load(command)
            else:
                device = choose_device(command.device)
                self._inbox.put(Measured(command.model, device.type, free_bytes(device)))
        except (CheckpointError, DeviceError, PoolTooLargeError) as error:
            self._inbox.put(LoadFailed(command.model, str(error)))
        except Exception as error:
            logger.exception("Loading a model failed")
            self._inbox.put(LoadFailed(command.model, f"{type(error).__name__}: {error}"))
