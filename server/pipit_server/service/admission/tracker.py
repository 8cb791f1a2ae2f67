"""Counts each call exactly once, bounds the bodies that calls hold, and knows when none is open."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Callable, Iterator

from pipit_server.errors import DeadlineExceeded, Internal, Overloaded, ServiceError, Unavailable
from pipit_server.logs import trace_without_message
from pipit_server.metrics import Metrics
from pipit_server.service.admission.access import Access
from pipit_server.service.admission.call import Call
from pipit_server.service.admission.lanes import Lanes
from pipit_server.service.admission.queue import Quota

logger = logging.getLogger(__name__)

# Bodies are read before their model is known, so no model's queue can bound them.
MAX_HELD_BODY_BYTES = 512 << 20
# A body up to this size is always read, so that uploads cannot shut out prompts.
SMALL_BODY_BYTES = 64 << 10

Observer = Callable[[Call, str], None]  # is given each call that ends, and its outcome


def log_call(call: Call, outcome: str) -> None:
    took = {"duration_ms": round(1000 * (time.monotonic() - call.arrived), 2)}
    logger.info("Request", extra={"fields": call.facts(outcome) | took})


class CallTracker:
    def __init__(self, metrics: Metrics, access: Access, lanes: Lanes) -> None:
        self._metrics, self._access, self._lanes = metrics, access, lanes
        self.bodies = Quota(MAX_HELD_BODY_BYTES)
        self._open: dict[str, asyncio.Task[object] | None] = {}  # each call's task, by its id
        self._why_abandoned: str | None = None
        self.observers: list[Observer] = []
        self.none_open = asyncio.Event()
        self.none_open.set()

    @contextlib.contextmanager
    def track(self, call: Call) -> Iterator[None]:
        """Only a ServiceError or a cancellation comes out of this."""
        call.caller = self._access.identify(call.headers)
        call.shares_quotas = self._access.has_several_keys
        call.lanes, outcome = self._lanes, "cancelled"
        self._open[call.id] = task = asyncio.current_task()
        self.none_open.clear()
        try:
            try:
                yield
            finally:
                call.cleanup.close()
            outcome = "ok"
        except asyncio.CancelledError:
            if not (task and self._why_abandoned) or task.uncancel():
                raise
            outcome = Unavailable.type
            raise Unavailable(self._why_abandoned) from None
        except ServiceError as error:
            outcome = error.type
            raise
        except Exception as error:
            outcome = Internal.type
            logger.error("Call %s failed:\n%s", call.id, trace_without_message(error))
            raise Internal(f"the server failed; its log has the cause, under {call.id}") from error
        finally:
            self._end(call, outcome)

    def abandon_calls(self, why: str) -> None:
        """Each open call ends with Unavailable, whatever it is waiting for."""
        self._why_abandoned = why
        for task in filter(None, self._open.values()):
            task.cancel()

    def count_refusal(self, call: Call, error: ServiceError) -> None:
        """For a call that was turned away before it reached its route."""
        call.endpoint = "access"
        with contextlib.suppress(ServiceError), self.track(call):
            raise error

    def hold_body(self, call: Call, size: int) -> None:
        """Note that the call's body has grown to `size` bytes."""
        call.body_bytes = size
        if size <= SMALL_BODY_BYTES:
            return
        more = size - call.held_bytes
        if not (self.bodies.has_room(more) and self.bodies.is_fair(call, more)):
            raise Overloaded(
                f"open requests hold {self.bodies.used:,} bytes of bodies, and the limit for "
                f"all keys together is {MAX_HELD_BODY_BYTES:,}; try again shortly"
            )
        self.bodies.change(call.caller, more)
        call.held_bytes = size

    def _end(self, call: Call, outcome: str) -> None:
        now, call.has_ended = time.monotonic(), True
        if outcome == "cancelled" and now >= call.deadline:
            outcome = DeadlineExceeded.type
        if call.held_bytes:
            self.bodies.change(call.caller, -call.held_bytes)
        count, duration = self._metrics.of_calls(call.model, call.transport, call.endpoint, outcome)
        count.inc()
        duration.observe(now - call.arrived)
        del self._open[call.id]
        if not self._open:
            self.none_open.set()
        for observe in self.observers:
            observe(call, outcome)
