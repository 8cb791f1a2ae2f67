"""The models that are served: loading, finding and retiring them."""

import asyncio
import logging
import reprlib
import threading
from collections import Counter
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from functools import partial
from pkgutil import resolve_name
from typing import Any, TypeVar

from pipit_model.checkpoint.errors import CheckpointError
from pipit_model.checkpoint.source import split_revision
from pipit_server.config.settings import ModelSettings, Settings, SettingsError
from pipit_server.errors import InvalidRequest, ModelNotFound, Unavailable
from pipit_server.kinds import open_checkpoint
from pipit_server.metrics import Metrics
from pipit_server.service.admission.call import Call
from pipit_server.service.served_model import ServedModel
from pipit_server.supervisor.dispatch import Dispatch
from pipit_server.supervisor.supervisor import LoadError, Supervisor
from pipit_server.worker.messages import Load

logger = logging.getLogger(__name__)

T = TypeVar("T")
AnyModel = ServedModel[Any, Any]
Model = TypeVar("Model", bound=AnyModel)


def open_model(
    settings: ModelSettings, device: str, threads: int, dispatch: Dispatch, metrics: Metrics
) -> tuple[AnyModel, Load]:
    """The model, and the command that makes a worker load it."""
    kind, checkpoint = open_checkpoint(settings.source, settings.base)
    model: AnyModel = resolve_name(kind.served)(settings, checkpoint, dispatch, metrics)
    return model, Load(model.handle, kind, model.recipe(device, threads))


class Catalogue:
    def __init__(
        self, settings: Settings, supervisor: Supervisor, metrics: Metrics, changed: asyncio.Event
    ) -> None:
        self.models: list[AnyModel] = []
        self.why_closed: str | None = "the models are still loading"
        self._settings, self._supervisor = settings, supervisor
        self._metrics, self._changed = metrics, changed
        self._calls = Counter[AnyModel]()  # how many open calls are using each model
        self._one_load_at_a_time = asyncio.Lock()

    async def load_all(self) -> None:
        """The supervisor must have been started. One model is read while another is packed."""
        loads = []
        try:
            for settings in self._settings.models:
                loads.append(asyncio.create_task(self._load(*await self._open(settings))))
            self.models, self.why_closed = await asyncio.gather(*loads), None
            self._changed.set()
        finally:
            for load in loads:
                load.cancel()

    async def load(self, name: str, table: Mapping[str, Any]) -> AnyModel:
        """A model of the same name serves until this one is ready, and gives it its place."""
        self.require_open()
        try:
            settings = self._settings.another_model(name, table)
            async with self._one_load_at_a_time:
                model = await self._load(*await self._open(settings))
        except (SettingsError, CheckpointError, OSError) as error:
            raise InvalidRequest(str(error)) from None
        if replaced := next((old for old in self.models if old.name == name), None):
            self.models[self.models.index(replaced)] = model
            self._unload_if_unused(replaced)
        else:
            self.models.append(model)
        logger.info("Loaded %s, version %s", name, model.version)
        self._changed.set()
        return model

    def unload(self, name: str) -> AnyModel:
        self.models.remove(model := self.find(name))
        self._unload_if_unused(model)
        logger.info("Unloaded %s", model.name)
        self._changed.set()
        return model

    def require_open(self) -> None:
        """Asks less than readiness: a request that comes during a restart waits for the engine."""
        if self.why_closed:
            raise Unavailable(self.why_closed)

    def all_of(self, wanted: type[Model]) -> list[Model]:
        self.require_open()
        return [model for model in self.models if isinstance(model, wanted)]

    def choose(
        self,
        call: Call,
        wanted: type[Model],
        name: str | None,
        suits: Callable[[Model], bool] = bool,
        noun: str | None = None,
    ) -> Model:
        """The named model. Without a name, the first that suits, or else the first."""
        candidates = self.all_of(wanted)
        if name is not None:
            named = self.find(name)
            candidates = [model for model in candidates if model is named]
        if not candidates:
            lack = "none of the models is" if name is None else f"{named.name} is not"
            raise InvalidRequest(f"this needs {noun or wanted.noun}, and {lack} one", "model")
        self.assign(call, chosen := next(filter(suits, candidates), candidates[0]))
        return chosen

    def assign(self, call: Call, model: AnyModel) -> None:
        """Keeps this version of the model loaded until the call has ended."""
        call.model = model.name
        self._calls[model] += 1
        call.cleanup.callback(self._unload_if_unused, model, ended_calls=1)

    def find(self, name: str) -> AnyModel:
        """Finds a model by its name, or else by its hub id or folder."""
        self.require_open()
        for model in sorted(self.models, key=lambda model: model.name != name):
            source = model.settings.source
            if name in (model.name, source, split_revision(source)[0]):
                return model
        loaded = ", ".join(model.name for model in self.models) or "none"
        raise ModelNotFound(f"no model is named {reprlib.repr(name)}; loaded: {loaded}", "model")

    async def _open(self, settings: ModelSettings) -> tuple[AnyModel, Load]:
        host = self._settings.device, self._supervisor.threads
        return await _in_background(
            partial(open_model, settings, *host, self._supervisor.dispatch, self._metrics)
        )

    async def _load(self, model: AnyModel, command: Load) -> AnyModel:
        try:
            facts = await self._supervisor.load(model.name, command)
        except LoadError as error:
            raise LoadError(f"cannot load {model.name}: {error}") from None
        model.attach(facts)
        return model

    def _unload_if_unused(self, model: AnyModel, ended_calls: int = 0) -> None:
        self._calls[model] -= ended_calls
        if not self._calls[model] and model not in self.models:
            del self._calls[model]
            self._supervisor.unload(model.handle)
            self._metrics.unwatch(model.name, model.queue)


async def _in_background(work: Callable[[], T]) -> T:
    """Unlike `asyncio.to_thread`, a download that is under way does not hold up the exit."""
    future: Future[T] = Future()
    future.set_running_or_notify_cancel()

    def run() -> None:
        try:
            future.set_result(work())
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return await asyncio.wrap_future(future)
