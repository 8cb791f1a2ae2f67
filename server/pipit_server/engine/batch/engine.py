"""Batches the requests of a model that answers in one pass, and runs a batch in short steps."""

import time
from bisect import bisect_right
from collections.abc import Callable, Generator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np

from pipit_server.engine.batch.messages import BatchReport, BatchRequest, Floats

# A step gives way after this long, so that token streams go on beside a heavy network.
_STEP_SECONDS = 0.005
_SMALL_SHARE = 8  # a request is small if this many like it fit in a batch


class Network(Protocol):
    def weigh(self, items: Any) -> Sequence[int]:
        """The room that the first n items take, for each n from 0 to all of them."""

    def run(self, parts: list[Any]) -> Generator[None, None, Floats]:
        """Pauses between its stages, and returns the rows of outputs, in the items' order."""


@dataclass
class _QueuedRequest:
    request: BatchRequest
    weights: Sequence[int]
    batched: int = 0  # items that have gone into a batch
    outputs: list[Floats] = field(default_factory=list)
    is_aborted: bool = False


@dataclass
class _BatchLane:
    # By caller and then by id, both in the order of their turns.
    waiting: dict[str, dict[int, _QueuedRequest]] = field(default_factory=dict)
    # The requests in the running batch, each with its number of output rows there.
    shares: list[tuple[_QueuedRequest, int]] = field(default_factory=list)
    stages: Generator[None, None, Floats] | None = None

    def queue(self, job: _QueuedRequest) -> None:
        self.waiting.setdefault(job.request.caller, {})[job.request.id] = job

    def remove(self, job: _QueuedRequest, *, had_its_turn: bool) -> None:
        caller = job.request.caller
        del self.waiting[caller][job.request.id]
        if not self.waiting[caller]:
            del self.waiting[caller]
        elif had_its_turn:
            self.waiting[caller] = self.waiting.pop(caller)


class BatchEngine:
    """A batch is whatever has arrived, so an idle server adds no wait.

    Small requests have separate batches, whose steps alternate with those of the large ones.
    """

    def __init__(
        self,
        network: Network,
        max_running: int,
        room: int,
        count_rows: Callable[[Any], int] = len,
        computing: Callable[[], AbstractContextManager[object]] = nullcontext,
    ) -> None:
        """`count_rows` says how many rows of outputs the network gives for some items."""
        self._count_rows, self._computing = count_rows, computing
        self._network, self._max_running, self._room = network, max_running, room
        self._small, self._large = self._turns = [_BatchLane(), _BatchLane()]
        self._pending: dict[int, tuple[_BatchLane, _QueuedRequest]] = {}
        self._model = 0

    def join(self, model: int, recipe: object) -> None:
        self._model = model

    def leave(self, model: int) -> None:
        """Its one model takes the whole engine with it."""

    @property
    def has_work(self) -> bool:
        return any(lane.waiting or lane.stages for lane in self._turns)

    @property
    def _running(self) -> int:
        return len(self._small.shares) + len(self._large.shares)

    def add(self, request: BatchRequest) -> None:
        job = _QueuedRequest(request, self._network.weigh(request.inputs))
        lane = self._small if job.weights[-1] * _SMALL_SHARE <= self._room else self._large
        self._pending[request.id] = lane, job
        lane.queue(job)

    def abort(self, request_id: int) -> None:
        if request_id not in self._pending:
            return
        lane, job = self._pending.pop(request_id)
        job.is_aborted = True
        if request_id in lane.waiting.get(job.request.caller, ()):
            lane.remove(job, had_its_turn=False)
        elif all(sharer.is_aborted for sharer, _ in lane.shares):
            lane.shares, lane.stages = [], None

    def step(self) -> dict[int, BatchReport]:
        """Empty in the middle of a batch, so that the front end is not woken for nothing."""
        now, has_room = time.monotonic(), self._running < self._max_running
        lane = next((x for x in self._turns if x.stages or (x.waiting and has_room)), None)
        if lane is None:
            return {self._model: BatchReport([], now, [], 0, 0)}
        self._turns.sort(key=lambda other: other is lane)
        started, size, results = [], 0, []
        if not (stages := lane.stages):
            parts = self._form_batch(lane)
            lane.stages = stages = self._network.run(parts)
            started = [job.request.id for job, _ in lane.shares if not job.outputs]
            size = sum(map(len, parts))
        try:
            with self._computing():
                next(stages)
                while time.monotonic() < now + _STEP_SECONDS:
                    next(stages)
        except StopIteration as finish:
            results = self._share_out(lane, finish.value)
        if lane.stages and not size:
            return {}
        return {self._model: BatchReport(started, now, results, size, self._running)}

    def _form_batch(self, lane: _BatchLane) -> list[Any]:
        parts: list[Any] = []
        room = self._room
        while lane.waiting and self._running < self._max_running:
            job = next(iter(next(iter(lane.waiting.values())).values()))
            first, taken = job.batched, job.weights[job.batched]
            end = bisect_right(job.weights, taken + room) - 1
            if end <= first and parts:
                break
            job.batched = end = max(end, first + 1)  # an item larger than the room goes alone
            room -= job.weights[end] - taken
            lane.remove(job, had_its_turn=True)
            parts.append(job.request.inputs[first:end])
            lane.shares.append((job, self._count_rows(parts[-1])))
        return parts

    def _share_out(self, lane: _BatchLane, outputs: Floats) -> list[tuple[int, Floats]]:
        results = []
        for job, count in lane.shares:
            job.outputs.append(outputs[:count])
            outputs = outputs[count:]
            if job.is_aborted:
                continue
            if job.batched == len(job.request.inputs):
                results.append((job.request.id, np.concatenate(job.outputs)))
                del self._pending[job.request.id]
            else:  # to the back, so that a large request does not hold up the others
                lane.queue(job)
        lane.shares, lane.stages = [], None
        return results
