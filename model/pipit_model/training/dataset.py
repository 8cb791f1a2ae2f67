"""Labelled examples, split into those to learn from and those to validate on."""

from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from pipit_model.classifiers.table_input import TableInput
from pipit_model.inputs.errors import listed
from pipit_model.inputs.pictures import ImageInput
from pipit_model.training.recipe import Recipe, TrainingError

Indices = NDArray[np.intp]
Confusion = NDArray[np.int64]  # counts of the validation part, [true class, predicted class]


@dataclass(frozen=True)
class Examples:
    labels: list[str]
    targets: Indices  # [N]
    training: Indices
    validation: Indices
    notes: list[str]  # what was left out or assumed, for the user to read

    def class_weights(self, balance: bool) -> NDArray[np.float32]:
        """For the loss. To balance is to give each class the same weight in total."""
        sizes = np.bincount(self.targets)
        return (sizes.mean() / sizes if balance else np.ones(len(sizes))).astype(np.float32)

    def confusion(self, predicted: Indices) -> Confusion:
        counts = np.zeros((len(self.labels),) * 2, np.int64)
        np.add.at(counts, (self.targets[self.validation], predicted), 1)
        return counts


@dataclass(frozen=True)
class Dataset(Examples):
    input: TableInput | ImageInput  # fitted to the training part
    items: NDArray[np.float32 | np.uint8]  # encoded rows [N, F], or pixels [N, C, H, W]
    uses: list[tuple[str, str]] = field(default_factory=list)  # of each of a table's columns

    def batch(self, indices: Indices) -> NDArray[np.float32]:
        if isinstance(self.input, ImageInput):
            return self.input.normalize(self.items[indices].astype(np.uint8, copy=False))
        return self.items[indices].astype(np.float32, copy=False)


def natural_order(names: set[str]) -> list[str]:
    """Whole numbers by their value, so that 10 follows 9, and then the rest."""

    def key(name: str) -> tuple[bool, float, str]:
        is_number = name.removeprefix("-").isdecimal()
        return not is_number, float(name) if is_number else 0, name

    return sorted(names, key=key)


def find_originals(contents: Iterable[Hashable]) -> Indices:
    """For each example, the first that has the same content, which may be itself."""
    first: dict[Hashable, int] = {}
    return np.array([first.setdefault(content, at) for at, content in enumerate(contents)], np.intp)


def label_examples(
    names: list[str], originals: Indices, recipe: Recipe, notes: list[str]
) -> Examples:
    labels = natural_order(set(names))
    if len(labels) < 2:
        raise TrainingError(f"training needs at least two classes, and the data has {labels}")
    numbers = {label: number for number, label in enumerate(labels)}
    targets = np.array([numbers[name] for name in names], np.intp)
    return Examples(labels, targets, *split(labels, targets, originals, recipe, notes), notes)


def split(
    labels: list[str], targets: Indices, originals: Indices, recipe: Recipe, notes: list[str]
) -> tuple[Indices, Indices]:
    """Hold out the same share of each class, and always keep one of each to learn from.

    A copy goes where its original goes, or validation would reward learning by heart.
    """
    generator = np.random.default_rng(recipe.seed)
    is_original = originals == np.arange(len(targets))
    held = np.zeros(len(targets), bool)
    for number in range(len(labels)):
        members = generator.permutation(np.flatnonzero(is_original & (targets == number)))
        count = min(max(round(recipe.validation * len(members)), 1), len(members) - 1)
        held[members[:count]] = True
    # A class may have nothing but copies of another's examples.
    unlearnt = ~np.isin(targets, targets[~held[originals]])
    held[originals[unlearnt]] = False
    held = held[originals]
    if not held.any():
        raise TrainingError(
            "every class has a single example, or only copies of one, which leaves none to "
            "validate on"
        )
    if copies := np.count_nonzero(~is_original):
        notes.append(f"copies of other examples stay on the same side of the split: {copies}")
    validated = set(targets[held].tolist())
    if single := [label for number, label in enumerate(labels) if number not in validated]:
        notes.append(f"a class with a single example is not validated: {listed(single)}")
    return np.flatnonzero(~held), np.flatnonzero(held)
