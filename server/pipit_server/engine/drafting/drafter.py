"""The one policy for all guesses: gather them from each source, and feed those that pay."""

import time
from collections import OrderedDict
from collections.abc import Mapping
from typing import NamedTuple

from pipit_server.engine.decoder.sequence import Sequence
from pipit_server.engine.drafting.chains import Chain, choose
from pipit_server.engine.drafting.draft_steps import DraftSteps
from pipit_server.engine.drafting.earlier_replies import MOST_TABLES, EarlierReplies
from pipit_server.engine.drafting.estimates import Acceptance, StepCost
from pipit_server.engine.drafting.lookup import Lookup

# Beside a tiny model even looking up is slow. It may take what it saves, and this share of a step.
_LOOKUP_SHARE = 0.01
_MOST_SPARE_SECONDS = 0.002


class _Memory(NamedTuple):
    """All that is learnt from one caller's requests to one model. No other pair sees any of it."""

    acceptance: Acceptance
    replies: EarlierReplies


class MeasuredDrafter:
    """`cost` is kept up to date by the model's runner."""

    def __init__(self, cost: StepCost, draft_steps: DraftSteps | None = None) -> None:
        self._cost, self.draft_steps = cost, draft_steps
        self._memories = OrderedDict[tuple[int, str], _Memory]()  # least recently used first
        self._chains: dict[Sequence, Chain] = {}

    def guess(self, rooms: Mapping[Sequence, int]) -> dict[Sequence, list[int]]:
        self._chains = {sequence: self._chain_of(sequence) for sequence in rooms}
        chains = list(self._chains.values())
        for chain in chains:
            chain.restart(rooms[chain.sequence])
        if not (token_seconds := self._cost.of(len(chains)) / len(chains)):
            return {}  # no step has been timed yet
        drafting = self.draft_steps.extend(chains) if self.draft_steps else 0
        for chain in chains:
            chain.spare_seconds += _LOOKUP_SHARE * token_seconds
            if chain.spare_seconds > 0:
                start = time.thread_time()
                chain.look_up()
                chain.spare_seconds -= time.thread_time() - start
        if not any(chain.tokens for chain in chains):
            return {}
        guesses = {}
        for chain, count in choose(chains, self._cost, drafting).guesses.items():
            guesses[chain.sequence] = chain.tokens[:count]
            saved = sum(chain.chances[:count]) * token_seconds
            chain.spare_seconds = min(chain.spare_seconds + saved, _MOST_SPARE_SECONDS)
        return guesses

    def remember(self, sequence: Sequence) -> None:
        self._chains.pop(sequence, None)
        first = sequence.prompt_length + len(sequence.request.output_ids)
        if len(sequence.tokens) > first + 1:  # a lone token is a score or a probe, and no reply
            self._memory_of(sequence).replies.add(sequence.tokens, first)

    def forget(self, model: int) -> None:
        for key in [key for key in self._memories if key[0] == model]:
            del self._memories[key]

    def _chain_of(self, sequence: Sequence) -> Chain:
        if chain := self._chains.get(sequence):
            return chain
        acceptance, replies = self._memory_of(sequence)
        return Chain(sequence, Lookup(acceptance, replies), acceptance)

    def _memory_of(self, sequence: Sequence) -> _Memory:
        key = sequence.request.model, sequence.request.caller
        if key not in self._memories:
            self._memories[key] = _Memory(Acceptance(), EarlierReplies())
        self._memories.move_to_end(key)
        if len(self._memories) > MOST_TABLES:
            self._memories.popitem(last=False)
        return self._memories[key]
