"""From the states of sequences to a row of outputs for each sequence, or for each token."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pipit_model.checkpoint.weights import load_norm
from pipit_model.encoders.layout import (
    Dense,
    HeadLayout,
    LayerNormStep,
    LogitScore,
    PoolingMode,
    Step,
)
from pipit_model.inputs.texts import Ints
from pipit_model.kernels.arrays import Array
from pipit_model.kernels.interface import Kernels


class OutputHead:
    def __init__(self, layout: HeadLayout, kernels: Kernels[Any]) -> None:
        self._kernels, self._modes = kernels, layout.pooling
        self._steps = [_load(step, kernels) for step in layout.steps]

    def __call__(
        self, states: Array, firsts: Ints, ends: Ints, starts: Ints
    ) -> NDArray[np.float32]:
        """Sequence b starts at starts[b], and states firsts[b] to ends[b] are pooled."""
        kernels = self._kernels
        x = kernels.astype(states, np.float32)
        if pooled := [self._pool(mode, x, firsts, ends, starts) for mode in self._modes]:
            x = pooled[0] if len(pooled) == 1 else kernels.concatenate(pooled, 1)
        for step in self._steps:
            x = kernels.astype(step(x), np.float32)
        return kernels.to_host(x)

    def _pool(
        self, mode: PoolingMode, states: Array, firsts: Ints, ends: Ints, starts: Ints
    ) -> Array:
        kernels, counts = self._kernels, ends - firsts
        if mode in ("cls", "lasttoken"):
            rows = firsts if mode == "cls" else ends - 1
            return kernels.take_rows(states, kernels.from_host(rows))
        if mode == "max":
            return kernels.pool_rows(states, firsts, ends, "max")
        totals = np.sqrt(counts) if mode == "mean_sqrt_len_tokens" else counts
        if mode == "weightedmean":  # a token weighs as much as its place in its text, from 1
            weights = np.arange(1, len(states) + 1) - starts.repeat(ends - starts)
            states = states * kernels.from_host(weights[:, None], np.float32)
            totals = counts * (firsts + ends + 1 - 2 * starts) / 2
        sums = kernels.pool_rows(states, firsts, ends, "sum")
        return sums / kernels.from_host(totals[:, None], np.float32)


def _load(step: Step, kernels: Kernels[Any]) -> Callable[[Array], Array]:
    if isinstance(step, LayerNormStep):
        norm = load_norm(kernels, step.scale, "layer", step.epsilon)
        return lambda x: kernels.norm(x, norm)
    if isinstance(step, LogitScore):
        return _load_logit_score(step, kernels)
    if not isinstance(step, Dense):
        return kernels.normalize_rows
    matrix = kernels.pack(*step.matrix.read())
    shortcut = kernels.pack(*step.shortcut.read()) if step.shortcut else None

    def dense(x: Array) -> Array:
        added = kernels.linear(x, shortcut) if shortcut else x if step.adds_input else None
        return kernels.linear(x, matrix, activation=step.activation, residual=added)

    return dense


def _load_logit_score(step: LogitScore, kernels: Kernels[Any]) -> Callable[[Array], Array]:
    """In float64, since the score is a small difference of two large logits."""
    stored = [row.read() for row in step.rows]
    weights = np.array([weight[0] for weight, _ in stored], np.float64)  # [rows, width]
    biases = np.array([0 if bias is None else bias.item() for _, bias in stored])

    def score(x: Array) -> Array:
        # Not a matrix product, whose order of sums would depend on the batch.
        logits = ((kernels.to_host(x)[:, None] * weights).sum(axis=2) + biases) * step.scale
        if step.cap:
            logits = step.cap * np.tanh(logits / step.cap)
        return kernels.from_host(np.subtract.reduce(logits, axis=1, keepdims=True), np.float32)

    return score
