"""Keeps a worker running with every model loaded."""

import asyncio
import logging
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

from pipit_model.checkpoint.errors import CheckpointError
from pipit_server.config.settings import Settings
from pipit_server.engine.facts import Facts
from pipit_server.metrics import Metrics
from pipit_server.supervisor.dispatch import Dispatch
from pipit_server.supervisor.watchdog import until_hung
from pipit_server.supervisor.worker_process import WorkerProcess
from pipit_server.worker.messages import Event, Load, Loaded, LoadFailed, Measure, Measured, Unload

logger = logging.getLogger(__name__)

_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.1, 30
_STEADY_SECONDS = 10  # a worker that served this long is restarted after the first pause
_FAILED_STARTS_TO_WAIT_FOR = 3


class LoadError(CheckpointError):
    """The worker could not load a model."""


class WorkerLost(LoadError):
    """It ended or hung during the load."""


@dataclass
class _Model:
    name: str
    command: Load
    stamps: list[tuple[int, int] | None]
    promises: tuple[object, ...] | None = None  # what its first load gave, which a reload must give


class Supervisor:
    def __init__(
        self, settings: Settings, threads: int, metrics: Metrics, on_change: Callable[[], None]
    ) -> None:
        """`on_change` is called when `why_not_ready` may have changed."""
        self._settings, self.threads = settings, threads
        self._metrics, self._on_change = metrics, on_change
        self.dispatch = Dispatch()
        self._models: dict[int, _Model] = {}
        self._loads: dict[int, asyncio.Future[Any]] = {}
        self._worker: WorkerProcess | None = None
        self._watcher: asyncio.Task[None] | None = None
        self.has_begun_loading = asyncio.Event()
        self._is_up, self._up_since = asyncio.Event(), 0.0
        metrics.watch_worker(lambda: self._worker.pid if self._worker else 0)

    @property
    def why_not_ready(self) -> str | None:
        if not self._is_up.is_set():
            return self.dispatch.refusals.get(None, "the engine is restarting")
        return next(iter(self.dispatch.refusals.values()), None)

    async def start(self, worker: WorkerProcess | None = None) -> None:
        """`worker` is one that was started ahead of time."""
        self._watcher = asyncio.create_task(self._keep_running(await self._take_on(worker)))

    async def stop(self) -> None:
        self._is_up.clear()
        if self._watcher:
            self._watcher.cancel()
        self.dispatch.refuse("the server is shutting down")
        self._fail_loads(LoadError("the server is shutting down"))
        if self._worker:
            await self._worker.kill()

    async def measure(self) -> Measured:
        await self._until_up()
        command = Measure(self.dispatch.new_id(), self._settings.device)
        return cast(Measured, await self._ask(command))

    async def load(self, name: str, command: Load) -> Facts:
        """It is loaded again after each restart, unless its files have changed."""
        await self._until_up()
        self._models[command.model] = _Model(name, command, _stamps(command))
        try:
            return cast(Facts, await self._ask(command))
        except BaseException:
            self.unload(command.model)
            raise

    def unload(self, handle: int) -> None:
        del self._models[handle]
        self.dispatch.refusals.pop(handle, None)
        self._send(Unload(handle))
        self._on_change()

    async def _until_up(self) -> None:
        while not self._is_up.is_set():
            if refusal := self.dispatch.refusals.get(None):
                raise LoadError(refusal)
            await asyncio.sleep(_FIRST_PAUSE_SECONDS)

    def _send(self, command: Load | Unload | Measure) -> None:
        if self._worker:
            self._worker.send(command)

    async def _ask(self, command: Load | Measure) -> Any:
        self._loads[command.model] = asyncio.Future()
        try:
            self._send(command)
            self.has_begun_loading.set()
            return await self._loads[command.model]
        finally:
            del self._loads[command.model]

    def _on_event(self, event: Event) -> None:
        match event:
            case Loaded(handle, facts):
                if model := self._models.get(handle):
                    model.promises = model.promises or facts.promises
                else:
                    self._send(Unload(handle))  # it was given up while it loaded
                if (load := self._loads.get(handle)) and not load.done():
                    load.set_result(facts)
            case Measured(handle):
                if (load := self._loads.get(handle)) and not load.done():
                    load.set_result(event)
            case LoadFailed(handle, reason):
                if (load := self._loads.get(handle)) and not load.done():
                    load.set_exception(LoadError(reason))
            case _:
                self.dispatch.deliver(event)

    async def _take_on(self, worker: WorkerProcess | None = None) -> WorkerProcess:
        device, log_format = self._settings.device, self._settings.log_format
        self._worker = worker or await WorkerProcess.start(device, self.threads, log_format)
        self._worker.on_event = self._on_event
        return self._worker

    async def _keep_running(self, first: WorkerProcess) -> None:
        pause, failed_starts = _FIRST_PAUSE_SECONDS, 0
        fate = await self._run_until_lost(first)
        while True:
            was_up = self._is_up.is_set()
            self._is_up.clear()
            self._fail_loads(WorkerLost(f"the engine's process {fate}"))
            has_culprit = self.dispatch.note_crash()
            if has_culprit or (was_up and time.monotonic() - self._up_since > _STEADY_SECONDS):
                pause = _FIRST_PAUSE_SECONDS
            failed_starts = 0 if was_up else failed_starts + 1
            if failed_starts >= _FAILED_STARTS_TO_WAIT_FOR:
                self.dispatch.refuse(f"the engine cannot start: its process {fate}")
            self._on_change()
            logger.error("The engine's process %s. It restarts in %g s.", fate, pause)
            await asyncio.sleep(pause)
            pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)
            self._metrics.engine_restarts.inc()
            try:
                fate = await self._run_until_lost(await self._take_on())
            except OSError as error:
                fate = f"could not be made: {error.strerror}"

    async def _run_until_lost(self, worker: WorkerProcess) -> str:
        """Runs the worker until it ends or hangs, and says which happened."""
        recovery = asyncio.create_task(self._recover(worker))
        ended = asyncio.create_task(worker.wait())
        hung = asyncio.create_task(
            until_hung(worker, self._settings.hang_seconds, lambda: bool(self._loads))
        )
        try:
            await asyncio.wait([ended, hung], return_when=asyncio.FIRST_COMPLETED)
            fate = _ended(ended.result()) if ended.done() else hung.result()
        finally:
            for task in (recovery, ended, hung):
                task.cancel()
        await worker.kill()
        return fate

    async def _recover(self, worker: WorkerProcess) -> None:
        for handle in list(self._models):
            await self._reload(handle)
        self.dispatch.refusals.pop(None, None)
        self._up_since = time.monotonic()
        self._is_up.set()
        self._on_change()
        await self.dispatch.replay(worker)
        pause = 1
        while faulty := [handle for handle in self._models if handle in self.dispatch.refusals]:
            await asyncio.sleep(pause)
            pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)
            for handle in faulty:
                await self._reload(handle)
            self._on_change()

    async def _reload(self, handle: int) -> None:
        """A model that does not come back fails its own requests, and the others go on."""
        if (model := self._models.get(handle)) is None:
            return
        try:
            # A replayed reply must not go on with other weights than it began with.
            if _stamps(model.command) != model.stamps:
                raise LoadError("its files have changed or gone, so it must be loaded anew")
            if (await self._ask(model.command)).promises != model.promises:
                self._send(Unload(handle))
                raise LoadError("it no longer gets the device, kernels and context that it had")
        except LoadError as error:
            fault = f"{model.name} did not come back after the engine restarted"
            logger.error("%s: %s", fault, error)
            if handle in self._models:
                self.dispatch.refuse(fault, handle)
        else:
            self.dispatch.refusals.pop(handle, None)

    def _fail_loads(self, error: LoadError) -> None:
        for load in self._loads.values():
            if not load.done():
                load.set_exception(error)


def _stamps(command: Load) -> list[tuple[int, int] | None]:
    def stamp(file: Path) -> tuple[int, int] | None:
        try:
            status = file.stat()
        except OSError:
            return None
        return status.st_size, status.st_mtime_ns

    return [stamp(file) for file in command.recipe.checkpoint.files]


def _ended(status: int) -> str:
    hint = ", as happens when memory runs out" if status == -9 else ""
    return f"ended with status {status}{hint}"
