"""The models that are served: loading, finding and retiring them."""

import asyncio
import logging
import reprlib
import threading
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from functools import partial
from pkgutil import resolve_name
from typing import Any, NamedTuple, TypeVar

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


class _Record(NamedTuple):
    """What is remembered of a model, even after it has been unloaded."""

    name: str
    source: str
    tasks: frozenset[str]
    is_from_start: bool


class Catalogue:
    """Replies of two models look alike, so no default or hub id ever passes from one to another.

    Only loading a model under the same name changes what they lead to.
    """

    def __init__(
        self, settings: Settings, supervisor: Supervisor, metrics: Metrics, changed: asyncio.Event
    ) -> None:
        self.models: list[AnyModel] = []
        self.why_closed: str | None = "the models are still loading"
        self._settings, self._supervisor = settings, supervisor
        self._metrics, self._changed = metrics, changed
        self._history: list[_Record] = []  # in the order of loading
        self._calls = Counter[AnyModel]()  # how many open calls are using each model
        self._one_load_at_a_time = asyncio.Lock()

    async def load_all(self) -> None:
        """The supervisor must have been started. One model is read while another is packed."""
        loads = []
        try:
            for settings in self._settings.models:
                loads.append(asyncio.create_task(self._load(*await self._open(settings))))
            self.models, self.why_closed = await asyncio.gather(*loads), None
            for model in self.models:
                self._record(model, is_from_start=True)
            self._changed.set()
        finally:
            for load in loads:
                load.cancel()

    async def load(self, name: str, table: Mapping[str, Any]) -> AnyModel:
        """A model of the same name serves until this one is ready. A name keeps its place."""
        self.require_open()
        try:
            settings = self._settings.another_model(name, table)
            async with self._one_load_at_a_time:
                model = await self._load(*await self._open(settings))
        except (SettingsError, CheckpointError, OSError) as error:
            raise InvalidRequest(str(error)) from None
        self._record(model, is_from_start=False)
        replaced = self._loaded(name)
        self.models = [old for old in self.models if old is not replaced] + [model]
        names = [record.name for record in self._history]
        self.models.sort(key=lambda model: names.index(model.name))
        if replaced:
            self._unload_if_unused(replaced)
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

    def listed(self, call: Call) -> list[AnyModel]:
        """Every model, or the one that the call's URL names."""
        return [self.find(call.url_models[0])] if call.url_models else self.models

    def names_for(self, *tasks: str) -> list[str]:
        """Of the models that have had one of these tasks, with the default first.

        Among those that the server started with, an earlier task goes before a later one.
        """
        self.require_open()
        able = [record for record in self._history if not record.tasks.isdisjoint(tasks)]
        first = [x for task in tasks for x in able if x.is_from_start and task in x.tasks]
        return list(dict.fromkeys(record.name for record in first + able))

    def default(self, names: Sequence[str]) -> AnyModel | None:
        """The model that has the first of these names, from `names_for`."""
        if not names:
            return None
        if model := self._loaded(names[0]):
            return model
        raise ModelNotFound(
            f"{names[0]} was the default model for this request, and is unloaded: load it again, "
            f"or name another; loaded: {self._loaded_names()}",
            "model",
        )

    def named(self, call: Call, name: str | None) -> AnyModel | None:
        """The model that the call's URL or else `name`, from its body, asks for."""
        names = call.url_models if name is None else [*call.url_models, name]
        if not names:
            return None
        model = self.find(names[0])
        for other in names[1:]:
            if self._look_up(other) is not model:
                message = f"the URL names {model.name}, but `model` is {reprlib.repr(other)}"
                raise InvalidRequest(message, "model")
        return model

    def choose(
        self,
        call: Call,
        wanted: type[Model],
        name: str | None,
        defaults: Sequence[str] = (),
        noun: str | None = None,
    ) -> Model:
        """The named model, or else the first of `defaults`. It is kept until the call ends."""
        model = self.named(call, name) or self.default(defaults)
        if not isinstance(model, wanted):
            lack = f"{model.name} is not" if model else "none of the models is"
            raise InvalidRequest(f"this needs {noun or wanted.noun}, and {lack} one", "model")
        call.model = model.name
        self._calls[model] += 1
        call.cleanup.callback(self._unload_if_unused, model, ended_calls=1)
        return model

    def find(self, name: str) -> AnyModel:
        """Finds a model by its name, or else by its hub id or folder."""
        self.require_open()
        if model := self._look_up(name):
            return model
        message = f"no model is named {reprlib.repr(name)}; loaded: {self._loaded_names()}"
        raise ModelNotFound(message, "model")

    def _look_up(self, name: str) -> AnyModel | None:
        def is_meant(source: str) -> bool:
            return name in (source, split_revision(source)[0])

        if model := self._loaded(name):
            return model
        # Two revisions share a hub id, which stays with the one that was loaded first.
        first = next((x for x in self._history if x.name == name or is_meant(x.source)), None)
        for model in self.models:
            source = model.settings.source
            if first and is_meant(source) and (model.name == first.name or source == first.source):
                return model
        return None

    def _loaded(self, name: str) -> AnyModel | None:
        return next((model for model in self.models if model.name == name), None)

    def _loaded_names(self) -> str:
        return ", ".join(model.name for model in self.models) or "none"

    def _record(self, model: AnyModel, *, is_from_start: bool) -> None:
        record = _Record(model.name, model.settings.source, frozenset(model.tasks), is_from_start)
        if record not in self._history:
            self._history.append(record)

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
