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


class Guess(NamedTuple):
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
        self.guesses: list[Guess] = []
        self.guessed_from = 0  # the position of the first guess

    @property
    def lag(self) -> int:
        """How many accepted tokens the draft has yet to read."""
        return len(self.tokens) - self.settled

    def judge(self) -> list[tuple[Guess, bool]]:
        """Says which guesses the model drew, up to the first miss, and rolls back to there."""
        verdicts = []
        for guess, token in zip(self.guesses, self.tokens[self.guessed_from :], strict=False):
            verdicts.append((guess, guess.token == token))
            if guess.token != token:
                break
        if self.guesses:
            self.computed = min(self.computed, self.guessed_from + max(len(verdicts) - 1, 0))
        self.guesses = []
        return verdicts


class DraftModel:
    def __init__(self, runner: Runner, limits: EngineLimits) -> None:
        self.runner, self.limits, self.pool = runner, limits, StatePool(limits)
        self.shadows: dict[Sequence, Shadow] = {}

    def keep_only(self, running: Collection[Sequence]) -> None:
        """The shadows must have been judged, or wrong guesses would enter the prefix cache."""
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

    def read(self, shadow: Shadow, count: int) -> None:
        """Feeds the next `count` accepted tokens, and draws nothing."""
        if chunk := self._chunk(shadow, shadow.computed + count, draws=0, hints=[]):
            self.runner.launch(Plan([chunk], unusual=[chunk]))()

    def guess(self, hints: Mapping[Shadow, list[int]]) -> dict[Shadow, list[Guess]]:
        """One step, which gives each shadow's next guess and one more for each hint that it drew.

        Hints are guesses from elsewhere, which the draft checks as the model checks the draft's.
        The caller adds to `Shadow.guesses` what it gets, or the start of that.
        """
        chunks = {}
        for shadow, hinted in hints.items():
            shadow.guessed_from = len(shadow.tokens)
            known = len(shadow.tokens) + len(shadow.guesses)
            fed = known + len(hinted) - shadow.computed
            draws = fed if fed <= _SHORT_CHUNK else len(hinted) + 1
            if chunk := self._chunk(shadow, known + len(hinted), draws, hinted):
                chunks[shadow] = chunk
        if not chunks:
            return {}
        drawn = self.runner.launch(Plan([*chunks.values()], unusual=[*chunks.values()]))()
        tokens, logprobs, end = drawn.tokens.tolist(), drawn.logprobs.tolist(), 0
        found: dict[Shadow, list[Guess]] = {shadow: [] for shadow in chunks}
        for shadow, chunk in chunks.items():
            end += len(chunk.draws)
            for at, hint in enumerate([*chunk.guesses, None], end - len(chunk.guesses) - 1):
                if tokens[at] != NO_TOKEN:
                    found[shadow].append(Guess(tokens[at], math.exp(logprobs[at])))
                if tokens[at] != hint:
                    break
            shadow.computed -= len(chunk.guesses) - max(len(found[shadow]) - 1, 0)  # wrong hints
        return found

    def _chunk(self, shadow: Shadow, end: int, draws: int, hints: list[int]) -> Chunk | None:
        if not self.pool.grow(shadow, end):
            return None
        # The last step's draws may have overwritten accepted tokens, which penalties look at.
        first = max(shadow.computed - _SHORT_CHUNK, 0)
        tokens = shadow.tokens[first:end] + [guess.token for guess in shadow.guesses]
        self.runner.state.write_tokens(shadow.row, first, tokens)
        chunk = Chunk(shadow, shadow.computed, end, range(end + 1 - draws, end + 1), hints)
        shadow.computed = end
        self.pool.advance(shadow)
        return chunk
