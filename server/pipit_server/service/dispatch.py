"""The requests that belong in the worker, and their replay after it has crashed."""

import asyncio
from dataclasses import dataclass
from typing import Any, Protocol

from pipit_server.engine.messages import Abort, Add
from pipit_server.service.errors import Internal, ServiceError
from pipit_server.service.worker_process import WorkerProcess

_CRASHES_OF_A_SUSPECT = 2


class Ticket(Protocol):
    """One request for the worker."""

    id: int

    def engine_request(self) -> Any:
        """What an engine needs in order to do the part that is not done yet."""

    def fail(self, error: ServiceError) -> None: ...


@dataclass
class _Entry:
    model: int
    ticket: Ticket
    worker: WorkerProcess | None = None  # None while it is held back
    crashes: int = 0  # that it was in the worker for


class Dispatch:
    """Until `replay` has finished, new requests are held back."""

    def __init__(self) -> None:
        self._entries: dict[int, _Entry] = {}
        self._open_to: WorkerProcess | None = None
        self._alone: _Entry | None = None
        self._alone_has_left = asyncio.Event()

    def submit(self, model: int, ticket: Ticket) -> None:
        self._entries[ticket.id] = entry = _Entry(model, ticket)
        if self._open_to:
            self._send(entry, self._open_to)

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

    def fail(self, error: ServiceError, model: int | None = None) -> None:
        """Every request, or those of one model."""
        for entry in list(self._entries.values()):
            if model in (None, entry.model):
                self.withdraw(entry.ticket)
                entry.ticket.fail(error)

    def note_crash(self) -> bool:
        """True if it was the doing of one request, which has now failed."""
        culprit, self._alone, self._open_to = self._alone, None, None
        for entry in self._entries.values():
            entry.crashes += entry.worker is not None
            entry.worker = None
        if culprit:
            self.withdraw(culprit.ticket)
            culprit.ticket.fail(Internal("this request stops the engine, even when it runs alone"))
        return culprit is not None

    async def replay(self, worker: WorkerProcess) -> None:
        """The suspects one at a time, and then all the others."""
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

    def _send(self, entry: _Entry, worker: WorkerProcess) -> None:
        entry.worker = worker
        worker.send(Add(entry.model, entry.ticket.engine_request()))
