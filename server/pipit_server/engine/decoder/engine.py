"""A plain synchronous engine: `add` and `abort` requests, and call `step` while it has work."""

import time
from collections.abc import Callable
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from pipit_model.kernels.sampling import NO_TOKEN
from pipit_server.engine.decoder.messages import (
    Finish,
    Logprobs,
    Request,
    Started,
    StepReport,
    Update,
)
from pipit_server.engine.decoder.scheduler import Chunk, Drafter, Plan, Scheduler
from pipit_server.engine.decoder.sequence import Constraint, Sequence
from pipit_server.engine.decoder.state import StatePool
from pipit_server.engine.limits import EngineLimits

_UNSCORED: list[Logprobs] = []


class Drawn(NamedTuple):
    """`Samples` on the host, in the order of the plan's draws."""

    tokens: NDArray[np.int32]
    logprobs: NDArray[np.float32]
    top_ids: NDArray[np.int32]
    top_logprobs: NDArray[np.float32]


class StepRunner(Protocol):
    drawable: int

    def launch(self, plan: Plan) -> Callable[[], Drawn]:
        """Start a step. The function that it returns waits for the result."""


class Engine:
    """With `overlap`, a step is planned and launched before the one before it is read back."""

    def __init__(
        self,
        runner: StepRunner,
        limits: EngineLimits,
        *,
        overlap: bool = False,
        drafter: Drafter | None = None,
    ) -> None:
        if overlap and drafter:
            raise ValueError("guessing needs each step's tokens, so it cannot overlap steps")
        self.runner, self.limits = runner, limits
        self._overlap, self.drafter = overlap, drafter
        self._start_afresh()

    def _start_afresh(self) -> None:
        limits = self.limits
        pool = StatePool(limits)
        self.scheduler = Scheduler(pool, limits.max_running, limits.step_tokens, self.drafter)
        self._sequences: dict[int, Sequence] = {}
        self._in_flight: tuple[Plan, Callable[[], Drawn]] | None = None

    @property
    def has_work(self) -> bool:
        return bool(self._sequences or self._in_flight)

    def add(self, request: Request, constraint: Constraint | None = None) -> None:
        """Token ids and sampling settings are the caller's to validate.

        A constraint has already been advanced over `output_ids`.
        """
        if request.id in self._sequences:
            raise ValueError(f"request {request.id} is already in the engine")
        if not request.prompt_ids or len(request.output_ids) >= request.max_tokens:
            raise ValueError("a request needs a prompt and a token left to generate")
        # The last token is drawn but never fed, so it needs no place in the context.
        if len(request.prompt_ids) + request.max_tokens - 1 > self.limits.context_length:
            raise ValueError(f"the request exceeds the context of {self.limits.context_length}")
        self._sequences[request.id] = sequence = Sequence(
            request, constraint, self.limits.short_length
        )
        self.scheduler.add(sequence)

    def abort(self, request_id: int) -> None:
        """A request that has already ended is ignored."""
        if sequence := self._sequences.pop(request_id, None):
            self.scheduler.remove(sequence)

    def guesses_for(self, request_id: int) -> list[int]:
        """What the next step would feed, for a constraint that has yet to make their masks."""
        if (sequence := self._sequences.get(request_id)) is None:
            return []
        return self.scheduler.guess_early().get(sequence, [])

    def step(self) -> StepReport:
        """If it raises, every request is dropped, and so is the prefix cache."""
        try:
            return self._step()
        except BaseException:
            self._start_afresh()  # planning has published pages that may never have been written
            raise

    def _step(self) -> StepReport:
        plan = self.scheduler.plan()
        started = [
            Started(s.request.id, s.request.model, time.monotonic(), min(cached, s.prompt_length))
            for s, cached, *_ in plan.admitted
        ]
        launched = (plan, self.runner.launch(plan)) if plan.chunks else None
        updates = self._commit(*self._in_flight) if self._in_flight else []
        self._in_flight = launched
        # A constraint needs this step's token before it can give the next step's mask.
        if launched and (not self._overlap or any(c.sequence.constraint for c in plan.unusual)):
            updates += self._commit(*launched)
            self._in_flight = None
        return StepReport(
            started,
            updates,
            batch_size=len(plan.chunks),
            preempted=plan.preempted,
            running=len(self.scheduler.running),
            kv_usage=self.scheduler.pool.kv_usage,
        )

    def _commit(self, plan: Plan, result: Callable[[], Drawn]) -> list[Update]:
        drawn, first, updates = result(), 0, []
        tokens, new = drawn.tokens.tolist(), tuple.__new__  # far quicker than `Update(...)`
        for chunk in plan.chunks:
            sequence, _, _, draws, guesses = chunk
            at, first = first, first + len(draws)
            # A sequence may have stopped or been aborted while this step was in flight.
            if at == first or sequence.is_over:
                continue
            if guesses or sequence.is_scored or (token := tokens[at]) == NO_TOKEN:
                update = self._commit_chunk(chunk, tokens, drawn, at)
                finish = update.finish
                if not (update.token_ids or finish):
                    continue
            else:
                finish, request = sequence.accept(token), sequence.request
                fields = request.id, request.model, [token], _UNSCORED, _UNSCORED, finish, "", 0
                update = new(Update, fields)
            updates.append(update)
            if finish:
                self.abort(update.request_id)
        return updates

    def _commit_chunk(self, chunk: Chunk, tokens: list[int], drawn: Drawn, first: int) -> Update:
        sequence, request = chunk.sequence, chunk.sequence.request
        top = request.sampling.logprobs
        accepted: list[int] = []
        logprobs: list[Logprobs] = []
        finish: Finish | None = None
        for index, position in enumerate(chunk.draws, first):
            if tokens[index] == NO_TOKEN:
                finish = "error"
                break
            is_prompt = position < sequence.prompt_length
            if top is not None:
                entry = _read_logprobs(drawn, index, min(top, self.runner.drawable))
                (sequence.prompt_logprobs if is_prompt else logprobs).append(entry)
            if is_prompt:
                continue
            accepted.append(tokens[index])
            finish = sequence.accept(tokens[index])
            # The next draw counts only if it was fed the token that we have just accepted.
            if finish or accepted != chunk.guesses[: len(accepted)]:
                break
        if chunk.guesses:
            sequence.roll_back()
        scores: list[Logprobs] = []
        if accepted:
            scores, sequence.prompt_logprobs = sequence.prompt_logprobs, scores
        guessed = 0 if sequence.constraint else len(chunk.guesses)  # forced text is not counted
        return Update(request.id, request.model, accepted, logprobs, scores, finish, "", guessed)


def _read_logprobs(drawn: Drawn, index: int, count: int) -> Logprobs:
    ids, values = drawn.top_ids[index, :count], drawn.top_logprobs[index, :count]
    top = list(zip(ids.tolist(), values.tolist(), strict=True))
    return Logprobs(float(drawn.logprobs[index]), top)
