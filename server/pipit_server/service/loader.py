"""Takes a model from its files into the worker and out again, and keeps the ledger in step."""

import asyncio
import contextvars
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from pkgutil import resolve_name
from typing import TypeVar

from pipit_model.checkpoint.source import Checkpoint
from pipit_server.config.settings import ModelSettings, Settings
from pipit_server.kinds import Kind, open_checkpoint
from pipit_server.metrics import Metrics
from pipit_server.service.ledger import Claim, Ledger
from pipit_server.service.served_model import AnyModel
from pipit_server.supervisor.dispatch import Dispatch
from pipit_server.supervisor.supervisor import LoadError, Supervisor
from pipit_server.worker.messages import Load

T = TypeVar("T")


def open_model(
    settings: ModelSettings,
    device: str,
    threads: int,
    dispatch: Dispatch,
    metrics: Metrics,
    found: tuple[Kind, Checkpoint] | None = None,
) -> tuple[AnyModel, Load]:
    """The model, and the command that makes a worker load it."""
    kind, checkpoint = found or open_checkpoint(settings.source, settings.base)
    model: AnyModel = resolve_name(kind.served)(settings, checkpoint, dispatch, metrics)
    return model, Load(model.handle, kind, model.recipe(device, threads))


class Loader:
    ledger: Ledger  # set by `load_all`

    def __init__(self, settings: Settings, supervisor: Supervisor, metrics: Metrics) -> None:
        self._settings, self._supervisor, self._metrics = settings, supervisor, metrics

    async def load_all(self) -> list[AnyModel]:
        """The models that were named at the start. All weights are counted before any cache."""
        opened = [await self.open(settings) for settings in self._settings.models]
        self.ledger = ledger = Ledger(self._settings, await self._supervisor.measure())
        self._metrics.memory_capacity.set(ledger.capacity)
        self._metrics.memory_claimed.set_function(lambda: ledger.claimed)
        for model, command in opened:
            ledger.claims[model.handle] = ledger.without_caches(model, command, stays=True)
        for model, command in opened:
            await self.load(model, *ledger.plan(model, command, stays=True))
        return [model for model, _ in opened]

    async def open(
        self, settings: ModelSettings, found: tuple[Kind, Checkpoint] | None = None
    ) -> tuple[AnyModel, Load]:
        host = self._settings.device, self._supervisor.threads, self._supervisor.dispatch
        return await in_background(partial(open_model, settings, *host, self._metrics, found))

    async def load(self, model: AnyModel, command: Load, claim: Claim) -> None:
        """The ledger must have room for the claim."""
        self.ledger.claims[model.handle], start = claim, time.monotonic()
        try:
            model.attach(await self._supervisor.load(model.name, command))
        except BaseException as error:
            self.ledger.release(model)
            if isinstance(error, LoadError):
                raise type(error)(f"cannot load {model.name}: {error}") from None
            raise
        self._metrics.load_duration.labels(model.name).observe(time.monotonic() - start)

    def unload(self, model: AnyModel) -> None:
        """The worker frees its memory before it begins any later load."""
        self._supervisor.unload(model.handle)
        self.ledger.release(model)
        self._metrics.unwatch(model.name, model.queue)


async def in_background(work: Callable[[], T]) -> T:
    """Unlike `asyncio.to_thread`, a download that is under way does not hold up the exit."""
    future: Future[T] = Future()
    future.set_running_or_notify_cancel()
    context = contextvars.copy_context()

    def run() -> None:
        try:
            future.set_result(context.run(work))
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return await asyncio.wrap_future(future)
