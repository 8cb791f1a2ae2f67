"""Batches a classifier's requests, and runs each batch a few stages at a time."""

import math
import time
from collections import deque
from dataclasses import dataclass, field

import numpy as np
import torch
from numpy.typing import NDArray

from pipit_model.checkpoint.errors import CheckpointError
from pipit_model.classifiers.network import Classifier, Stage, load_classifier
from pipit_model.kernels.selection import DTYPES, choose_device
from pipit_server.engine.batch.messages import ClassifierRecipe, ClassifierReport, ClassifierRequest
from pipit_server.engine.facts import Facts

# A step gives way after this long, so that token streams go on beside a heavy network.
_STEP_SECONDS = 0.005
# Input values in one batch: on the CPU, four pictures of 224 by 224.
_BATCH_VALUES = {"cpu": 4 * 3 * 224 * 224, "cuda": 64 * 3 * 224 * 224}
_MOST_ITEMS = 1024


@dataclass
class _Pending:
    request: ClassifierRequest
    batched: int = 0  # items that have gone into a batch
    logits: list[NDArray[np.float32]] = field(default_factory=list)


@dataclass
class _Batch:
    shares: list[tuple[_Pending, int]]  # whose items, and how many
    x: torch.Tensor
    stages: deque[Stage]


class ClassifierEngine:
    """A batch is whatever has arrived, so an idle server adds no wait."""

    def __init__(self, classifier: Classifier, max_running: int, batch_items: int) -> None:
        self._classifier = classifier
        self._max_running, self._batch_items = max_running, batch_items
        # By caller and then by id, both in the order of their turns.
        self._waiting: dict[str, dict[int, _Pending]] = {}
        self._batch: _Batch | None = None
        self._aborted: set[int] = set()  # since the batch was formed

    @property
    def has_work(self) -> bool:
        return bool(self._waiting or self._batch)

    def add(self, request: ClassifierRequest) -> None:
        self._queue(_Pending(request))

    def abort(self, request_id: int) -> None:
        for caller, line in self._waiting.items():
            if line.pop(request_id, None):
                if not line:
                    del self._waiting[caller]
                return
        if self._batch:
            self._aborted.add(request_id)

    @torch.inference_mode()
    def step(self) -> ClassifierReport:
        started, size = [], 0
        if self._batch is None and self._waiting:
            self._batch = self._form_batch()
            started = [own.request.id for own, count in self._batch.shares if own.batched == count]
            size = len(self._batch.x)
        now, results = time.monotonic(), []
        while (batch := self._batch) and time.monotonic() < now + _STEP_SECONDS:
            batch.x = batch.stages.popleft()(batch.x)
            if not batch.stages:
                results, self._batch = self._share_out(batch), None
        running = len(self._batch.shares) if self._batch else 0
        return ClassifierReport(started, now, results, size, running)

    def _queue(self, own: _Pending) -> None:
        self._waiting.setdefault(own.request.caller, {})[own.request.id] = own

    def _take_next(self) -> _Pending:
        caller = next(iter(self._waiting))
        line = self._waiting.pop(caller)
        own = line.pop(next(iter(line)))
        if line:
            self._waiting[caller] = line
        return own

    def _form_batch(self) -> _Batch:
        shares: list[tuple[_Pending, int]] = []
        parts, room = [], self._batch_items
        while self._waiting and room and len(shares) < self._max_running:
            own = self._take_next()
            part = own.request.inputs[own.batched : own.batched + room]
            own.batched += len(part)
            room -= len(part)
            shares.append((own, len(part)))
            parts.append(part)
        self._aborted.clear()
        x = torch.from_numpy(np.concatenate(parts))
        return _Batch(shares, x, deque(self._classifier.stages))

    def _share_out(self, batch: _Batch) -> list[tuple[int, NDArray[np.float32]]]:
        logits, results = batch.x.cpu().numpy(), []
        for own, count in batch.shares:
            own.logits.append(logits[:count])
            logits = logits[count:]
            if own.request.id in self._aborted:
                continue
            if own.batched == len(own.request.inputs):
                results.append((own.request.id, np.concatenate(own.logits)))
            else:  # to the back, so that a large request does not hold up the small ones
                self._queue(own)
        return results


def load(recipe: ClassifierRecipe, wake: object = None) -> tuple[ClassifierEngine, Facts]:
    if recipe.dtype not in DTYPES:
        raise CheckpointError(f"a classifier runs in {', '.join(DTYPES)}, not in {recipe.dtype}")
    device = choose_device(recipe.device)
    if device.type == "cuda":
        torch.backends.cudnn.allow_tf32 = False  # float32 is to mean float32
    classifier = load_classifier(recipe.checkpoint, device, DTYPES[recipe.dtype])
    items = _BATCH_VALUES[device.type] // math.prod(recipe.checkpoint.input.shape)
    engine = ClassifierEngine(classifier, recipe.max_running, min(max(items, 1), _MOST_ITEMS))
    return engine, Facts(device.type, recipe.dtype, recipe.max_running)
