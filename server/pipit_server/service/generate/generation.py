"""One reply as it grows: the engine's tokens go in, and events come out."""

import time
from collections.abc import Callable
from dataclasses import replace

from pipit_model.tokenizer import Tokenizer
from pipit_server.engine.decoder.messages import Logprobs, Request, Started, Update
from pipit_server.errors import Internal, InvalidRequest, ServiceError
from pipit_server.metrics import DecoderMetrics
from pipit_server.service.admission.call import Usage
from pipit_server.service.generate.events import (
    Began,
    Cause,
    Event,
    Finished,
    PackedLogprobs,
    Text,
    Token,
)
from pipit_server.service.generate.schema import GenerateRequest
from pipit_server.service.generate.stop_strings import StopFilter


class Generation:
    """The text is made as tokens arrive, so a reply ends on time even if nobody reads it."""

    on_change: Callable[["Generation"], None]  # its reader sets this

    def __init__(
        self,
        asked: GenerateRequest,
        request: Request,
        truncated_tokens: int,
        arrived: float,
        tokenizer: Tokenizer,
        metrics: DecoderMetrics,
    ) -> None:
        self.id = request.id
        self.finished: Finished | None = None
        self.error: ServiceError | None = None
        self.engine_is_done = False
        self._asked, self._request, self._metrics = asked, request, metrics
        self._special_ids, self._decoder = tokenizer.special_ids, tokenizer.incremental()
        self._stops = StopFilter([asked.stop] if isinstance(asked.stop, str) else asked.stop)
        self._prompt_logprobs: list[PackedLogprobs] = []
        self._tokens: list[Token] = []
        self._taken: int | None = None  # tokens; None until the first events are taken
        self._untaken_text: list[str] = []
        self._cached_tokens, self._truncated_tokens = 0, truncated_tokens
        self._started: float | None = None
        self._arrived = self._first_token = self._last_token = arrived

    def engine_request(self) -> Request:
        return replace(self._request, output_ids=[token.id for token in self._tokens])

    def fail(self, error: ServiceError) -> None:
        self.error = error
        self.on_change(self)

    def note_started(self, started: Started) -> None:
        if self._started is None:
            self._started, self._cached_tokens = started.at, started.cached_tokens
            self._metrics.queue.observe(started.at - self._arrived)
            self._metrics.prompt_tokens.inc(len(self._request.prompt_ids))
            self._metrics.cached_tokens.inc(started.cached_tokens)

    def apply(self, update: Update, now: float) -> None:
        self.engine_is_done = update.finish is not None
        self._prompt_logprobs += map(PackedLogprobs, update.prompt_logprobs)
        before = len(self._tokens)
        ids = [] if self._asked.only_score else update.token_ids  # the engine still draws one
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
        elif update.finish == "rejected" and (grammar := self._request.grammar):
            param = self._asked.name_of(grammar.kind)
            self.error = InvalidRequest(f"`{param}` cannot be used: {update.reason}", param)
        elif update.finish:
            self._finish("stop_token" if update.finish == "stop" and ids else "length")
        self.on_change(self)

    def take(self) -> list[Event]:
        """Those since the last call."""
        events: list[Event] = [Text("".join(self._untaken_text), self._tokens[self._taken :])]
        if self._taken is None:
            events.insert(0, Began(self._request.prompt_ids, self._prompt_logprobs))
        self._taken, self._untaken_text = len(self._tokens), []
        return [*events, self.finished] if self.finished else events

    def _append(self, token: int, logprobs: Logprobs | None, is_last: bool) -> None:
        is_silent = token in self._special_ids or token in self._request.stop_token_ids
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

    def _finish(self, cause: Cause) -> None:
        counts = len(self._request.prompt_ids), len(self._tokens), self._cached_tokens
        moments = self._started or self._arrived, self._first_token, time.monotonic()
        queued, first, last = (moment - self._arrived for moment in moments)
        usage = Usage(*counts, self._truncated_tokens, queued, first, last)
        self.finished = Finished(cause, self._request.sampling.seed, usage)
