"""Decides, step by step, for which sequences the draft model guesses and how far."""

from typing import NamedTuple

from pipit_server.engine.decoder.scheduler import MOST_GUESSING_TOKENS
from pipit_server.engine.drafting.chains import Chain, choose
from pipit_server.engine.drafting.draft_model import DraftModel, Shadow
from pipit_server.engine.drafting.estimates import StepCost

# While the draft does not pay, it gets this share of the time to find out whether it would again.
_PROBING_SHARE = 0.01
_CONFIDENCE_BANDS = 10


class _Run(NamedTuple):
    chain: Chain
    shadow: Shadow

    @property
    def gain(self) -> float:
        """The tokens that one more guess of the draft should add."""
        return self.chain.chance * self.shadow.acceptance


class DraftSteps:
    """The two costs are measured by the runners of the model and of the draft."""

    def __init__(self, draft: DraftModel, model_cost: StepCost, draft_cost: StepCost) -> None:
        self.draft, self._model_cost, self._draft_cost = draft, model_cost, draft_cost
        self._probing_seconds = 0.0

    def extend(self, chains: list[Chain]) -> float:
        """The draft goes on from wherever looking up is unsure. Returns its expected seconds."""
        self.draft.follow([chain.sequence for chain in chains])
        # Beside a prompt, a step has no arithmetic to spare.
        if any(chain.sequence.uncomputed > 1 for chain in chains):
            return 0
        self._probing_seconds += _PROBING_SHARE * self._model_cost.of(len(chains))
        runs = [
            _Run(chain, shadow)
            for chain in chains
            if chain.room and (shadow := self.draft.shadow_of(chain.sequence)) and shadow.lag
        ]
        runs = self._catch_up(self._worth_starting(self._still_open(runs), chains))
        seconds = 0.0
        while runs:
            drawn = self.draft.draw({run.shadow: run.chain.tokens for run in runs})
            seconds += self._draft_cost.of(len(runs))
            runs = [run for run in runs if run.shadow in drawn]
            for chain, shadow in runs:
                token, confidence = drawn[shadow]
                band = min(int(confidence * _CONFIDENCE_BANDS), _CONFIDENCE_BANDS - 1)
                prior = (band + 1) / _CONFIDENCE_BANDS
                chain.add_likelier(chain.acceptance.rate(token, ("draft", band), prior))
            runs = self._still_open(runs)
            rate = choose(chains, self._model_cost, seconds).tokens_per_second
            if sum(run.gain for run in runs) <= rate * self._cost_of_more(chains, len(runs)):
                break
        return seconds

    def _still_open(self, runs: list[_Run]) -> list[_Run]:
        """First adds the guesses by look-up that are well ahead of the draft's usual chance."""
        for chain, shadow in runs:
            chain.look_up(least_chance=(1 + shadow.acceptance) / 2)
        return [
            run
            for run in runs
            if run.chain.is_open and self.draft.can_feed(run.shadow, len(run.chain.tokens))
        ]

    def _worth_starting(self, runs: list[_Run], chains: list[Chain]) -> list[_Run]:
        """Those whose replies should save more than the draft needs to read their text so far."""
        draft, chosen = self._draft_cost, []
        token_seconds = self._model_cost.of(len(chains)) / len(chains)
        cost = self._cost_of_more(chains, len(runs))
        for run in runs:
            saving = run.gain * token_seconds - cost / len(runs)
            # Most replies end well before their limit.
            steps_left = (run.shadow.max_length - len(run.shadow.tokens)) / 2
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

    def _cost_of_more(self, chains: list[Chain], guesses: int) -> float:
        """The seconds of one step of the draft, and of checking the guesses that it gives."""
        fed = sum(1 + len(chain.tokens) for chain in chains)
        if fed + guesses > MOST_GUESSING_TOKENS:
            return float("inf")
        checking = self._model_cost.of(fed + guesses) - self._model_cost.of(fed)
        return self._draft_cost.of(guesses) + checking
