"""Reads a folder of pictures for training, with one folder inside it for each class."""

import hashlib
import re
import statistics
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from itertools import combinations
from pathlib import Path
from typing import TypeVar

import numpy as np
import psutil
from tqdm import tqdm

from pipit_model.inputs.cells import tidy
from pipit_model.inputs.errors import InputError, listed
from pipit_model.inputs.folders import visible_entries
from pipit_model.inputs.pictures import ImageInput, find_pictures, left_out_note, open_picture
from pipit_model.training.dataset import Dataset, Examples, find_originals, label_examples
from pipit_model.training.recipe import Recipe, TrainingError

T = TypeVar("T")

_LARGEST_DEFAULT_SIDE = 64
_PICTURES_MEASURED = 25
_SPLIT_WORDS = {"train", "training", "test", "testing", "val", "valid", "validation", "dev"}


def read_pictures(
    folder: Path, recipe: Recipe, *, size: int | None = None, progress: bool = False
) -> Dataset:
    """Pictures are stretched to a square of `size`: by default their own, up to 64."""
    paths, examples = list_pictures(folder, recipe)
    if size is None:
        sample = paths[:: max(len(paths) // _PICTURES_MEASURED, 1)]
        usual = statistics.median_low(max(read_file(path, open_picture).size) for path in sample)
        size = min(usual, _LARGEST_DEFAULT_SIDE)
    if size < 1:
        raise TrainingError(f"size is {size}; it must be at least 1")
    if (needed := len(paths) * 3 * size**2) > psutil.virtual_memory().available:
        raise TrainingError(
            f"{len(paths)} pictures of {size}x{size} need {needed / 1e9:.1f} GB, which is more "
            "than is free: choose a smaller size"
        )
    source = ImageInput((3, size, size), (size, size), "bilinear", (0, 0, 0), (1, 1, 1))
    pixels = np.empty((len(paths), *source.shape), np.uint8)
    for at, path in enumerate(tqdm(paths, "reading", leave=False, disable=not progress)):
        pixels[at] = read_file(path, source.decode_pixels)
    channels = 1 if all((picture == picture[:1]).all() for picture in pixels) else 3
    pixels = np.ascontiguousarray(pixels[:, :channels])
    # A picture at a time, since all of them in floating point may not fit.
    each = ((pixels[at] / 255).reshape(channels, -1) for at in examples.training)
    mean, square = np.mean([(x.mean(1), np.square(x).mean(1)) for x in each], axis=0)
    std = np.sqrt(np.maximum(square - mean**2, 255**-2))
    mean, std = tuple(mean.tolist()), tuple(std.tolist())
    source = replace(source, shape=(channels, size, size), mean=mean, std=std)
    return Dataset(**vars(examples), input=source, items=pixels)


def list_pictures(folder: Path, recipe: Recipe) -> tuple[list[Path], Examples]:
    if not folder.is_dir():
        raise TrainingError(f"{folder} is not a folder")
    pictures, others = find_pictures(folder)
    paths = [path for path in pictures if path.parent != folder]
    others += [path for path in pictures if path.parent == folder]
    if not paths:
        raise TrainingError(f"{folder} must hold a folder of pictures for each class, and has none")
    places = [path.relative_to(folder).parent.parts for path in paths]
    if not recipe.folders_are_classes and _are_splits(set(places)):
        raise TrainingError(
            f"{folder} seems to hold splits, not classes: name the one to train on. If "
            f"{listed(sorted({place[0] for place in places}))} are the classes, give "
            "--folders-are-classes"
        )
    filled = {place[0] for place in places}
    notes = [
        f"{entry} is left out: it holds no pictures of its own"
        for entry in visible_entries(folder)
        if entry.is_dir() and entry.name not in filled
    ]
    names = [tidy(place[0]) for place in places]
    originals = find_originals(hashlib.sha256(path.read_bytes()).digest() for path in paths)
    return paths, label_examples(names, originals, recipe, notes + left_out_note(others))


def _are_splits(places: set[tuple[str, ...]]) -> bool:
    """Whether two of the top folders have the same classes inside, or all are named as splits.

    A place is the path of a folder that holds pictures.
    """
    inner = defaultdict[str, set[str]](set)
    for top, *below in places:
        inner[top].update(name.casefold() for name in below[-1:])
    if len(inner) > 1 and all(map(_names_a_split, inner)) and "train" in " ".join(inner).lower():
        return True
    # The other way round, `cat/train` and `cat/test`, the top folders are the classes.
    classes = [{name for name in names if not _names_a_split(name)} for names in inner.values()]
    return any(len(one & other) > 1 for one, other in combinations(filter(None, classes), 2))


def _names_a_split(name: str) -> bool:
    return not _SPLIT_WORDS.isdisjoint(re.findall("[a-z]+", name.lower()))


def read_file(path: Path, read: Callable[[bytes], T]) -> T:
    try:
        return read(path.read_bytes())
    except InputError as error:
        raise type(error)(f"{path}: {error}") from None
