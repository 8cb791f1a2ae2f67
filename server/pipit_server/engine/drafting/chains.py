"""Each sequence's guesses for the coming step, and how many of them are worth checking.

A guess gains a token only if it and all before it are right, and costs a token in the model's step.
"""

from typing import NamedTuple

from pipit_server.engine.decoder.scheduler import MOST_GUESSING_TOKENS
from pipit_server.engine.decoder.sequence import Sequence
from pipit_server.engine.drafting.estimates import Acceptance, Guess, StepCost
from pipit_server.engine.drafting.lookup import Lookup

_LEAST_CHANCE = 0.08  # a guess that is less likely would be fed only by an error in the timings


class Chain:
    def __init__(self, sequence: Sequence, lookup: Lookup, acceptance: Acceptance) -> None:
        self.sequence, self.acceptance, self._lookup = sequence, acceptance, lookup
        self.room = 0  # the most guesses that the step could take
        self.tokens: list[int] = []  # those that a step could feed
        self.chances: list[float] = []  # that each of them is right, with all before it
        self.spare_seconds = 0.0  # what looking up may still take
        self._guesses: list[Guess] = []  # also a last one that ends the reply
        self._first_position = 0

    @property
    def chance(self) -> float:
        return self.chances[-1] if self.chances else 1

    @property
    def is_open(self) -> bool:
        has_ended = len(self._guesses) > len(self.tokens)
        return len(self.tokens) < self.room and self.chance >= _LEAST_CHANCE and not has_ended

    def restart(self, room: int) -> None:
        """Learns from the last guesses, up to the first miss, whether or not a step fed them."""
        if self._guesses:
            drawn = self.sequence.tokens[self._first_position :]
            for guess, token in zip(self._guesses, drawn, strict=False):
                self.acceptance.record(guess, guess.token == token)
                if guess.token != token:
                    break
            self._guesses, self.tokens, self.chances = [], [], []
        self.room, self._first_position = room, len(self.sequence.tokens)

    def _add(self, guess: Guess) -> None:
        self._guesses.append(guess)
        if guess.token not in self.sequence.request.stop_token_ids:
            self.tokens.append(guess.token)
            self.chances.append(self.chance * guess.chance)

    def add_likelier(self, drafted: Guess) -> None:
        """The draft's guess, unless looking up gives a better one."""
        found = next(self._lookup.guesses(self.sequence.tokens, self.tokens), drafted)
        self._add(found if found.chance > drafted.chance else drafted)

    def look_up(self, least_chance: float = 0) -> None:
        """Adds guesses for as long as each by itself is so likely."""
        if not self.is_open:
            return
        for guess in self._lookup.guesses(self.sequence.tokens, self.tokens):
            if guess.chance < least_chance:
                return
            self._add(guess)
            if not self.is_open:
                return


class Choice(NamedTuple):
    guesses: dict[Chain, int]  # how many of each chain's to feed
    tokens_per_second: float


def choose(chains: list[Chain], cost: StepCost, seconds_spent: float) -> Choice:
    """The step with the most expected tokens a second.

    Every size is tried, since the cost jumps where a kernel's tile is full, and is flat after it.
    """
    offers = [
        (chance, chain) for chain in chains for chance in chain.chances if chance >= _LEAST_CHANCE
    ]
    offers.sort(key=lambda offer: -offer[0])
    batch = len(chains)
    expected, best_count, best_rate = float(batch), 0, batch / (seconds_spent + cost.of(batch))
    for count, (chance, _) in enumerate(offers[: MOST_GUESSING_TOKENS - batch], 1):
        expected += chance
        if (rate := expected / (seconds_spent + cost.of(batch + count))) > best_rate:
            best_count, best_rate = count, rate
    guesses: dict[Chain, int] = {}
    for _, chain in offers[:best_count]:
        guesses[chain] = guesses.get(chain, 0) + 1
    return Choice(guesses, best_rate)
