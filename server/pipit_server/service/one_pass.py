"""What the front end shares for all models whose engine answers in one pass."""

import asyncio
from dataclasses import dataclass, field
from typing import Any

from pipit_model.kernels.formats import FORMATS, usual_format
from pipit_server.engine.batch.messages import (
    BatchFacts,
    BatchRecipe,
    BatchReport,
    BatchRequest,
    Floats,
    Items,
)
from pipit_server.errors import ServiceError
from pipit_server.service.admission.call import Call
from pipit_server.service.served_model import CheckpointType, ServedModel

MOST_SCORES = 1_000_000  # in one reply


@dataclass
class OnePassTicket:
    """One part of a request's inputs, while it is with the engine."""

    id: int
    call: Call
    inputs: Items
    is_first: bool
    result: asyncio.Future[Any] = field(default_factory=asyncio.Future)

    def engine_request(self) -> BatchRequest:
        return BatchRequest(self.id, self.inputs, self.call.caller)

    def fail(self, error: ServiceError) -> None:
        if not self.result.done():
            self.result.set_exception(error)
            self.result.exception()  # its request may end at an earlier part, and never ask


class OnePassModel(ServedModel[CheckpointType, BatchFacts]):
    context_length: int | None = None  # of a model of texts

    def recipe(self, device: str, threads: int) -> BatchRecipe[Any]:
        settings = self.settings
        basics = self.checkpoint, device, settings.dtype, settings.max_running, threads
        sizes = settings.step_tokens, self.context_length
        return BatchRecipe(*basics, settings.deterministic, *sizes, settings.no_weight_cache)

    def footprint(self, device: str) -> tuple[int, int]:
        weights = FORMATS[usual_format(device, self.recipe(device, 1).dtype)]
        return weights.bytes_for(self.checkpoint.parameters), 0

    def describe(self) -> dict[str, Any]:
        facts = {"kernels": self.facts.kernels, "deterministic": self.facts.deterministic}
        return super().describe() | facts

    def on_report(self, report: BatchReport) -> None:
        self.queue.running = report.running
        if report.batch_size:
            self._metrics.batch_size.labels(self.name).observe(report.batch_size)
        waits = self._metrics.queue.labels(self.name)
        for request_id in report.started:
            if (ticket := self._dispatch.ticket(request_id)) and ticket.is_first:
                waits.observe(report.at - ticket.call.arrived)
        if not report.results:
            return
        ids, outputs = zip(*report.results, strict=True)
        for request_id, result in zip(ids, self._results(list(outputs)), strict=True):
            if (ticket := self._dispatch.ticket(request_id)) and not ticket.result.done():
                self._dispatch.withdraw(ticket, engine_is_done=True)
                ticket.result.set_result(result)

    def _submit(self, call: Call, inputs: Items, *, is_first: bool) -> OnePassTicket:
        """Withdraw it when its result is no longer wanted."""
        ticket = OnePassTicket(self._dispatch.new_id(), call, inputs, is_first)
        self._dispatch.submit(self.handle, ticket)
        return ticket

    def _results(self, outputs: list[Floats]) -> list[Any]:
        """Turns the engine's outputs into the tickets' results. A subclass may post-process."""
        return outputs
