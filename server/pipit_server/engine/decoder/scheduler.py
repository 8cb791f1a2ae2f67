"""Decides what each step computes. Prefill and decoding share one budget of tokens."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from pipit_server.engine.decoder.sequence import NO_ROW, Sequence
from pipit_server.engine.decoder.state import StatePool
from pipit_server.engine.decoder.waiting import WaitingLine

# Guesses never make a step larger than this. By then, arithmetic is most of a CPU step's time.
MOST_GUESSING_TOKENS = 16
_NO_GUESSES: list[int] = []
_new = tuple.__new__  # a named tuple's own constructor takes three times as long


class Drafter(Protocol):
    def guess(self, rooms: Mapping[Sequence, int]) -> dict[Sequence, list[int]]:
        """Is given every running sequence, with how many of its next tokens may be guessed.

        Returns guesses for any of them. The step keeps those that are right.
        """

    def remember(self, sequence: Sequence) -> None:
        """The sequence has ended."""

    def forget(self, model: int) -> None:
        """The model has been unloaded."""


class Chunk(NamedTuple):
    """Feed the tokens from `start` up to `end`, and draw the positions in `draws`."""

    sequence: Sequence
    start: int
    end: int
    draws: range  # each comes from the token before it; empty in the middle of a prompt
    guesses: list[int]  # the last tokens of the chunk, which may be wrong


@dataclass
class Plan:
    chunks: list[Chunk] = field(default_factory=list)
    # The chunks that a runner must look at. Any other is plain decoding: it feeds one token and
    # draws one, and has no new page and no constraint.
    unusual: list[Chunk] = field(default_factory=list)
    admitted: list[Chunk] = field(default_factory=list)  # those whose state rows must be written
    preempted: list[int] = field(default_factory=list)  # the model of each


class Scheduler:
    def __init__(
        self, pool: StatePool, max_running: int, step_tokens: int, drafter: Drafter | None = None
    ) -> None:
        self.pool = pool
        self.waiting = WaitingLine()
        # Oldest first. Only the youngest can be in the middle of its prompt, since the next is
        # admitted only when budget is left over. So no prompt can starve a decoding sequence.
        self.running: list[Sequence] = []
        self._free_rows = list(reversed(range(max_running)))
        self._step_tokens = step_tokens
        self._drafter = drafter
        self._early_guesses: dict[Sequence, list[int]] | None = None

    def add(self, sequence: Sequence) -> None:
        self.waiting.append(sequence)

    def remove(self, sequence: Sequence) -> None:
        """Safe with a step in flight, because whoever gets its pages next runs after that step."""
        sequence.is_over = True
        if sequence.row == NO_ROW:
            self.waiting.remove(sequence)
        else:
            self._stop_running(sequence)
        if self._drafter:
            self._drafter.remember(sequence)

    def guess_early(self) -> dict[Sequence, list[int]]:
        """The next plan's guesses, also for sequences whose constraints have yet to make masks.

        Such a constraint takes the guesses that it allows as its `forced` tokens.
        """
        if self._early_guesses is None:
            self._early_guesses = self._ask_drafter(before_masks=True)
        return self._early_guesses

    def plan(self) -> Plan:
        """The sequences advance as if the plan had already run, so the caller must run it."""
        plan, budget, index = Plan(), self._step_tokens, 0
        running, add = self.running, plan.chunks.append
        guessed, self._early_guesses = self._early_guesses, None
        if guessed is None:
            guessed = self._ask_drafter(before_masks=False)
        while index < len(running) and budget > 0:
            sequence = running[index]
            # Plain decoding is written out here, since on a GPU this loop sees hundreds of streams.
            if (end := sequence.next_draw) <= sequence.prepared_length and sequence not in guessed:
                sequence.computed, sequence.next_draw = end, end + 1
                add(_new(Chunk, (sequence, end - 1, end, range(end, end + 1), _NO_GUESSES)))
                index += 1
                budget -= 1
                continue
            if sequence.needs_long_rope:
                self._preempt(sequence, plan)
                continue
            index += 1
            count = min(sequence.uncomputed, budget)
            if count and self._make_room(sequence, count, plan):
                spare = budget - count - (len(self.running) - index)
                guesses = self._fit(sequence, count, guessed.get(sequence, _NO_GUESSES), spare)
                self._schedule(sequence, count, guesses, plan)
                budget -= count + len(guesses)
        # After a preemption memory is short, and the victim may still have a token in flight.
        while self.waiting and self._free_rows and budget > 0 and not plan.preempted:
            sequence = self.waiting.next(self.running)
            sequence.switch_to_long_rope_if_due()
            if not sequence.uncomputed or not self.pool.admit(sequence, spare=len(self.running)):
                break
            sequence.row = self._free_rows.pop()
            self.waiting.remove(sequence)
            self.running.append(sequence)
            count = min(sequence.uncomputed, budget)
            forced = self._fit(sequence, count, _NO_GUESSES, budget - count)
            chunk = self._schedule(sequence, count, forced, plan)
            plan.admitted.append(chunk)
            budget -= chunk.end - chunk.start
        return plan

    def _make_room(self, sequence: Sequence, count: int, plan: Plan) -> bool:
        """Preempt the youngest until `count` more tokens fit. False if that took `sequence`."""
        while not self.pool.grow(sequence, sequence.computed + count):
            self._preempt(victim := self.running[-1], plan)
            if victim is sequence:
                return False
        return True

    def _preempt(self, sequence: Sequence, plan: Plan) -> None:
        self._stop_running(sequence)
        self.waiting.put_back(sequence)
        plan.preempted.append(sequence.request.model)

    def _ask_drafter(self, before_masks: bool) -> dict[Sequence, list[int]]:
        running, tokens = self.running, min(MOST_GUESSING_TOKENS, self._step_tokens)
        if self._drafter is None or not 0 < len(running) <= tokens // 2:
            return {}
        rooms = dict.fromkeys(running, 0)
        for sequence in running:
            constraint = sequence.constraint
            takes_guesses = not constraint or (before_masks and not constraint.is_ready)
            is_decoding = sequence.computed + 1 == sequence.next_draw == len(sequence.tokens)
            if takes_guesses and is_decoding:
                # An equal share, or one sure reply would make every step long for the others.
                rooms[sequence] = self._room_to_guess(sequence, tokens // len(running) - 1)
        return self._drafter.guess(rooms)

    def _room_to_guess(self, sequence: Sequence, budget: int) -> int:
        left = sequence.steady_length - len(sequence.tokens)
        return max(min(budget, left, self.pool.most_guesses), 0)

    def _fit(self, sequence: Sequence, count: int, guesses: list[int], budget: int) -> list[int]:
        """The guesses or forced tokens that can follow `count` tokens without preempting anyone."""
        if sequence.constraint:
            guesses = sequence.constraint.forced
        guesses = guesses[: self._room_to_guess(sequence, budget)]
        if not guesses or count < sequence.uncomputed:
            return _NO_GUESSES
        return guesses if self.pool.grow(sequence, len(sequence.tokens) + len(guesses)) else []

    def _schedule(self, sequence: Sequence, count: int, guesses: list[int], plan: Plan) -> Chunk:
        start, end = sequence.computed, sequence.computed + count + len(guesses)
        chunk = Chunk(sequence, start, end, range(sequence.next_draw, end + 1), guesses)
        sequence.computed, sequence.next_draw = end, max(sequence.next_draw, end + 1)
        prepared = self.pool.advance(sequence)
        if end >= len(sequence.tokens) and not sequence.constraint:
            sequence.prepared_length = min(prepared, sequence.steady_length)
        plan.chunks.append(chunk)
        plan.unusual.append(chunk)
        return chunk

    def _stop_running(self, sequence: Sequence) -> None:
        self.running.remove(sequence)
        self.pool.release(sequence)
        self._free_rows.append(sequence.row)
        sequence.row, sequence.prepared_length = NO_ROW, 0
