"""A `CudaQueue` on the CPU that is as unforgiving as a GPU.

A capture records calls with their arguments, and a replay repeats those without the Python that
made them. Copies from and to the host, and replays, happen as late as the queue's order allows.
"""

from collections import deque
from dataclasses import fields, is_dataclass
from functools import partial

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from pipit_model.decoders.decoder import Decoder
from pipit_server.engine.runners.graphs import GraphRunner
from tests.support.padding import attend_without_padding

_KERNELS = ("embed", "linear", "norm", "rotate_and_store", "attention", "draw")
_KERNELS += ("scale", "rotate_queries")
_GARBAGE = 0x7F7F7F7F


class SimulatedQueue:
    def __init__(self, decoder):
        self.replays = []  # the layout of each graph that was launched
        self._queued, self._done = deque(), 0
        self._tape = None
        decoder.kernels.queue = self

    def host_buffer(self, words):
        return torch.full((words,), _GARBAGE, dtype=torch.int32)

    def copy(self, target, source):
        self._queued.append(lambda: target.copy_(source))

    def mark(self):
        end = self._done + len(self._queued)
        return lambda: self.drain(end - self._done)

    def capture(self, work):
        self.drain()
        tape = self._tape = []
        with _Recorder(tape):
            work()
        self._tape = None

        def replay():
            self.replays.append(*work.args)
            self._queued.append(lambda: _play(tape))

        return replay

    @property
    def backlog(self):
        return len(self._queued)

    def drain(self, count=None):
        for _ in range(len(self._queued) if count is None else count):
            self._queued.popleft()()
            self._done += 1

    def call(self, kernel, *arguments, **keywords):
        with _disable_current_modes():
            result = kernel(*arguments, **keywords)
        if self._tape is not None:
            self._tape.append((kernel, arguments, keywords, result))
        return result


class SimulatedRunner(GraphRunner):
    """On the CPU, work outside the queue runs at once. So what was queued must run before it."""

    def __init__(self, decoder, limits):
        self.queue = SimulatedQueue(decoder)
        super().__init__(decoder, limits, decoder.spec.vocab_size, self.queue)

    def _write_state(self, plan):
        if plan.admitted or (self._windows and plan.unusual):
            self.queue.drain()
        super()._write_state(plan)

    def _compute(self, *arguments):
        self.queue.drain()
        return super()._compute(*arguments)

    def _run_layout(self, layout):
        self.queue.drain()
        super()._run_layout(layout)


def watched_decoder(checkpoint, kernels):
    """A decoder whose calls of kernels a `SimulatedQueue` can record."""
    return Decoder(checkpoint.spec, checkpoint.layout, _Watched(kernels))


class _Watched:
    def __init__(self, kernels):
        self._kernels, self.queue = kernels, None

    def __getattr__(self, name):
        found = getattr(self._kernels, name)
        if name not in _KERNELS or not self.queue:
            return found
        if name == "attention" and self._kernels.name != "triton":
            found = partial(attend_without_padding, found)
        return lambda *arguments, **keywords: self.queue.call(found, *arguments, **keywords)


class _Recorder(TorchDispatchMode):
    def __init__(self, tape):
        super().__init__()
        self._tape = tape

    def __torch_dispatch__(self, operation, types, arguments=(), keywords=None):
        assert operation is not torch.ops.aten._local_scalar_dense.default, "a capture read a value"
        result = operation(*arguments, **(keywords or {}))
        if not operation.is_view:
            self._tape.append((operation, arguments, keywords or {}, result))
        return result


def _play(tape):
    for function, arguments, keywords, result in tape:
        fresh = function(*arguments, **keywords)
        for kept, new in zip(_tensors(result), _tensors(fresh), strict=True):
            kept.copy_(new)


def _tensors(result):
    return [getattr(result, f.name) for f in fields(result)] if is_dataclass(result) else [result]
