"""One call from a client, from its arrival to its last byte."""

import asyncio
import contextlib
import logging
import math
import secrets
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import CancelledError
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeVar

from pipit_server.logs import trace_without_message
from pipit_server.metrics import Metrics
from pipit_server.service.access import Access
from pipit_server.service.errors import DeadlineExceeded, Internal, Overloaded, ServiceError
from pipit_server.service.generation import Summary
from pipit_server.service.lanes import Lanes
from pipit_server.service.quota import Quota

logger = logging.getLogger(__name__)

T = TypeVar("T")

# Bodies are read before their model is known, so no model's queue can bound them.
MAX_HELD_BODY_BYTES = 512 << 20
# A body up to this size is always read, so that uploads cannot shut out prompts.
SMALL_BODY_BYTES = 64 << 10
# Work is sized in characters to tokenize, each about a microsecond. Up to this size, it is quicker
# than a trip to another thread.
INLINE_SIZE = 2000
_LIGHT_SIZE = 100_000
_PAUSE_EVERY_SECONDS = 0.01


@dataclass
class Call:
    transport: str
    endpoint: str
    caller: str
    headers: Mapping[str, str] = field(repr=False)
    lanes: Lanes = field(repr=False)
    id: str = field(default_factory=lambda: secrets.token_hex(12))
    arrived: float = field(default_factory=time.monotonic)
    deadline: float = math.inf  # the transport's own; from then on, leaving means it ran out
    model: str = ""  # set only once it is known to be one of ours
    body_bytes: int = 0
    held_bytes: int = 0  # against MAX_HELD_BODY_BYTES
    has_ended: bool = False
    next_pause: float = math.inf  # of its work on a thread
    replies: list[Summary] = field(default_factory=list)  # those that have finished
    # Whatever the call still holds when it ends, in whichever way, is given back through this.
    cleanup: contextlib.ExitStack = field(default_factory=contextlib.ExitStack)

    async def run(self, size: int, work: Callable[..., T], *arguments: Any) -> T:
        """Off the event loop unless it is small. Long work should `check` now and then."""
        if size <= INLINE_SIZE:
            return work(*arguments)
        self.next_pause = time.monotonic() + _PAUSE_EVERY_SECONDS
        lane = self.lanes.light if size <= _LIGHT_SIZE else self.lanes.heavy
        result = await lane.run(self.caller, partial(work, *arguments))
        self.next_pause = math.inf
        return result

    async def parse(self, work: Callable[..., T], *arguments: Any) -> T:
        """The same, for work that goes through the body."""
        return await self.run(self.body_bytes // 16, work, *arguments)

    def check(self) -> None:
        """Ends the work of a thread that nobody waits for any more."""
        if self.has_ended:
            raise CancelledError
        # A thread that drops the GIL often and briefly, as numpy does, can starve the event loop.
        if (now := time.monotonic()) > self.next_pause:
            self.next_pause = now + _PAUSE_EVERY_SECONDS
            time.sleep(0.0002)

    @property
    def request_id(self) -> str:
        """The caller's name for it, if fit for a header. It is only echoed and logged."""
        theirs = self.headers.get("x-request-id", "")
        is_plain = 0 < len(theirs) <= 200 and theirs.isascii() and theirs.isprintable()
        return theirs if is_plain else self.id

    def facts(self, outcome: str) -> dict[str, str | int]:
        """All that logs and traces say of it: never its key, its input or its output."""
        facts: dict[str, str | int] = {
            "id": self.id,
            "request_id": self.request_id,
            "transport": self.transport,
            "endpoint": self.endpoint,
            "model": self.model,
            "caller": self.caller,
            "outcome": outcome,
        }
        if self.replies:
            facts["prompt_tokens"] = sum(reply.prompt_tokens for reply in self.replies)
            facts["completion_tokens"] = sum(reply.completion_tokens for reply in self.replies)
        return facts


Observer = Callable[[Call, str], None]  # is given each call that ends, and its outcome


def log_call(call: Call, outcome: str) -> None:
    took = {"duration_ms": round(1000 * (time.monotonic() - call.arrived), 2)}
    logger.info("Request", extra={"fields": call.facts(outcome) | took})


class Calls:
    """Counts each call exactly once, and knows when none is open."""

    def __init__(self, metrics: Metrics, access: Access, lanes: Lanes, *, is_shared: bool) -> None:
        self._metrics, self._access, self._lanes = metrics, access, lanes
        self._bodies = Quota(MAX_HELD_BODY_BYTES, is_shared=is_shared)
        self._open = 0
        self.observers: list[Observer] = []
        self.none_open = asyncio.Event()
        self.none_open.set()

    @contextlib.contextmanager
    def track(self, transport: str, endpoint: str, headers: Mapping[str, str]) -> Iterator[Call]:
        """Only a ServiceError or a cancellation comes out of this."""
        caller = self._access.identify(headers.get("authorization", ""))
        call, outcome = Call(transport, endpoint, caller, headers, self._lanes), "cancelled"
        self._open += 1
        self.none_open.clear()
        try:
            with call.cleanup:
                yield call
            outcome = "ok"
        except ServiceError as error:
            outcome = error.type
            raise
        except Exception as error:
            outcome = Internal.type
            logger.error("Call %s failed:\n%s", call.id, trace_without_message(error))
            raise Internal(f"the server failed; its log has the cause, under {call.id}") from error
        finally:
            self._end(call, outcome)

    def hold_body(self, call: Call, size: int) -> None:
        """Note that the call's body has grown to `size` bytes."""
        call.body_bytes = size
        if size <= SMALL_BODY_BYTES:
            return
        more = size - call.held_bytes
        if not (self._bodies.has_room(more) and self._bodies.is_fair(call.caller, more)):
            raise Overloaded(
                f"open requests hold {self._bodies.used:,} bytes of bodies, and the limit for "
                f"all keys together is {MAX_HELD_BODY_BYTES:,}; try again shortly"
            )
        self._bodies.change(call.caller, more)
        call.held_bytes = size

    def _end(self, call: Call, outcome: str) -> None:
        now, call.has_ended = time.monotonic(), True
        if outcome == "cancelled" and now >= call.deadline:
            outcome = DeadlineExceeded.type
        self._bodies.change(call.caller, -call.held_bytes)
        labels = (call.model, call.transport, call.endpoint)
        self._metrics.requests.labels(*labels, outcome).inc()
        self._metrics.duration.labels(*labels).observe(now - call.arrived)
        self._open -= 1
        if not self._open:
            self.none_open.set()
        for observe in self.observers:
            observe(call, outcome)
