"""Decides, step by step, for which sequences the draft guesses and how far.

A guess gains a token only if it and all before it are right. It costs a step of the draft, and one
more token in the model's step. It is made if that raises the expected tokens a second.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from weakref import WeakKeyDictionary

from pipit_server.engine.decoder.sequence import Sequence
from pipit_server.engine.decoder.speculation import LookupDrafter
from pipit_server.engine.drafting.draft_model import DraftModel, Shadow
from pipit_server.engine.drafting.estimates import Acceptance, StepCost

# While the draft does not pay, it gets this share of the time to find out whether it would again.
_PROBING_SHARE = 0.01
_SEQUENCE_MEMORY = 0.9  # as in estimates.py, for how well the draft does on one reply


@dataclass(eq=False)
class _Run:
    """One sequence's guesses for the coming step."""

    sequence: Sequence
    shadow: Shadow
    room: int
    acceptance: float  # of a guess that has not been made yet
    hints: list[int]
    chance: float = 1  # that all its guesses so far are right
    kept: int = 0  # how many of the shadow's guesses are worth checking


class ModelDrafter:
    """The two costs are measured by the runners of the model and of the draft."""

    def __init__(self, draft: DraftModel, model_cost: StepCost, draft_cost: StepCost) -> None:
        self.draft, self._model_cost, self._draft_cost = draft, model_cost, draft_cost
        self._lookups, self._acceptance = LookupDrafter(), Acceptance()
        self._by_sequence = WeakKeyDictionary[Sequence, float]()  # acceptance
        self._probing_seconds = 0.0

    def __call__(self, rooms: Mapping[Sequence, int]) -> dict[Sequence, list[int]]:
        self._learn()
        self.draft.keep_only(rooms)
        guesses = self._lookups(rooms)
        # Beside a prompt, a step has no arithmetic to spare.
        if not self._model_cost.of(1) or any(sequence.uncomputed > 1 for sequence in rooms):
            return guesses
        self._probing_seconds += _PROBING_SHARE * self._model_cost.of(len(rooms))
        runs = []
        for sequence, room in rooms.items():
            if not room or self._lookups.is_copying(sequence):
                continue
            if (shadow := self.draft.shadow_of(sequence)) and shadow.lag:
                room = min(room, self.draft.limits.context_length - len(sequence.tokens) + 1)
                room = min(room, self.draft.pool.most_guesses)
                acceptance = self._by_sequence.setdefault(sequence, self._acceptance.overall)
                hints = guesses.get(sequence, [])[: room - 1]
                runs.append(_Run(sequence, shadow, room, acceptance, hints))
        runs = self._catch_up(self._worth_starting(runs, len(rooms)))
        self._extend(runs, len(rooms))
        for run in runs:
            guesses[run.sequence] = [guess.token for guess in run.shadow.guesses[: run.kept]]
        return guesses

    def _learn(self) -> None:
        for sequence, shadow in self.draft.shadows.items():
            for guess, was_right in shadow.judge():
                self._acceptance.record(guess.confidence, was_right)
                before = _SEQUENCE_MEMORY * self._by_sequence[sequence]
                self._by_sequence[sequence] = before + (1 - _SEQUENCE_MEMORY) * was_right

    def _worth_starting(self, runs: list[_Run], batch: int) -> list[_Run]:
        """Those whose replies should save more than the draft needs to read their text so far."""
        model, draft, chosen = self._model_cost, self._draft_cost, []
        cost = self._cost_of_more(batch, len(runs))
        for run in runs:
            saving = run.acceptance * model.of(batch) / batch - cost / len(runs)
            # Most replies end well before their limit.
            steps_left = (run.sequence.max_length - len(run.sequence.tokens)) / 2
            if saving * steps_left > draft.per_prompt_token * (run.shadow.lag - 1):
                chosen.append(run)
        if runs and not chosen:
            cheapest = min(runs, key=lambda run: run.shadow.lag)
            if self._probing_seconds < draft.of(cheapest.shadow.lag) + cost:
                return []
            chosen = [cheapest]
        self._probing_seconds = 0
        return chosen

    def _catch_up(self, runs: list[_Run]) -> list[_Run]:
        """Those that can guess now. A long prompt is read over several steps, so none stalls."""
        budget, ready = self.draft.limits.step_tokens, []
        for run in sorted(runs, key=lambda run: run.shadow.lag):
            if run.shadow.lag > budget:
                if budget:
                    self.draft.read(run.shadow, budget)
                break
            budget -= run.shadow.lag
            ready.append(run)
        return ready

    def _extend(self, runs: list[_Run], batch: int) -> None:
        # How many tokens the model's step feeds, how many it should yield, and the draft's time.
        fed, expected, drafting, step_cost = batch, float(batch), 0.0, self._model_cost.of
        while runs:
            found = self.draft.guess({run.shadow: run.hints for run in runs})
            drafting += self._draft_cost.of(len(runs))
            going_on = []
            for run in runs:
                run.hints, goes_on = [], False
                for guess in found.get(run.shadow, ()):
                    run.shadow.guesses.append(guess)
                    run.chance *= self._acceptance.given(guess.confidence)
                    is_last = guess.token in run.sequence.request.stop_token_ids
                    rate = expected / (drafting + step_cost(fed))
                    pays = run.chance > rate * (step_cost(fed + 1) - step_cost(fed))
                    if not (goes_on := pays and not is_last):
                        break
                    run.kept, fed, expected = run.kept + 1, fed + 1, expected + run.chance
                if goes_on and run.kept < run.room:
                    going_on.append(run)
            gain = sum(run.chance * run.acceptance for run in going_on)
            rate = expected / (drafting + step_cost(fed))
            runs = going_on if gain > rate * self._cost_of_more(fed, len(going_on)) else []

    def _cost_of_more(self, fed: int, guesses: int) -> float:
        """The seconds of one step of the draft, and of checking the guesses that it gives."""
        checking = self._model_cost.of(fed + guesses) - self._model_cost.of(fed)
        return self._draft_cost.of(guesses) + checking
