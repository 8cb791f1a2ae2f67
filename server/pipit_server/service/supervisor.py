"""Keeps a worker running with every model loaded, and knows which requests are in it."""

import asyncio
import itertools
import logging
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

from pipit_server.engine.messages import Abort, Add, Event, Load, Loaded, LoadFailed, Stepped
from pipit_server.metrics import Metrics
from pipit_server.service.errors import Internal, ServiceError, Unavailable
from pipit_server.service.worker_process import WorkerProcess

logger = logging.getLogger(__name__)

_LONGEST_PAUSE_SECONDS = 30


class LoadError(Exception):
    """The worker could not load a model."""


class Ticket(Protocol):
    """One request that is in the worker."""

    id: int

    def engine_request(self) -> Any:
        """What an engine needs in order to do the part that is not done yet."""

    def fail(self, error: ServiceError) -> None: ...


@dataclass
class _Model:
    recipe: Any
    on_report: Callable[[Any], None]
    on_reset: Callable[[], None]
    loaded: asyncio.Future[Any]


class Supervisor:
    def __init__(self, threads: int, metrics: Metrics, on_change: Callable[[], None]) -> None:
        """`on_change` is called when the worker goes down or comes back."""
        self._threads, self._metrics, self._on_change = threads, metrics, on_change
        self._numbers = itertools.count()
        self._models: dict[int, _Model] = {}
        self._tickets: dict[int, tuple[int, Ticket]] = {}  # by id, each with its model
        self._worker: WorkerProcess | None = None
        self._watcher: asyncio.Task[None] | None = None
        self.is_up = False

    async def start(self) -> None:
        self._worker = await WorkerProcess.start(self._threads, self._on_event)
        self._watcher = asyncio.create_task(self._watch(self._worker))
        self.is_up = True

    async def stop(self) -> None:
        self.is_up = False
        if self._watcher:
            self._watcher.cancel()
        self._fail_all(Unavailable("the server is shutting down"))
        if self._worker:
            await self._worker.kill()

    async def load(
        self, recipe: Any, on_report: Callable[[Any], None], on_reset: Callable[[], None]
    ) -> tuple[int, Any]:
        """Returns the model's handle and its facts. `on_reset` says that its engine is gone."""
        model = self.new_id()
        self._models[model] = _Model(recipe, on_report, on_reset, asyncio.Future())
        try:
            self._send(Load(model, recipe))
            return model, await self._models[model].loaded
        except LoadError:
            del self._models[model]
            raise

    def new_id(self) -> int:
        return next(self._numbers)

    def submit(self, model: int, ticket: Ticket) -> None:
        if not self.is_up:
            raise Unavailable("the engine is restarting; try again shortly")
        self._tickets[ticket.id] = (model, ticket)
        self._send(Add(model, ticket.engine_request()))

    def ticket(self, ticket_id: int) -> Any:
        """None if it was withdrawn: the worker hears of that a step or two later."""
        return self._tickets.get(ticket_id, (None, None))[1]

    def withdraw(self, ticket: Ticket, *, engine_is_done: bool = False) -> None:
        if (entry := self._tickets.pop(ticket.id, None)) and not engine_is_done:
            self._send(Abort(entry[0], ticket.id))

    def _send(self, command: Load | Add | Abort) -> None:
        if self._worker:
            self._worker.send(command)

    def _on_event(self, event: Event) -> None:
        model = self._models.get(event.model)
        match event:
            case Stepped(_, report) if model:
                model.on_report(report)
            case Loaded(_, facts) if model and not model.loaded.done():
                model.loaded.set_result(facts)
            case LoadFailed(_, reason) if model and not model.loaded.done():
                model.loaded.set_exception(LoadError(reason))

    async def _watch(self, worker: WorkerProcess) -> None:
        while True:
            status = await worker.wait()
            await worker.kill()
            logger.error("The engine's process ended with status %d.", status)
            self.is_up = False
            self._on_change()
            self._fail_all(Internal("the engine stopped while it was working on this request"))
            for model in self._models.values():
                if model.loaded.done():
                    model.on_reset()
                else:
                    model.loaded.set_exception(LoadError(_ended(status)))
            worker = await self._restart()
            self.is_up = True
            self._on_change()

    async def _restart(self) -> WorkerProcess:
        pause = 0.1
        while True:
            await asyncio.sleep(pause)
            self._metrics.engine_restarts.inc()
            self._worker = worker = await WorkerProcess.start(self._threads, self._on_event)
            try:
                await self._reload(worker)
            except LoadError as error:
                logger.error("The engine did not come back: %s", error)
                await worker.kill()
                pause = min(4 * pause, _LONGEST_PAUSE_SECONDS)
            else:
                return worker

    async def _reload(self, worker: WorkerProcess) -> None:
        ended = asyncio.ensure_future(worker.wait())
        try:
            for handle, model in list(self._models.items()):
                model.loaded = asyncio.Future()
                worker.send(Load(handle, model.recipe))
                await asyncio.wait([model.loaded, ended], return_when=asyncio.FIRST_COMPLETED)
                if ended.done():
                    raise LoadError(_ended(ended.result()))
                model.loaded.result()
        finally:
            ended.cancel()

    def _fail_all(self, error: ServiceError) -> None:
        tickets, self._tickets = self._tickets, {}
        for _, ticket in tickets.values():
            ticket.fail(error)


def _ended(status: int) -> str:
    hint = ", as happens when memory runs out" if status == -9 else ""
    return f"the engine's process ended with status {status}{hint}"
