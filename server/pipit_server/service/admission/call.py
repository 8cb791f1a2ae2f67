"""One call from a client, from its arrival to its last byte."""

import asyncio
import contextlib
import math
import os
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from concurrent.futures import CancelledError
from functools import cache, partial
from typing import Any, NamedTuple, TypeVar
from urllib.parse import quote

from pipit_server.errors import DeadlineExceeded
from pipit_server.service.admission.access import ANONYMOUS
from pipit_server.service.admission.lanes import Lanes

T = TypeVar("T")

# Work is sized in characters to tokenize, each about a microsecond. Up to this size, it is quicker
# than a trip to another thread.
INLINE_SIZE = 2000
_LIGHT_SIZE = 100_000
_PAUSE_EVERY_SECONDS = 0.01
_NO_LIMIT = contextlib.nullcontext()


class ReplyUsage(NamedTuple):
    """What one finished reply took. The times are from the call's arrival."""

    prompt_tokens: int
    completion_tokens: int
    cached_tokens: int
    truncated_tokens: int
    queue_seconds: float
    first_token_seconds: float
    total_seconds: float


class Cleanup(list[Callable[[], object]]):
    """The part of an ExitStack that a call needs, at a fraction of its cost."""

    def callback(self, function: Callable[..., object], /, *arguments: Any, **named: Any) -> None:
        self.append(partial(function, *arguments, **named))

    def close(self) -> None:
        try:
            while self:
                self.pop()()
        finally:
            if self:  # one has raised
                self.close()


class Call:
    """The defaults are the class's, so that a call pays only for what it changes."""

    # The tracker sets these three.
    caller = ANONYMOUS
    shares_quotas = False  # with other keys
    lanes: Lanes
    deadline = math.inf  # set by gRPC; leaving after it counts as a timeout
    timeout: float | None = None  # its request's; set it before a model is chosen, and so loaded
    model = ""  # set only to a served model's name, since it labels metrics
    url_models: Sequence[str] = ()  # as its path and its query name them
    body_bytes = 0
    held_bytes = 0  # how much of the body counts against the tracker's limit
    load_seconds = 0.0  # that it waited for a model on demand
    has_ended = False
    next_pause = math.inf  # when its work on a thread next yields the GIL

    def __init__(self, transport: str, endpoint: str, headers: Mapping[str, str]) -> None:
        self.transport, self.endpoint, self.headers = transport, endpoint, headers
        self.id, self.arrived = os.urandom(12).hex(), time.monotonic()
        self.replies: list[ReplyUsage] = []  # those that have finished
        # Whatever the call still holds when it ends, in whichever way, is given back through this.
        self.cleanup = Cleanup()

    async def run(self, size: int, work: Callable[..., T], *arguments: Any) -> T:
        """Off the event loop unless it is small. Long work should `check` now and then."""
        if size <= INLINE_SIZE:
            return work(*arguments)
        self.next_pause = time.monotonic() + _PAUSE_EVERY_SECONDS
        lane = self.lanes.light if size <= _LIGHT_SIZE else self.lanes.heavy
        result = await lane.run(self.caller, partial(work, *arguments))
        self.next_pause = math.inf
        return result

    def parse(self, work: Callable[..., T], *arguments: Any) -> Awaitable[T]:
        """Like `run`, for work whose cost grows with the size of the body."""
        return self.run(self.body_bytes // 16, work, *arguments)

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
        """The client's `x-request-id` if it is safe to echo and to log, or else our id."""
        theirs = self.headers.get("x-request-id", "")
        is_plain = 0 < len(theirs) <= 200 and theirs.isascii() and theirs.isprintable()
        return theirs if is_plain else self.id

    @property
    def reply_headers(self) -> tuple[tuple[str, str], ...]:
        """Every reply has these, which in gRPC are trailing metadata and must be ASCII."""
        return ("x-request-id", self.request_id), *_answered_by(self.model)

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

    def seconds_left(self, timeout: float) -> float:
        return self.arrived + timeout - time.monotonic()

    def within(self, seconds: float | None) -> contextlib.AbstractAsyncContextManager[None]:
        """Gives up so many seconds after the call's arrival."""
        return self._timing_out(seconds) if seconds else _NO_LIMIT

    @contextlib.asynccontextmanager
    async def _timing_out(self, seconds: float) -> AsyncIterator[None]:
        try:
            async with asyncio.timeout(self.seconds_left(seconds)):
                yield
        except TimeoutError:
            raise too_late(seconds) from None


@cache
def _answered_by(model: str) -> list[tuple[str, str]]:
    return [("x-pipit-model", quote(model, safe="+@/"))] if model else []


def too_late(timeout: float) -> DeadlineExceeded:
    return DeadlineExceeded(f"not finished within its `timeout` of {timeout:g} s")
