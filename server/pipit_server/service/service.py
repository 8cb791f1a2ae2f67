"""The models that are served, and whether the server is taking requests."""

import asyncio
import contextlib
import logging
import reprlib
import threading
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from functools import partial
from importlib.metadata import version
from typing import Any, TypeVar

from pipit_model.checkpoint.errors import CheckpointError
from pipit_model.checkpoint.source import locate, split_revision
from pipit_model.classifiers.checkpoint import is_classifier
from pipit_server.engine.host import default_threads
from pipit_server.metrics import Metrics
from pipit_server.service.access import Access
from pipit_server.service.calls import Call, Calls, log_call
from pipit_server.service.classify_inputs import ClassifyOptions, Images, Inputs, Pixels
from pipit_server.service.errors import InvalidRequest, ModelNotFound, Unavailable
from pipit_server.service.lanes import Lanes
from pipit_server.service.served_classifier import Classified, ServedClassifier
from pipit_server.service.served_decoder import ServedDecoder
from pipit_server.service.supervisor import LoadError, Supervisor
from pipit_server.settings import ModelSettings, Settings, SettingsError

logger = logging.getLogger(__name__)

T = TypeVar("T")

AnyModel = ServedDecoder | ServedClassifier


class Service:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.version = version("pipit-serve")
        self.threads = settings.threads or default_threads()
        self.metrics = Metrics()
        self.access = Access(settings.api_key, settings.admin_key)
        lanes = Lanes(self.threads)
        self.calls = Calls(self.metrics, self.access, lanes, is_shared=settings.has_several_keys)
        if settings.log_requests:
            self.calls.observers.append(log_call)
        self.readiness_changed = asyncio.Event()
        self.supervisor = Supervisor(
            settings, self.threads, self.metrics, self.readiness_changed.set
        )
        self.models: list[AnyModel] = []
        self._has_loaded = self._is_draining = False
        self._one_load_at_a_time = asyncio.Lock()

    async def load_models(self) -> None:
        """The supervisor must have been started. One model is read while another is packed."""
        models, loads = [], []
        try:
            for settings in self.settings.models:
                models.append(await _in_background(partial(self._open, settings)))
                loads.append(asyncio.create_task(self._load(models[-1])))
            await asyncio.gather(*loads)
            self.models, self._has_loaded = models, True
            self.readiness_changed.set()
        finally:
            for load in loads:
                load.cancel()

    async def load_model(self, name: str, table: Mapping[str, Any]) -> AnyModel:
        """A model of the same name serves until this one is ready, and gives it its place."""
        self.require_open()
        try:
            settings = self.settings.another_model(name, table)
            async with self._one_load_at_a_time:
                model = await _in_background(partial(self._open, settings))
                await self._load(model)
        except (SettingsError, CheckpointError, LoadError, OSError) as error:
            raise InvalidRequest(str(error)) from None
        replaced = next((old for old in self.models if old.name == name), None)
        self.models = [model if old is replaced else old for old in self.models]
        if replaced:
            replaced.retire()
        else:
            self.models.append(model)
        logger.info("Loaded %s, version %s", name, model.version)
        self.readiness_changed.set()
        return model

    def unload_model(self, name: str) -> AnyModel:
        self.require_open()
        model = self.find(name)
        self.models = [other for other in self.models if other is not model]
        model.retire()
        logger.info("Unloaded %s", model.name)
        self.readiness_changed.set()
        return model

    async def drain(self) -> None:
        """Take no more requests, and give those that were admitted the grace time to finish."""
        self._is_draining = True
        self.readiness_changed.set()
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self.calls.none_open.wait(), self.settings.grace_seconds)

    @property
    def why_not_ready(self) -> str | None:
        why = self._why_closed or self.supervisor.why_not_ready
        return why or (None if self.models else "no model is loaded")

    def require_ready(self) -> None:
        if reason := self.why_not_ready:
            raise Unavailable(reason)

    def require_open(self) -> None:
        """Less than being ready: a request that comes during a restart waits for the engine."""
        if reason := self._why_closed:
            raise Unavailable(reason)

    @property
    def _why_closed(self) -> str | None:
        if self._is_draining:
            return "the server is shutting down"
        return None if self._has_loaded else "the models are still loading"

    def decoder(self, call: Call, name: str | None, *, chat: bool = False) -> ServedDecoder:
        """The named model, or else the first that can take the input."""
        self.require_open()
        candidates = self.models if name is None else [self.find(name)]
        decoders = [model for model in candidates if isinstance(model, ServedDecoder)]
        if not decoders:
            cause = f"{candidates[0].name} is not" if name else "none of the models is"
            raise InvalidRequest(f"this needs a language model, and {cause} one", "model")
        chosen = next((model for model in decoders if not chat or model.text.template), decoders[0])
        chosen.assign(call)
        return chosen

    def classifier(self, call: Call, name: str) -> ServedClassifier:
        self.require_open()
        model = self.find(name)
        if not isinstance(model, ServedClassifier):
            raise InvalidRequest(f"this needs a classifier, and {model.name} is not one", "model")
        model.assign(call)
        return model

    async def classify(self, call: Call, inputs: Inputs, options: ClassifyOptions) -> Classified:
        """With the named model, or else with the first that can take the input."""
        if options.model is not None:
            return await self.classifier(call, options.model).classify(call, inputs, options)
        self.require_open()
        is_images = isinstance(inputs, Images | Pixels)
        refusals = []
        classifiers = [model for model in self.models if isinstance(model, ServedClassifier)]
        candidates = [model for model in classifiers if model.takes(inputs)]
        for model in candidates:
            model.assign(call)  # all now, since one may be replaced while another is tried
        for model in candidates:
            call.model = model.name
            try:
                if len(candidates) > 1 and not is_images:  # before it takes a place in this queue
                    await model.check(call, inputs, options)
                return await model.classify(call, inputs, options)
            except InvalidRequest as error:
                if is_images:  # what one cannot decode, none can
                    raise
                refusals.append(f"{model.name}: {error}")
        wanted = "images" if is_images else "rows, and this input is not a picture"
        message = "; ".join(refusals) or f"none of the models classifies {wanted}"
        raise InvalidRequest(message, "images" if is_images else "features")

    def find(self, name: str) -> AnyModel:
        """By its name, or by its full id."""
        for model in sorted(self.models, key=lambda model: model.name != name):
            source = model.settings.source
            if name in (model.name, source, split_revision(source)[0]):
                return model
        loaded = ", ".join(model.name for model in self.models) or "none"
        raise ModelNotFound(f"no model is named {reprlib.repr(name)}; loaded: {loaded}", "model")

    def info(self) -> dict[str, Any]:
        decoders = [model.facts for model in self.models if isinstance(model, ServedDecoder)]
        return {
            "version": self.version,
            "device": self.models[0].facts.device if self.models else None,
            "kernels": ", ".join(sorted({facts.kernels for facts in decoders})) or None,
            "threads": self.threads,
            "deterministic": bool(decoders) and all(facts.deterministic for facts in decoders),
            "models": [model.describe() for model in self.models],
        }

    async def _load(self, model: AnyModel) -> None:
        is_shared = self.settings.has_several_keys
        await model.load(self.settings.device, self.threads, is_shared=is_shared)

    def _open(self, settings: ModelSettings) -> AnyModel:
        folder = locate(settings.source)
        if is_classifier(folder):
            return ServedClassifier(settings, folder, self.supervisor, self.metrics)
        return ServedDecoder(settings, folder, self.supervisor, self.metrics)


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
