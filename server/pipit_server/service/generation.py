"""One reply as it grows: the engine's tokens go in, and text comes out."""

import struct
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import starmap
from typing import Literal, NamedTuple

from pipit_model.tokenizer import Tokenizer
from pipit_server.engine.requests import Logprobs, Request, Started, Update
from pipit_server.metrics import DecoderMetrics
from pipit_server.service.errors import Internal, InvalidRequest, ServiceError
from pipit_server.service.stop_strings import StopFilter

_RIVAL = struct.Struct("id")


class PackedLogprobs:
    """Logprobs in a seventh of the memory, since a reply may have millions."""

    __slots__ = ("_top", "chosen")

    def __init__(self, logprobs: Logprobs) -> None:
        self.chosen, self._top = logprobs.chosen, b"".join(starmap(_RIVAL.pack, logprobs.top))

    @property
    def top(self) -> list[tuple[int, float]]:
        return list(_RIVAL.iter_unpack(self._top))


class Token(NamedTuple):
    id: int
    text: str  # what it added, before any stop string was cut
    logprobs: PackedLogprobs | None


@dataclass(frozen=True)
class Summary:
    ended_by: Literal["length", "stop_token", "stop_string"]
    seed: int
    prompt_tokens: int
    completion_tokens: int
    cached_tokens: int
    truncated_tokens: int
    queue_seconds: float
    first_token_seconds: float
    total_seconds: float

    @property
    def finish_reason(self) -> Literal["stop", "length"]:
        return "length" if self.ended_by == "length" else "stop"


class Delta(NamedTuple):
    """What one reply has gained since its last delta."""

    reply: int  # its place among the call's replies
    text: str
    tokens: list[Token]
    is_first: bool
    summary: Summary | None  # on the last


@dataclass(frozen=True)
class Order:
    """A validated request for one reply."""

    request: Request
    stops: Sequence[str]
    truncated_tokens: int
    wants_tokens: bool  # false only scores the prompt; the engine still draws one token


class Generation:
    """The text is made as tokens arrive, so a reply ends on time even if nobody reads it."""

    def __init__(
        self,
        order: Order,
        arrived: float,
        tokenizer: Tokenizer,
        metrics: DecoderMetrics,
        on_change: Callable[["Generation"], None],
    ) -> None:
        self.id = order.request.id
        self.prompt_ids = order.request.prompt_ids
        self.prompt_logprobs: list[PackedLogprobs] = []
        self.summary: Summary | None = None
        self.error: ServiceError | None = None
        self.engine_is_done = False
        self._order, self._metrics, self._on_change = order, metrics, on_change
        self._special_ids = tokenizer.special_ids
        self._decoder, self._stops = tokenizer.incremental(), StopFilter(order.stops)
        self._tokens: list[Token] = []
        self._taken = 0
        self._untaken_text: list[str] = []
        self._cached_tokens = 0
        self._arrived = arrived
        self._started: float | None = None
        self._first_token = self._last_token = arrived

    def engine_request(self) -> Request:
        return replace(self._order.request, output_ids=[token.id for token in self._tokens])

    def fail(self, error: ServiceError) -> None:
        self.error = error
        self._on_change(self)

    def note_started(self, started: Started) -> None:
        if self._started is None:
            self._started, self._cached_tokens = started.at, started.cached_tokens
            self._metrics.queue.observe(started.at - self._arrived)
            self._metrics.prompt_tokens.inc(len(self.prompt_ids))
            self._metrics.cached_tokens.inc(started.cached_tokens)

    def apply(self, update: Update, now: float) -> None:
        self.engine_is_done = update.finish is not None
        self.prompt_logprobs += map(PackedLogprobs, update.prompt_logprobs)
        before = len(self._tokens)
        ids = update.token_ids if self._order.wants_tokens else []
        for index, token in enumerate(ids):
            is_last = update.finish in ("stop", "length") and index == len(ids) - 1
            self._append(token, update.logprobs[index] if update.logprobs else None, is_last)
            # The engine hears of a stop string late, so any tokens after it are dropped here.
            if self._stops.has_stopped:
                break
        self._observe(before, now)

        if self._stops.has_stopped:
            self._finish("stop_string")
        elif update.finish == "error":
            self.error = Internal(
                update.reason
                or "the model gave logits that are not finite; if its weights are sound, "
                "serve it with --dtype bfloat16 or float32"
            )
        elif update.finish == "rejected":
            kind = self._order.request.grammar.kind if self._order.request.grammar else None
            self.error = InvalidRequest(f"`{kind}` cannot be used: {update.reason}", kind)
        elif update.finish:
            self._finish("stop_token" if update.finish == "stop" and ids else "length")
        self._on_change(self)

    def take(self, reply: int) -> Delta:
        text, tokens = "".join(self._untaken_text), self._tokens[self._taken :]
        delta = Delta(reply, text, tokens, self._taken == 0, self.summary)
        self._taken, self._untaken_text = len(self._tokens), []
        return delta

    def _append(self, token: int, logprobs: Logprobs | None, is_last: bool) -> None:
        is_silent = token in self._special_ids or token in self._order.request.stop_token_ids
        text = "" if is_silent else self._decoder.push(token)
        if is_last:
            text += self._decoder.flush()
        self._tokens.append(Token(token, text, logprobs and PackedLogprobs(logprobs)))
        self._untaken_text.append(self._stops.push(text, is_last=is_last))

    def _observe(self, before: int, now: float) -> None:
        gained = len(self._tokens) - before
        self._metrics.generated_tokens.inc(gained)
        if before == 0:
            self._first_token = now
        if before == 0 and gained:
            self._metrics.first_token.observe(now - self._arrived)
        else:
            for _ in range(gained):
                self._metrics.inter_token.observe((now - self._last_token) / gained)
        self._last_token = now

    def _finish(self, ended_by: Literal["length", "stop_token", "stop_string"]) -> None:
        self.summary = Summary(
            ended_by,
            self._order.request.sampling.seed,
            prompt_tokens=len(self.prompt_ids),
            completion_tokens=len(self._tokens),
            cached_tokens=self._cached_tokens,
            truncated_tokens=self._order.truncated_tokens,
            queue_seconds=(self._started or self._arrived) - self._arrived,
            first_token_seconds=self._first_token - self._arrived,
            total_seconds=time.monotonic() - self._arrived,
        )
