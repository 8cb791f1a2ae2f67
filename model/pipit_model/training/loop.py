"""Adam with a decaying learning rate, stopped early by the validation loss."""

import copy
import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn
from tqdm import tqdm

from pipit_model.training.dataset import Confusion, Dataset, Indices
from pipit_model.training.modules import untrained_module, weighted_loss
from pipit_model.training.recipe import Recipe, TrainingError

_VALIDATION_BATCH = 256


@dataclass(frozen=True)
class Trained:
    module: nn.Module  # as it was after the best epoch
    losses: list[float]  # on the validation part, after each epoch
    best_epoch: int  # from 1
    confusion: Confusion


@torch.random.fork_rng(devices=[])
def train(data: Dataset, recipe: Recipe, *, progress: bool = False) -> Trained:
    """The same data, recipe and thread count give the same weights on one machine."""
    torch.default_generator.manual_seed(recipe.seed)
    module = untrained_module(recipe, data)
    steps = math.ceil(len(data.training) / recipe.batch_size)
    optimizer = torch.optim.Adam(module.parameters(), recipe.learning_rate, fused=True)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, recipe.epochs * steps)
    shuffler = np.random.default_rng(recipe.seed)
    answers = torch.from_numpy(data.targets[data.validation])
    class_weights = torch.from_numpy(data.class_weights(recipe.balance))
    losses: list[float] = []
    best_loss, best_epoch, best_state = math.inf, 0, module.state_dict()
    total = recipe.epochs * steps
    with tqdm(desc="training", total=total, unit="step", disable=not progress) as bar:
        for epoch in range(1, recipe.epochs + 1):
            module.train()
            # Batches of even size, since a last one of a single item would upset batch norm.
            for batch in np.array_split(shuffler.permutation(data.training), steps):
                optimizer.zero_grad()
                targets = torch.from_numpy(data.targets[batch])
                weighted_loss(_logits(module, data, batch), targets, class_weights).backward()
                optimizer.step()
                schedule.step()
                bar.update()
            logits = _validation_logits(module, data)
            loss = float(weighted_loss(logits, answers, class_weights))
            if not math.isfinite(loss):
                raise TrainingError(f"the loss is {loss} in epoch {epoch}: lower the learning rate")
            losses.append(loss)
            accuracy = float((logits.argmax(1) == answers).float().mean())
            bar.set_postfix_str(f"epoch {epoch}, validation {accuracy:.1%}", refresh=False)
            if loss < best_loss:
                best_loss, best_epoch, best_state = loss, epoch, copy.deepcopy(module.state_dict())
            elif epoch - best_epoch >= recipe.patience:
                break
    module.load_state_dict(best_state)
    predicted = _validation_logits(module, data).argmax(1).numpy()
    return Trained(module, losses, best_epoch, data.confusion(predicted))


def _logits(module: nn.Module, data: Dataset, indices: Indices) -> Tensor:
    logits: Tensor = module(torch.from_numpy(data.batch(indices)))
    return logits


def _validation_logits(module: nn.Module, data: Dataset) -> Tensor:
    module.eval()
    batches = np.array_split(data.validation, math.ceil(len(data.validation) / _VALIDATION_BATCH))
    with torch.no_grad():
        return torch.cat([_logits(module, data, batch) for batch in batches])
