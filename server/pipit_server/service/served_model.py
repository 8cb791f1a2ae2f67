"""What the front end knows of any model."""

import asyncio
import contextlib
import time
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Callable, Iterator
from typing import Any, Generic, TypeVar

from pipit_server.engine.messages import ModelFacts, Recipe
from pipit_server.metrics import Metrics
from pipit_server.service.admission import Admission
from pipit_server.service.calls import Call
from pipit_server.service.errors import DeadlineExceeded, ServiceError
from pipit_server.service.supervisor import LoadError, Supervisor
from pipit_server.settings import ModelSettings

Facts = TypeVar("Facts", bound=ModelFacts)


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
        self._supervisor, self._dispatch, self._metrics = supervisor, supervisor.dispatch, metrics
        self._calls, self._is_retired = 0, False

    async def load(self, device: str, threads: int, *, is_shared: bool) -> None:
        """`is_shared` says that several keys share its queue."""
        try:
            self._handle, self.facts = await self._supervisor.load(
                self.name, self._recipe(device, threads), self._on_report, self._on_reset
            )
        except LoadError as error:
            raise LoadError(f"cannot load {self.name}: {error}") from None
        self._admission = Admission(
            self.name, self._max_running, self.settings.max_waiting, is_shared=is_shared
        )
        self._metrics.watch(self.name, self._admission, has_kv_cache=self.kind == "decoder")
        self.loaded_at = int(time.time())

    def assign(self, call: Call) -> None:
        """This version then stays loaded until the call has ended."""
        call.model = self.name
        call.cleanup.enter_context(self._in_use())

    def retire(self) -> None:
        """Unload it as soon as no call is using it."""
        self._is_retired = True
        self._unload_if_unused()

    @contextlib.contextmanager
    def _in_use(self) -> Iterator[None]:
        self._calls += 1
        try:
            yield
        finally:
            self._calls -= 1
            self._unload_if_unused()

    def _unload_if_unused(self) -> None:
        if self._is_retired and not self._calls:
            self._supervisor.unload(self._handle)
            self._metrics.unwatch(self.name, self._admission)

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
        if hasattr(self, "_admission"):  # not if it died of loading this model
            self._admission.running, self._admission.kv_usage = 0, 0


def _time_left(call: Call, timeout: float | None) -> float | None:
    return None if timeout is None else call.arrived + timeout - time.monotonic()


def _too_late(timeout: float | None) -> DeadlineExceeded:
    return DeadlineExceeded(f"not finished within its `timeout` of {timeout:g} s")


def fail_after(call: Call, timeout: float | None, fail: Callable[[ServiceError], None]) -> None:
    if (left := _time_left(call, timeout)) is not None:
        timer = asyncio.get_running_loop().call_later(left, fail, _too_late(timeout))
        call.cleanup.callback(timer.cancel)


@contextlib.asynccontextmanager
async def within(call: Call, seconds: float | None) -> AsyncIterator[None]:
    """Gives up so many seconds after the call's arrival."""
    try:
        async with asyncio.timeout(_time_left(call, seconds)):
            yield
    except TimeoutError:
        raise _too_late(seconds) from None
