"""One reply as it grows: the engine's tokens go in, and deltas come out."""

import time
from collections.abc import Callable
from dataclasses import replace

from pipit_model.text.tokenizer import Tokenizer
from pipit_model.text.tools.reader import Rules, Takeover
from pipit_server.engine.decoder.messages import Request, Started, Update
from pipit_server.errors import Internal, InvalidRequest, ServiceError
from pipit_server.service.admission.call import ReplyUsage
from pipit_server.service.generate.deltas import Began, Cause, Finished, PackedLogprobs, ReplyDelta
from pipit_server.service.generate.schema import GenerateRequest
from pipit_server.service.generate.steering import Steering
from pipit_server.service.generate.token_metrics import TokenMetrics
from pipit_server.service.generate.transcript import Transcript

_NO_RULES = Rules()


class Generation:
    """Its text is watched as tokens arrive, so a reply ends on time even if nobody reads it.

    A chat's reply can take up to three requests to the engine: one that only compiles the tools'
    grammar, one that generates freely, and one that goes on under the grammar once a call opens.
    """

    # `Replies` sets these.
    on_change: Callable[["Generation"], None]
    on_next_part: Callable[["Generation"], None]  # sends the next of those requests

    def __init__(
        self,
        asked: GenerateRequest,
        request: Request,
        truncated_tokens: int,
        arrived: float,
        tokenizer: Tokenizer,
        metrics: TokenMetrics,
        steering: Steering | None = None,
    ) -> None:
        self.id = request.id
        self.finished: Finished | None = None
        self.error: ServiceError | None = None
        self.engine_is_done = False
        self._asked, self._metrics, self._steering = asked, metrics, steering
        self._request = _first_part(request, steering) if steering else request
        stops = [asked.stop] if isinstance(asked.stop, str) else asked.stop
        rules = steering.rules if steering else _NO_RULES
        self._transcript = Transcript(self._request, tokenizer, stops, rules)
        self._prompt_logprobs: list[PackedLogprobs] = []
        self._has_begun, self._only_scores = False, asked.only_score
        self._cached_tokens, self._truncated_tokens = 0, truncated_tokens
        self._started: float | None = None
        self._first_token: float | None = None
        self._arrived = self._last_token = arrived

    def engine_request(self) -> Request:
        self._transcript.catch_up()
        output_ids = [token.id for token in self._transcript.tokens]
        if (self.id, output_ids) != (self._request.id, self._request.output_ids):
            self._request = replace(self._request, id=self.id, output_ids=output_ids)
        return self._request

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
        finish, transcript = update.finish, self._transcript
        self.engine_is_done = finish is not None
        if finish == "stop" and self._request.only_checks and self._steering:
            self._steering.usable.append(self._steering.digest)
            self._request = replace(self._request, grammar=None, only_checks=False)
            self.on_next_part(self)
            return
        if update.prompt_logprobs:
            self._prompt_logprobs += map(PackedLogprobs, update.prompt_logprobs)
        before, takeover = transcript.settled, None
        if update.token_ids and not self._only_scores:  # for which the engine samples one anyway
            is_last = finish in ("stop", "length")
            takeover = transcript.extend(update.token_ids, update.logprobs, is_last)
        elif finish == "stop" and not update.token_ids:  # by a grammar, for want of an EOS
            transcript.end()
        if gained := transcript.settled - before:
            if before:
                self._metrics.gaps += [(now - self._last_token) / gained] * gained
            else:
                self._first_token = now
                self._metrics.generated_tokens.inc(gained)
                self._metrics.first_token.observe(now - self._arrived)
        self._last_token = now
        if finish == "error" and update.token_ids:
            self.on_change(self)  # a stream gets the tokens that came before the error in its step
        if finish or takeover or transcript.stops.has_stopped:
            self._end_part(update, takeover)
        self.on_change(self)

    def _end_part(self, update: Update, takeover: Takeover | None) -> None:
        transcript = self._transcript
        transcript.catch_up()
        if transcript.stops.has_stopped:
            self._finish("stop_string")
        elif takeover and len(transcript.tokens) < self._request.max_tokens:
            self._go_on(takeover)
        elif update.finish == "error":
            self.error = Internal(
                update.reason
                or "the model gave logits that are not finite: either its weights are damaged, "
                "or it runs in float16 and needs --dtype bfloat16"
            )
        elif update.finish == "rejected" and (grammar := self._request.grammar):
            param = self._asked.name_of(grammar.kind)
            self.error = InvalidRequest(f"`{param}` cannot be used: {update.reason}", param)
        elif update.finish == "stop" and not self._only_scores:
            self._finish("tool_calls" if transcript.reader.calls else "stop_token")
        elif update.finish:
            self._finish("length")

    def take(self, place: int) -> ReplyDelta:
        """What the reply has gained since this was last called."""
        began = None if self._has_begun else Began(self._request.prompt_ids, self._prompt_logprobs)
        self._has_begun = True
        return ReplyDelta(place, began, *self._transcript.take(), self.finished)

    def _go_on(self, takeover: Takeover) -> None:
        assert self._steering
        if not takeover.is_free:
            request = _constrained(self._request, self._steering, takeover.lead)
            self._request = replace(request, free_tokens=len(self._transcript.tokens))
            self._transcript.stop_ids = request.stop_token_ids
        self.on_next_part(self)

    def _finish(self, cause: Cause) -> None:
        transcript = self._transcript
        usage = ReplyUsage(
            prompt_tokens=len(self._request.prompt_ids),
            completion_tokens=len(transcript.tokens),
            cached_tokens=self._cached_tokens,
            truncated_tokens=self._truncated_tokens,
            queue_seconds=(self._started or self._arrived) - self._arrived,
            first_token_seconds=(self._first_token or self._last_token) - self._arrived,
            total_seconds=time.monotonic() - self._arrived,
        )
        self.finished = Finished(
            cause,
            self._request.sampling.seed,
            usage,
            transcript.stops.found,
            transcript.reader.reasoning_tokens,
        )


def _first_part(request: Request, steering: Steering) -> Request:
    if steering.rules.is_constrained and not steering.rules.thinking:
        return _constrained(request, steering, None)
    # A grammar that would fail in the middle of a reply is refused before the reply begins.
    later = steering.grammar(None)
    if later is None:
        return request
    is_new = steering.digest not in steering.usable
    return replace(request, grammar=later if is_new else None, only_checks=is_new)


def _constrained(request: Request, steering: Steering, lead: str | None) -> Request:
    """Nothing but EOS ends a call, and the grammar allows that only after a whole one."""
    stop_ids = steering.eos_ids if steering.rules.syntax else request.stop_token_ids
    return replace(request, grammar=steering.grammar(lead), stop_token_ids=stop_ids)
