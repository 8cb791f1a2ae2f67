"""What the front end knows of any model."""

import time
from abc import ABC, abstractmethod
from typing import Any, ClassVar, Generic, TypeVar

from pipit_model.checkpoint.source import Checkpoint
from pipit_model.checkpoint.tensors import fingerprint
from pipit_server.config.settings import ModelSettings
from pipit_server.engine.facts import Facts
from pipit_server.metrics import Metrics
from pipit_server.service.admission.call import INLINE_SIZE, Call
from pipit_server.service.admission.queue import ModelQueue
from pipit_server.supervisor.dispatch import Dispatch

CheckpointType = TypeVar("CheckpointType", bound=Checkpoint)
FactsType = TypeVar("FactsType", bound=Facts)


class ServedModel(ABC, Generic[CheckpointType, FactsType]):
    """Constructing one reads files, so do that off the event loop."""

    noun: ClassVar[str]  # as errors name its kind, such as "a language model"
    has_kv_cache: ClassVar[bool] = False
    # Set by `attach`.
    facts: FactsType
    queue: ModelQueue
    loaded_at: int  # Unix time

    def __init__(
        self,
        settings: ModelSettings,
        checkpoint: CheckpointType,
        dispatch: Dispatch,
        metrics: Metrics,
    ) -> None:
        self.settings, self.name, self.checkpoint = settings, settings.name, checkpoint
        self.version = fingerprint(checkpoint.files, remembers=not settings.no_weight_cache)
        self.handle = dispatch.new_id()
        self._dispatch, self._metrics = dispatch, metrics
        self.outlined = self.outline(settings, checkpoint)
        self._set_up()

    def _set_up(self) -> None:
        """A subclass reads here what else it needs, such as its tokenizer."""

    @abstractmethod
    def recipe(self, device: str, threads: int) -> Any:
        """What the worker builds its engine from."""

    @classmethod
    def outline(cls, settings: ModelSettings, checkpoint: CheckpointType) -> dict[str, Any]:
        """The part of `describe` that is quick to tell without loading, with the `kind`."""
        return {"kind": cls.noun}

    def footprint(self, device: str) -> tuple[int, int]:
        """The bytes of its engine without caches, and those that it shares with no other model."""
        return 4 * self.checkpoint.parameters, 0

    def fit_caches(self, recipe: Any, device: str, room: int) -> tuple[Any, int]:
        """If it `has_kv_cache`: a recipe whose caches are sized by `room` bytes, and their size."""
        return recipe, 0

    def attach(self, facts: FactsType) -> None:
        """Called once the worker has loaded it."""
        self.facts, self.loaded_at = facts, int(time.time())
        self.queue = ModelQueue(self.name, facts.max_running, self.settings.max_waiting)
        self._busy = self._metrics.busy.labels(self.name)
        self._dispatch.listeners[self.handle] = self
        self._metrics.watch(self.name, self.queue, has_kv_cache=self.has_kv_cache)

    def admit_unless_small(self, call: Call, size: int) -> None:
        """Takes a place in the queue, unless the work is small enough for the event loop."""
        if size > INLINE_SIZE:
            self.queue.reserve(call)

    @abstractmethod
    def on_report(self, report: Any) -> None:
        """Takes in what its engine has reported after one step."""

    def on_busy(self, seconds: float) -> None:
        self._busy.inc(seconds)

    def on_reset(self) -> None:
        self.queue.running, self.queue.kv_usage = 0, 0

    @property
    def tasks(self) -> set[str]:
        """What it can do. The first model that has a task is the default for it."""
        return set()

    @property
    def route(self) -> str:
        """The REST path of its main task, to which `pipit batch` sends a line."""
        return self.example.partition(" ")[0]

    @property
    @abstractmethod
    def example(self) -> str:
        """A path and the rest of a curl command, for the banner."""

    def describe(self) -> dict[str, Any]:
        """For /info. A subclass adds what it knows only once it is loaded."""
        return {
            "name": self.name,
            "source": self.settings.source,
            "version": self.version,
            "parameters": self.checkpoint.parameters,
            "dtype": self.facts.dtype,
            "max_running": self.queue.max_running,
            "max_waiting": self.queue.max_waiting,
            **self.outlined,
            "loaded": True,
            "on_demand": False,
        }


AnyModel = ServedModel[Any, Any]
