"""From a network's raw outputs to a score for each label, and the winner."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True)
class LabelScores:
    probabilities: NDArray[np.float64]  # [N, labels]
    winners: NDArray[np.intp]  # [N]; under a threshold other than 0.5, not always the likeliest
    finite: NDArray[np.bool_]  # [N]; false where the network overflowed, and the row means nothing

    def __getitem__(self, rows: slice) -> "LabelScores":
        return LabelScores(self.probabilities[rows], self.winners[rows], self.finite[rows])


def softmax_scores(logits: NDArray[np.float32]) -> LabelScores:
    values, finite = _finite_rows(logits)
    weights = np.exp(values - values.max(axis=1, keepdims=True))
    return LabelScores(weights / weights.sum(axis=1, keepdims=True), values.argmax(axis=1), finite)


def sigmoid_scores(logits: NDArray[np.float32], threshold: float) -> LabelScores:
    """Logits [N, 1] score two labels. The second wins when strictly above the threshold."""
    values, finite = _finite_rows(logits)
    probabilities = np.exp(-np.logaddexp(0, np.hstack([values, -values])))
    # Compared as logits, since the sigmoid of a tiny positive number rounds to 0.5.
    positive = values[:, 0] > math.log(threshold / (1 - threshold))
    return LabelScores(probabilities, positive.astype(np.intp), finite)


def _finite_rows(logits: NDArray[np.float32]) -> tuple[NDArray[np.float64], NDArray[np.bool_]]:
    finite = np.asarray(np.isfinite(logits).all(axis=1))
    if np.count_nonzero(finite) < len(finite):
        logits = np.where(finite[:, None], logits, 0)
    return logits.astype(np.float64), finite
