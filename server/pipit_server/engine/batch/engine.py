"""Batches the requests of a model that answers in one pass, and runs a batch in short steps."""

import time
from bisect import bisect_right
from collections.abc import Generator, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np
import torch

from pipit_server.engine.batch.messages import BatchReport, BatchRequest, Floats

# A step gives way after this long, so that token streams go on beside a heavy network.
_STEP_SECONDS = 0.005
_SMALL_SHARE = 8  # a request is small if a batch has room for so many like it


class Network(Protocol):
    def weigh(self, items: Any) -> Sequence[int]:
        """The room that the first n items take, for each n from 0 to all of them."""

    def run(self, parts: list[Any]) -> Generator[None, None, torch.Tensor]:
        """Pauses between its stages, and returns a row of outputs for each item."""


@dataclass
class _Pending:
    request: BatchRequest
    weights: Sequence[int]
    batched: int = 0  # items that have gone into a batch
    outputs: list[Floats] = field(default_factory=list)
    is_aborted: bool = False


@dataclass
class _Lane:
    # By caller and then by id, both in the order of their turns.
    waiting: dict[str, dict[int, _Pending]] = field(default_factory=dict)
    shares: list[tuple[_Pending, int]] = field(default_factory=list)  # whose items run, how many
    stages: Generator[None, None, torch.Tensor] | None = None

    def queue(self, own: _Pending) -> None:
        self.waiting.setdefault(own.request.caller, {})[own.request.id] = own

    def remove(self, own: _Pending, *, had_its_turn: bool) -> None:
        caller = own.request.caller
        del self.waiting[caller][own.request.id]
        if not self.waiting[caller]:
            del self.waiting[caller]
        elif had_its_turn:
            self.waiting[caller] = self.waiting.pop(caller)


class BatchEngine:
    """A batch is whatever has arrived, so an idle server adds no wait.

    Small requests have batches of their own, whose steps alternate with those of the large ones.
    """

    def __init__(self, network: Network, max_running: int, room: int) -> None:
        self._network, self._max_running, self._room = network, max_running, room
        self._small, self._large = self._turns = [_Lane(), _Lane()]
        self._pending: dict[int, tuple[_Lane, _Pending]] = {}

    @property
    def has_work(self) -> bool:
        return any(lane.waiting or lane.stages for lane in self._turns)

    @property
    def _running(self) -> int:
        return len(self._small.shares) + len(self._large.shares)

    def add(self, request: BatchRequest) -> None:
        own = _Pending(request, self._network.weigh(request.inputs))
        lane = self._small if own.weights[-1] * _SMALL_SHARE <= self._room else self._large
        self._pending[request.id] = lane, own
        lane.queue(own)

    def abort(self, request_id: int) -> None:
        if request_id not in self._pending:
            return
        lane, own = self._pending.pop(request_id)
        own.is_aborted = True
        if request_id in lane.waiting.get(own.request.caller, ()):
            lane.remove(own, had_its_turn=False)
        elif all(sharer.is_aborted for sharer, _ in lane.shares):
            lane.shares, lane.stages = [], None

    @torch.inference_mode()
    def step(self) -> BatchReport | None:
        """None in the middle of a batch, so that the front end is not woken for nothing."""
        now, has_room = time.monotonic(), self._running < self._max_running
        lane = next((own for own in self._turns if own.stages or (own.waiting and has_room)), None)
        if lane is None:
            return BatchReport([], now, [], 0, 0)
        self._turns.sort(key=lambda own: own is lane)
        started, size, results = [], 0, []
        if not (stages := lane.stages):
            lane.stages = stages = self._form_batch(lane)
            started = [own.request.id for own, count in lane.shares if own.batched == count]
            size = sum(count for _, count in lane.shares)
        try:
            next(stages)
            while time.monotonic() < now + _STEP_SECONDS:
                next(stages)
        except StopIteration as finish:
            results = self._share_out(lane, finish.value.cpu().numpy())
        if lane.stages and not size:
            return None
        return BatchReport(started, now, results, size, self._running)

    def _form_batch(self, lane: _Lane) -> Generator[None, None, torch.Tensor]:
        parts: list[Any] = []
        room = self._room
        while lane.waiting and self._running < self._max_running:
            own = next(iter(next(iter(lane.waiting.values())).values()))
            first, taken = own.batched, own.weights[own.batched]
            end = bisect_right(own.weights, taken + room) - 1
            if end <= first and parts:
                break
            own.batched = end = max(end, first + 1)  # an item larger than the room goes alone
            room -= own.weights[end] - taken
            lane.remove(own, had_its_turn=True)
            lane.shares.append((own, end - first))
            parts.append(own.request.inputs[first:end])
        return self._network.run(parts)

    def _share_out(self, lane: _Lane, outputs: Floats) -> list[tuple[int, Floats]]:
        results = []
        for own, count in lane.shares:
            own.outputs.append(outputs[:count])
            outputs = outputs[count:]
            if own.is_aborted:
                continue
            if own.batched == len(own.request.inputs):
                results.append((own.request.id, np.concatenate(own.outputs)))
                del self._pending[own.request.id]
            else:  # to the back, so that a large request does not hold up the others
                lane.queue(own)
        lane.shares, lane.stages = [], None
        return results
