"""What the front end knows of any model."""

import asyncio
import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, Generic, TypeVar

from pipit_server.engine.messages import ModelFacts, Recipe
from pipit_server.metrics import Metrics
from pipit_server.service.admission import Admission
from pipit_server.service.calls import Call
from pipit_server.service.errors import DeadlineExceeded, ServiceError
from pipit_server.service.supervisor import LoadError, Supervisor
from pipit_server.settings import ModelSettings

T = TypeVar("T")
Facts = TypeVar("Facts", bound=ModelFacts)

# Up to so many characters, ids or cells, the work is quicker than a trip to another thread.
_INLINE_SIZE = 2000


class ServedModel(ABC, Generic[Facts]):
    """A subclass reads files when it is built, so build it off the event loop."""

    kind: str
    version: str
    parameters: int
    # Set by `load`, once the worker has the model.
    facts: Facts
    loaded_at: int  # Unix time
    _handle: int
    _admission: Admission

    def __init__(self, settings: ModelSettings, supervisor: Supervisor, metrics: Metrics) -> None:
        self.settings, self.name = settings, settings.name
        self._supervisor, self._metrics = supervisor, metrics

    async def load(self, device: str, threads: int) -> None:
        try:
            self._handle, self.facts = await self._supervisor.load(
                self._recipe(device, threads), self._on_report, self._on_reset
            )
        except LoadError as error:
            raise LoadError(f"cannot load {self.name}: {error}") from None
        self._admission = Admission(
            self.name, self._max_running, self.settings.max_waiting, self._metrics
        )
        self.loaded_at = int(time.time())

    def describe(self) -> dict[str, Any]:
        return {
            "name": self.name,
            "kind": self.kind,
            "source": self.settings.source,
            "version": self.version,
            "parameters": self.parameters,
            "dtype": self.facts.dtype,
            "max_running": self._admission.max_running,
            "max_waiting": self._admission.max_waiting,
        }

    @property
    @abstractmethod
    def _max_running(self) -> int: ...

    @abstractmethod
    def _recipe(self, device: str, threads: int) -> Recipe: ...

    @abstractmethod
    def _on_report(self, report: Any) -> None: ...

    def _on_reset(self) -> None:
        """The worker is gone, and with it whatever was running."""
        self._admission.running = 0


def fail_after(call: Call, timeout: float | None, fail: Callable[[ServiceError], None]) -> None:
    if timeout is not None:
        late = DeadlineExceeded(f"not finished within its `timeout` of {timeout:g} s")
        left = call.arrived + timeout - time.monotonic()
        call.cleanup.callback(asyncio.get_running_loop().call_later(left, fail, late).cancel)


async def run_by_size(size: int, work: Callable[[], T]) -> T:
    return work() if size <= _INLINE_SIZE else await asyncio.to_thread(work)
