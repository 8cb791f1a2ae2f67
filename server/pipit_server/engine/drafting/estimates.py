"""What steps cost and how often guesses are right, both measured while the engine runs."""

from collections.abc import Hashable
from typing import NamedTuple

from pipit_server.engine.decoder.scheduler import MOST_GUESSING_TOKENS

# A size of step that has not been timed lately is assumed to cost only this much more for each
# token than the next smaller size. So it is tried, and tried again after so many steps.
_ASSUMED_GROWTH, _STEPS_REMEMBERED = 1.04, 1000
# How far one timing moves the estimate for its own size of step, and those for all sizes.
_SIZE_RATE, _SCALE_RATE = 0.2, 0.1
_CHANCE_RATE = 0.03  # how far one verdict moves the chance of guesses like it


class StepCost:
    """The seconds that a step takes, by how many tokens it feeds, or 0 before any was timed.

    Each small size has its own estimate, because the time jumps where a kernel's tile is full.
    A common scale follows what slows all of them, such as a longer context or a busy machine.
    """

    def __init__(self) -> None:
        self.per_prompt_token = 0.0  # in the steps that are larger than any with guesses
        self._scale, self._steps = 1.0, 0
        self._by_size: dict[int, float] = {}
        self._timed_at: dict[int, int] = {}

    def of(self, tokens: int) -> float:
        if tokens > MOST_GUESSING_TOKENS:
            return self.per_prompt_token * tokens
        if not (sizes := self._by_size):
            return 0
        nearest = tokens
        if tokens not in sizes:
            nearest = max((size for size in sizes if size < tokens), default=min(sizes))
        return self._scale * sizes[nearest] * _ASSUMED_GROWTH ** (tokens - nearest)

    def record(self, tokens: int, seconds: float) -> None:
        expected = self.of(tokens) or seconds
        surprise = min(seconds / expected, 2)  # one stall says little about the next step
        estimate = expected * surprise**_SIZE_RATE
        if tokens > MOST_GUESSING_TOKENS:
            self.per_prompt_token = estimate / tokens
            return
        self._by_size[tokens], self._timed_at[tokens] = estimate / self._scale, self._steps
        self._scale *= surprise**_SCALE_RATE
        self._steps += 1
        for size, step in self._timed_at.items():
            if step == self._steps - _STEPS_REMEMBERED:
                del self._by_size[size]


class Guess(NamedTuple):
    token: int
    evidence: Hashable  # guesses with equal evidence are expected to be right equally often
    chance: float  # that it is right, if all before it are


class Acceptance:
    """How often the model has drawn the guessed token, for each sort of evidence."""

    def __init__(self) -> None:
        self._chances: dict[Hashable, float] = {}

    def rate(self, token: int, evidence: Hashable, prior: float) -> Guess:
        return Guess(token, evidence, self._chances.get(evidence, prior))

    def record(self, guess: Guess, was_right: bool) -> None:
        chance = self._chances.get(guess.evidence, guess.chance)
        self._chances[guess.evidence] = chance + _CHANCE_RATE * (was_right - chance)
