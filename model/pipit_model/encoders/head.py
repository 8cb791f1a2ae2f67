"""From the states of sequences to a row of outputs for each sequence, or for each token."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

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
from pipit_model.kernels.interface import Kernels


class OutputHead:
    def __init__(self, layout: HeadLayout, kernels: Kernels[Any]) -> None:
        self._modes = layout.pooling
        self._steps = [_load(step, kernels) for step in layout.steps]

    def __call__(self, states: Tensor, firsts: Ints, ends: Ints, starts: Ints) -> Tensor:
        """Sequence b starts at starts[b], and states firsts[b] to ends[b] are pooled."""
        x = states.float()
        if self._modes:
            x = torch.cat([_pool(mode, x, firsts, ends, starts) for mode in self._modes], 1)
        for step in self._steps:
            x = step(x).float()
        return x


def _pool(mode: PoolingMode, states: Tensor, firsts: Ints, ends: Ints, starts: Ints) -> Tensor:
    placed = partial(torch.as_tensor, device=states.device)
    if mode in ("cls", "lasttoken"):
        return states.index_select(0, placed(firsts if mode == "cls" else ends - 1))
    counts = ends - firsts
    offsets = counts.cumsum() - counts
    tokens = np.arange(counts.sum()) + (firsts - offsets).repeat(counts)
    totals = np.sqrt(counts) if mode == "mean_sqrt_len_tokens" else counts
    if mode == "weightedmean":
        weights = tokens + 1 - starts.repeat(counts)
        states = states[placed(tokens)] * placed(weights.astype(np.float32))[:, None]
        tokens, totals = np.arange(len(tokens)), np.add.reduceat(weights, offsets)
    # A bag adds its rows in their order, so its sum does not depend on the other bags.
    reduction = "max" if mode == "max" else "sum"
    pooled = functional.embedding_bag(placed(tokens), states, placed(offsets), mode=reduction)
    return pooled if mode == "max" else pooled / placed(totals.astype(np.float32))[:, None]


def _load(step: Step, kernels: Kernels[Any]) -> Callable[[Tensor], Tensor]:
    if isinstance(step, LayerNormStep):
        norm = load_norm(kernels, step.scale, "layer", step.epsilon)
        return lambda x: kernels.norm(x, norm)
    if isinstance(step, LogitScore):
        return _load_logit_score(step)
    if not isinstance(step, Dense):
        return lambda x: functional.normalize(x.double())
    matrix = kernels.pack(*step.matrix.read())
    shortcut = kernels.pack(*step.shortcut.read()) if step.shortcut else None

    def dense(x: Tensor) -> Tensor:
        added = kernels.linear(x, shortcut) if shortcut else x if step.adds_input else None
        return kernels.linear(x, matrix, activation=step.activation, residual=added)

    return dense


def _load_logit_score(step: LogitScore) -> Callable[[Tensor], Tensor]:
    """In float64, since the score is a small difference of two large logits."""
    stored = [row.read() for row in step.rows]
    weights = np.array([weight[0].tolist() for weight, _ in stored])  # [rows, width]
    biases = np.array([0 if bias is None else bias.item() for _, bias in stored])

    def score(x: Tensor) -> Tensor:
        # Not a matrix product, whose order of sums would depend on the batch.
        logits = ((x.cpu().numpy()[:, None] * weights).sum(axis=2) + biases) * step.scale
        if step.cap:
            logits = step.cap * np.tanh(logits / step.cap)
        return torch.from_numpy(np.subtract.reduce(logits, axis=1, keepdims=True))

    return score
