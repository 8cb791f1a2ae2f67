"""The models that are served: loading, finding and retiring them."""

import asyncio
import logging
import reprlib
from collections import Counter
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar, cast

from pipit_model.checkpoint.errors import CheckpointError
from pipit_model.checkpoint.source import split_revision
from pipit_server.config.settings import Settings, SettingsError
from pipit_server.errors import InvalidRequest, ModelNotFound, Unavailable
from pipit_server.metrics import Metrics
from pipit_server.service.admission.call import Call
from pipit_server.service.listing import Listing
from pipit_server.service.loader import Loader
from pipit_server.service.on_demand import NotLoaded, Offer, OnDemand
from pipit_server.service.served_model import AnyModel
from pipit_server.supervisor.supervisor import Supervisor

logger = logging.getLogger(__name__)

T = TypeVar("T")
Model = TypeVar("Model", bound=AnyModel)


class _Record(NamedTuple):
    """What is remembered of a model, even after it has been unloaded."""

    name: str
    source: str
    tasks: frozenset[str]
    is_from_start: bool

    def answers_to(self, name: str) -> bool:
        return name == self.name or name in _spellings(self.source)


class Catalogue:
    """Replies of two models look alike, so no default or hub id ever passes from one to another.

    Only loading a model under the same name changes what they lead to. A model on demand is never
    a default, and `models` holds only the others, which stay.
    """

    def __init__(
        self, settings: Settings, supervisor: Supervisor, metrics: Metrics, changed: asyncio.Event
    ) -> None:
        self.models: list[AnyModel] = []
        self.device: str | None = None
        self.why_closed: str | None = "the models are still loading"
        self._settings, self._changed = settings, changed
        self._loader = Loader(settings, supervisor, metrics)
        self._on_demand = OnDemand(settings, self._loader, metrics)
        self._history: list[_Record] = []  # in the order of loading
        # By name and columns, in the order of loading, with those that were replaced or unloaded.
        self.table_models: dict[tuple[str, tuple[str, ...]], AnyModel] = {}
        self._names_by_tasks: dict[tuple[str, ...], list[str]] = {}
        self._calls = Counter[AnyModel]()  # how many open calls are using each model
        self._one_load_at_a_time = asyncio.Lock()

    async def load_all(self) -> None:
        """The supervisor must have been started."""
        models = await self._loader.load_all()
        for model in models:
            self._record(model, is_from_start=True)
        await self._on_demand.discover(self._is_taken)
        self.models, self.device, self.why_closed = models, self._loader.ledger.device, None
        self._changed.set()

    async def load(self, name: str, table: Mapping[str, Any]) -> AnyModel:
        """A model of the same name serves until this one is ready. A name keeps its place."""
        self.require_open()
        try:
            settings = self._settings.another_model(name, table)
            async with self._one_load_at_a_time:
                model, command = await self._loader.open(settings)
                async with self._on_demand.turn:
                    command, claim = self._loader.ledger.plan(model, command, stays=True)
                    await self._on_demand.make_room(claim)
                    await self._loader.load(model, command, claim)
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

    def unload(self, name: str) -> Listing:
        """A model on demand comes back with its next request."""
        listing = self._listing(model := self._find(name))
        if isinstance(model, Offer):
            self._on_demand.keep(model, 0)
            return listing
        self.models.remove(model)
        self._unload_if_unused(model)
        logger.info("Unloaded %s", model.name)
        self._changed.set()
        return listing

    def keep(self, name: str, idle_seconds: float) -> None:
        """Sets the idle time of a model on demand, until it is unloaded. Others are not touched."""
        if isinstance(offer := self._find(name), Offer):
            self._on_demand.keep(offer, idle_seconds)

    async def answer(self, call: Call, attempt: Callable[[], Awaitable[T]]) -> T:
        """An attempt that names an unloaded model is made again, with that model loaded.

        So a route chooses its model before it does anything that must happen only once.
        """
        while True:
            known = len(self._on_demand.offers)
            try:
                return await attempt()
            except NotLoaded as missing:
                offer = missing.offer
            except ModelNotFound:
                await self.discover()
                if len(self._on_demand.offers) == known:
                    raise
                continue
            await self._on_demand.wait_for(call, offer)

    async def discover(self) -> None:
        """Notices the models that have been downloaded since the start."""
        if not self.why_closed:
            await self._on_demand.discover(self._is_taken)

    def require_open(self) -> None:
        """Asks less than readiness: a request that comes during a restart waits for the engine."""
        if self.why_closed:
            raise Unavailable(self.why_closed)

    def all_of(self, wanted: type[AnyModel]) -> list[Listing]:
        """Loaded or not."""
        self.require_open()
        return [listing for listing in self.listings() if issubclass(listing.served, wanted)]

    def listings(self, call: Call | None = None) -> list[Listing]:
        """Every model, or the one that the call's URL names."""
        if call and call.url_models:
            return [self.listing(call.url_models[0])]
        return [*map(self._listing, self.models), *map(self._listing, self._offers())]

    def listing(self, name: str) -> Listing:
        return self._listing(self._find(name))

    def asked_for(self, call: Call, name: str) -> Listing:
        """The listing of the model that the call's URL or else `name` asks for."""
        return self._listing(self.named(call, name or None) or self._find(name))

    async def opened(self, name: str) -> AnyModel:
        """The model with its tokenizer and template. Unless it is loaded, it has no `facts`."""
        found = self._find(name)
        return await self._on_demand.opened(found) if isinstance(found, Offer) else found

    def names_for(self, *tasks: str) -> list[str]:
        """Of the models that have had one of these tasks, with the default first.

        Among those that the server started with, an earlier task goes before a later one.
        """
        self.require_open()
        if tasks not in self._names_by_tasks:
            able = [record for record in self._history if not record.tasks.isdisjoint(tasks)]
            first = [x for task in tasks for x in able if x.is_from_start and task in x.tasks]
            self._names_by_tasks[tasks] = list(dict.fromkeys(x.name for x in first + able))
        return self._names_by_tasks[tasks].copy()

    def default(self, names: Sequence[str]) -> AnyModel | None:
        """The model that has the first of these names, from `names_for`."""
        if not names:
            return None
        if model := self._loaded(names[0]):
            return model
        raise ModelNotFound(
            f"{names[0]} was the default model for this request, and is unloaded: load it again, "
            f"or name another; {self._choices()}",
            "model",
        )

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
        if isinstance(model, Offer) and issubclass(model.listing.served, wanted):
            call.model = model.name
            return cast(Model, self._on_demand.hold(call, model))
        if not model and self._offers():
            message = f"this request has no default model, so set `model`; {self._choices()}"
            raise InvalidRequest(message, "model")
        if not isinstance(model, wanted):
            lack = f"{model.name} is not" if model else "none of the models is"
            raise InvalidRequest(f"this needs {noun or wanted.noun}, and {lack} one", "model")
        call.model = model.name
        self._calls[model] += 1
        call.cleanup.callback(self._unload_if_unused, model, ended_calls=1)
        return model

    def named(self, call: Call, name: str | None) -> AnyModel | Offer | None:
        """The model that the call's URL or else `name` asks for. This does not load it."""
        names = call.url_models if name is None else [*call.url_models, name]
        if not names:
            return None
        model = self._find(names[0])
        for other in names[1:]:
            if self._look_up(other) is not model:
                message = f"the URL names {model.name}, but `model` is {reprlib.repr(other)}"
                raise InvalidRequest(message, "model")
        return model

    def _find(self, name: str) -> AnyModel | Offer:
        self.require_open()
        if model := self._look_up(name):
            return model
        raise ModelNotFound(f"no model is named {reprlib.repr(name)}; {self._choices()}", "model")

    def _look_up(self, name: str) -> AnyModel | Offer | None:
        """Ollama's clients add a tag to a name and ignore its case, in OpenAI's dialect too."""
        bare = name.removesuffix(":latest")
        if model := self._look_up_exactly(bare):
            return model
        known = {*self._on_demand.offers, *(record.name for record in self._history)}
        known |= {split_revision(record.source)[0] for record in self._history}
        known |= {hub_id.partition("/")[2] for hub_id in known}
        alike = [other for other in known if other.lower() == bare.lower()]
        return self._look_up_exactly(alike[0]) if len(alike) == 1 else None

    def _look_up_exactly(self, name: str) -> AnyModel | Offer | None:
        """By its name, or else by its hub id or folder, or else by the last part of a hub id."""
        if model := self._loaded(name):
            return model
        offers = self._on_demand.offers
        if name in offers and all(record.name != name for record in self._history):
            return offers[name]
        # Two revisions share a hub id, which stays with the one that was loaded first.
        if first := next((x for x in self._history if x.answers_to(name)), None):
            for model in self.models:
                source = model.settings.source
                is_same = model.name == first.name or source == first.source
                if is_same and name in _spellings(source):
                    return model
            return None
        ids = {*offers, *(split_revision(record.source)[0] for record in self._history)}
        alike = [hub_id for hub_id in ids if hub_id.partition("/")[1:] == ("/", name)]
        return offers.get(alike[0]) if len(alike) == 1 else None

    def _is_taken(self, name: str) -> bool:
        return any(record.answers_to(name) for record in self._history)

    def _offers(self) -> list[Offer]:
        """Without those whose names the admin has given to other models, or that are gone."""
        taken, deleted = {record.name for record in self._history}, self._on_demand.deleted
        offers = (offer for offer in self._on_demand.offers.values() if offer.name not in taken)
        return [offer for offer in offers if offer.model or offer.name not in deleted]

    def _listing(self, model: AnyModel | Offer) -> Listing:
        if isinstance(model, Offer):
            return self._on_demand.listing(model)
        files = model.settings, type(model), model.checkpoint, model.version, model.outlined
        loaded = model, self._loader.ledger.bytes_of(model)
        return Listing(*files, model.loaded_at, False, *loaded)

    def _loaded(self, name: str) -> AnyModel | None:
        return next((model for model in self.models if model.name == name), None)

    def _choices(self) -> str:
        loaded = ", ".join(model.name for model in self.models) or "none"
        offered = ", ".join(offer.name for offer in self._offers())
        if offered:
            return "the models are " + (f"{loaded}, {offered}" if self.models else offered)
        return f"loaded: {loaded}"

    def _record(self, model: AnyModel, *, is_from_start: bool) -> None:
        record = _Record(model.name, model.settings.source, frozenset(model.tasks), is_from_start)
        if record not in self._history:
            self._history.append(record)
            self._names_by_tasks.clear()
        if columns := model.outlined.get("columns"):
            self.table_models[model.name, columns] = model

    def _unload_if_unused(self, model: AnyModel, ended_calls: int = 0) -> None:
        self._calls[model] -= ended_calls
        if not self._calls[model] and model not in self.models:
            del self._calls[model]
            self._loader.unload(model)


def _spellings(source: str) -> tuple[str, str]:
    return source, split_revision(source)[0]
