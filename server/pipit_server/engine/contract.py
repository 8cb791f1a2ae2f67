"""What the worker asks of any kind's engine. The front end shares these types."""

from collections.abc import Callable, Hashable, Mapping
from typing import Protocol, TypeVar

from pipit_model.checkpoint.source import Checkpoint
from pipit_server.engine.facts import Facts


class Recipe(Protocol):
    """What an engine is built from."""

    @property
    def checkpoint(self) -> Checkpoint: ...

    @property
    def shared_as(self) -> Hashable | None:
        """Models for which this is equal share one engine. With None, a model has its own."""


class EngineRequest(Protocol):
    @property
    def id(self) -> int: ...


_Recipe = TypeVar("_Recipe", bound=Recipe, contravariant=True)
_Request = TypeVar("_Request", bound=EngineRequest, contravariant=True)
_Report = TypeVar("_Report", covariant=True)


class ModelEngine(Protocol[_Recipe, _Request, _Report]):
    @property
    def has_work(self) -> bool: ...

    def join(self, model: int, recipe: _Recipe) -> None:
        """Called for each of its models, on the loading thread, before that model's requests."""

    def leave(self, model: int) -> None: ...

    def add(self, request: _Request) -> None:
        """If it raises, the engine is unchanged."""

    def abort(self, request_id: int) -> None: ...

    def step(self) -> Mapping[int, _Report]:
        """A report for each model that has news."""


# The worker passes each kind's recipes, requests and reports on without reading them.
HostedEngine = ModelEngine[Recipe, EngineRequest, object]
# Another thread calls the second argument when it has prepared work for the engine.
LoadEngine = Callable[[Recipe, Callable[[], None]], tuple[HostedEngine, Facts]]
