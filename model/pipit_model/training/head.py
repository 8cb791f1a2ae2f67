"""Fits a linear head on fixed features: logistic regression, with a penalty on the weights."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from pipit_model.training.dataset import Confusion, Examples
from pipit_model.training.modules import weighted_loss
from pipit_model.training.recipe import TrainingError

_PENALTIES = (1e-2, 1e-3, 1e-4, 1e-5, 1e-6)  # for features whose length is about 1
_MOST_ITERATIONS = 100


@dataclass(frozen=True)
class FittedHead:
    weight: Tensor  # [labels, width]
    bias: Tensor  # [labels]
    confusion: Confusion


def fit_head(features: Tensor, examples: Examples, *, balance: bool = False) -> FittedHead:
    """The validation part chooses the penalty. Then the head is fitted to all the examples."""
    if not features.isfinite().all():
        raise TrainingError("the pretrained model gives NaN or infinity for this data")
    centre = features.mean(0)
    scale = float((features - centre).square().sum(1).mean().sqrt()) or 1.0
    x = functional.pad((features - centre) / scale, (0, 1), value=1)  # [N, width + 1]
    targets, seen, held = torch.from_numpy(examples.targets), examples.training, examples.validation
    class_weights = torch.from_numpy(examples.class_weights(balance))
    fitted = torch.zeros(len(examples.labels), x.shape[1])
    best = float("inf"), _PENALTIES[0], fitted
    for penalty in _PENALTIES:
        fitted = _fit(x[seen], targets[seen], class_weights, penalty, fitted)
        loss = float(weighted_loss(x[held] @ fitted.T, targets[held], class_weights))
        if loss > best[0] - 0.002:  # a weaker penalty must earn its place
            break
        best = loss, penalty, fitted
    _, penalty, fitted = best
    confusion = examples.confusion((x[held] @ fitted.T).argmax(1).numpy())
    fitted = _fit(x, targets, class_weights, penalty, fitted)
    weight = fitted[:, :-1] / scale
    return FittedHead(weight, fitted[:, -1] - weight @ centre, confusion)


def _fit(
    x: Tensor, targets: Tensor, class_weights: Tensor, penalty: float, start: Tensor
) -> Tensor:
    weights = start.clone().requires_grad_()
    optimizer = torch.optim.LBFGS(
        [weights], max_iter=_MOST_ITERATIONS, history_size=10, line_search_fn="strong_wolfe"
    )

    def evaluate() -> Tensor:
        optimizer.zero_grad()
        loss = weighted_loss(x @ weights.T, targets, class_weights)
        loss = loss + penalty / 2 * weights[:, :-1].square().sum()
        loss.backward()
        return loss

    optimizer.step(evaluate)
    return weights.detach()
