"""Sends requests to the worker, hands its reports back, and replays requests after a crash."""

import asyncio
import itertools
from dataclasses import dataclass
from typing import Any, Protocol
from weakref import WeakValueDictionary

from pipit_server.engine.contract import EngineRequest
from pipit_server.errors import Internal, ServiceError, Unavailable
from pipit_server.supervisor.worker_process import WorkerProcess
from pipit_server.worker.messages import Abort, AddFailed, AddRequest, Command, Event, Stepped

_CRASHES_OF_A_SUSPECT = 2


class Link(Protocol):
    """A worker, in its own process or in this one."""

    def send(self, command: Command) -> None: ...


class Listener(Protocol):
    """One loaded model."""

    def on_report(self, report: Any) -> None: ...

    def on_busy(self, seconds: float) -> None: ...

    def on_reset(self) -> None:
        """The worker is gone, and with it whatever was running."""


class Ticket(Protocol):
    """One request for the worker."""

    id: int

    def engine_request(self) -> EngineRequest:
        """What an engine needs in order to do the part that is not done yet."""

    def fail(self, error: ServiceError) -> None: ...


@dataclass
class _Entry:
    model: int
    ticket: Ticket
    worker: Link | None = None  # None while it is held back
    crashes: int = 0  # how many crashes happened while it was in the worker


class Dispatch:
    """Without a worker, requests are held back, in the places that they have in their queues."""

    def __init__(self, worker: Link | None = None) -> None:
        self.new_id = itertools.count().__next__  # for tickets and models
        self.listeners = WeakValueDictionary[int, Listener]()
        # Why requests are refused and not held back, by model. The key None stands for all.
        self.refusals: dict[int | None, str] = {}
        self._entries: dict[int, _Entry] = {}
        self._open_to = worker
        self._alone: _Entry | None = None
        self._alone_has_left = asyncio.Event()

    def submit(self, model: int, ticket: Ticket) -> None:
        if reason := self.refusals.get(None) or self.refusals.get(model):
            raise Unavailable(reason)
        self._entries[ticket.id] = entry = _Entry(model, ticket)
        if self._open_to:
            self._send(entry, self._open_to)

    def deliver(self, event: Event) -> None:
        match event:
            case Stepped(model, report, seconds) if listener := self.listeners.get(model):
                listener.on_busy(seconds)
                listener.on_report(report)
            case AddFailed(request_id) if ticket := self.ticket(request_id):
                ticket.fail(Internal("the engine failed on this request; the log says where"))

    def ticket(self, ticket_id: int) -> Any:
        """None if it was withdrawn: the worker hears of that a step or two later."""
        entry = self._entries.get(ticket_id)
        return entry and entry.ticket

    def withdraw(self, ticket: Ticket, *, engine_is_done: bool = False) -> None:
        if (entry := self._entries.pop(ticket.id, None)) is None:
            return
        if entry.worker and not engine_is_done:
            entry.worker.send(Abort(entry.model, ticket.id))
        if entry is self._alone:
            self._alone_has_left.set()

    def refuse(self, reason: str, model: int | None = None) -> None:
        """Fails the open requests, of one model or of all, and refuses new ones from now on."""
        self.refusals[model] = reason
        for entry in list(self._entries.values()):
            if model in (None, entry.model):
                self.withdraw(entry.ticket)
                entry.ticket.fail(Unavailable(reason))

    def note_crash(self) -> bool:
        """True if one request was running alone, which is then blamed and failed."""
        culprit, self._alone, self._open_to = self._alone, None, None
        for listener in self.listeners.values():
            listener.on_reset()
        for entry in self._entries.values():
            entry.crashes += entry.worker is not None
            entry.worker = None
        if culprit:
            self.withdraw(culprit.ticket)
            culprit.ticket.fail(Internal("this request stops the engine, even when it runs alone"))
        return culprit is not None

    async def replay(self, worker: WorkerProcess) -> None:
        """Resends the requests after a crash. Those that saw several go first, each alone."""
        for entry in list(self._entries.values()):
            if entry.crashes >= _CRASHES_OF_A_SUSPECT and entry.ticket.id in self._entries:
                self._alone = entry
                self._alone_has_left.clear()
                self._send(entry, worker)
                await self._alone_has_left.wait()
                await worker.ping()  # one that was cancelled may yet crash it in its last step
                self._alone = None
        self._open_to = worker
        for entry in self._entries.values():
            self._send(entry, worker)

    def _send(self, entry: _Entry, worker: Link) -> None:
        entry.worker = worker
        worker.send(AddRequest(entry.model, entry.ticket.engine_request()))
