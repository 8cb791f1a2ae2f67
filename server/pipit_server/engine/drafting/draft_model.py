"""Runs a draft model ahead of the engine's sequences, on pages and a prefix cache of its own."""

import math
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import NamedTuple

from pipit_model.kernels.sampling import ESTIMATED_LOGPROB, NO_TOKEN
from pipit_server.engine.decoder.scheduler import Chunk, Plan
from pipit_server.engine.decoder.sequence import Sequence
from pipit_server.engine.decoder.state import StatePool
from pipit_server.engine.limits import EngineLimits
from pipit_server.engine.runners.eager import Runner

# A chunk of up to this many tokens draws after each, because only such steps can be replayed.
_SHORT_CHUNK = 16
# Top-p and min-p need the whole head unless top-k bounds them, and a guess need not be exact.
_DRAFT_TOP_K = 128
_FIRST_ACCEPTANCE, _ACCEPTANCE_RATE = 0.7, 0.1  # and how far one verdict moves it


class Drafted(NamedTuple):
    token: int
    confidence: float  # the draft's probability for it


class Shadow(Sequence):
    """A sequence as the draft sees it. It has the same seed, and so draws with the same noise."""

    def __init__(self, sequence: Sequence, row: int) -> None:
        sampling = replace(sequence.request.sampling, logprobs=ESTIMATED_LOGPROB)
        if sampling.top_p < 1 or sampling.min_p:
            sampling = replace(sampling, top_k=sampling.top_k or _DRAFT_TOP_K)
        super().__init__(replace(sequence.request, sampling=sampling))
        self.tokens, self.next_draw, self.row = sequence.tokens, len(sequence.tokens), row
        self.acceptance = _FIRST_ACCEPTANCE  # how often the draft has lately been right in it
        self.guessed_from = 0  # the position of the first guess
        self.fed: list[int] = []  # the guesses that the draft has read, its own or not
        self.drawn: dict[int, int] = {}  # its own, by position

    @property
    def lag(self) -> int:
        """How many accepted tokens the draft has yet to read."""
        return len(self.tokens) - self.settled

    def judge(self) -> None:
        """Compares the guesses with what the model drew, and rolls back to the first miss."""
        position = self.guessed_from
        for token in self.tokens[position:] if self.drawn else ():
            if position in self.drawn:
                was_right = self.drawn[position] == token
                self.acceptance += _ACCEPTANCE_RATE * (was_right - self.acceptance)
            fed_at = position - self.guessed_from
            # The last accepted token is left for the next step to feed.
            if self.fed[fed_at : fed_at + 1] != [token] or position + 1 == len(self.tokens):
                break
            position += 1
        if self.drawn:
            self.computed = min(self.computed, position)
        self.fed, self.drawn = [], {}


class DraftModel:
    def __init__(self, runner: Runner, limits: EngineLimits) -> None:
        self.runner, self.limits, self.pool = runner, limits, StatePool(limits)
        self.shadows: dict[Sequence, Shadow] = {}

    def follow(self, running: Collection[Sequence]) -> None:
        for shadow in self.shadows.values():
            shadow.judge()  # first, or wrong guesses would enter the prefix cache
        for sequence in self.shadows.keys() - running:
            self.pool.release(self.shadows.pop(sequence))

    def shadow_of(self, sequence: Sequence) -> Shadow | None:
        """None if the draft has no room for the sequence."""
        if len(sequence.tokens) > self.limits.context_length:
            return None
        if sequence not in self.shadows:
            taken = {shadow.row for shadow in self.shadows.values()}
            shadow = Shadow(sequence, min(set(range(self.limits.max_running)) - taken))
            if not self.pool.admit(shadow, spare=len(taken)):
                return None
            settings, tokens = shadow.request.sampling, shadow.tokens
            self.runner.state.assign(shadow.row, settings, tokens, shadow.prompt_length)
            self.shadows[sequence] = shadow
        return self.shadows[sequence]

    def can_feed(self, shadow: Shadow, guesses: int) -> bool:
        fits = len(shadow.tokens) + guesses <= self.limits.context_length
        return fits and guesses < self.pool.most_guesses

    def read(self, shadow: Shadow, count: int) -> None:
        """Feeds the next `count` accepted tokens, and draws nothing."""
        if chunk := self._chunk(shadow, shadow.computed + count, draws=0, guessed=[]):
            self.runner.launch(Plan([chunk], unusual=[chunk]))()

    def draw(self, guesses: Mapping[Shadow, list[int]]) -> dict[Shadow, Drafted]:
        """One step, which gives the token after each shadow's guesses so far."""
        chunks = {}
        for shadow, guessed in guesses.items():
            end = len(shadow.tokens) + len(guessed)
            count = end - shadow.computed
            if chunk := self._chunk(shadow, end, count if count <= _SHORT_CHUNK else 1, guessed):
                chunks[shadow] = chunk
        if not chunks:
            return {}
        drawn = self.runner.launch(Plan([*chunks.values()], unusual=[*chunks.values()]))()
        found, last = {}, -1
        for shadow, chunk in chunks.items():
            last += len(chunk.draws)
            shadow.guessed_from, shadow.fed = len(shadow.tokens), guesses[shadow].copy()
            shadow.drawn[chunk.end] = token = int(drawn.tokens[last])
            if token != NO_TOKEN:
                found[shadow] = Drafted(token, math.exp(drawn.logprobs[last]))
        return found

    def _chunk(self, shadow: Shadow, end: int, draws: int, guessed: list[int]) -> Chunk | None:
        if not self.pool.grow(shadow, end):
            return None
        # The last step's draws may have overwritten accepted tokens, which penalties look at.
        first = max(shadow.settled - _SHORT_CHUNK, 0)
        self.runner.state.write_tokens(shadow.row, first, shadow.tokens[first:end] + guessed)
        chunk = Chunk(shadow, shadow.computed, end, range(end + 1 - draws, end + 1), [])
        shadow.computed = end
        self.pool.advance(shadow)
        return chunk
