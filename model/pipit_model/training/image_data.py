"""Reads a folder of pictures for training, with one folder inside it for each class."""

import statistics
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

import numpy as np
import psutil
from tqdm import tqdm

from pipit_model.inputs.cells import tidy
from pipit_model.inputs.errors import InputError
from pipit_model.inputs.pictures import (
    ImageInput,
    find_pictures,
    is_hidden,
    left_out_note,
    open_picture,
)
from pipit_model.training.dataset import Dataset, Examples, label_examples
from pipit_model.training.recipe import Recipe, TrainingError

T = TypeVar("T")

_LARGEST_DEFAULT_SIDE = 64
_PICTURES_MEASURED = 25
_SPLITS = {"train", "test", "val", "valid", "validation"}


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
    paths, names, others, notes = [], [], [], []
    for entry in sorted(path for path in folder.iterdir() if not is_hidden(path.name)):
        pictures, rest = find_pictures(entry) if entry.is_dir() else ([], [entry])
        paths += pictures
        names += [tidy(entry.name)] * len(pictures)
        others += rest
        if entry.is_dir() and not pictures:
            notes.append(f"{entry} is left out: it holds no pictures")
    if not paths:
        raise TrainingError(f"{folder} must hold a folder of pictures for each class, and has none")
    if {"train"} < {name.lower() for name in names} <= _SPLITS:
        raise TrainingError(f"{folder} holds splits, not classes: name its train folder")
    return paths, label_examples(names, recipe, notes + left_out_note(others))


def read_file(path: Path, read: Callable[[bytes], T]) -> T:
    try:
        return read(path.read_bytes())
    except InputError as error:
        raise type(error)(f"{path}: {error}") from None
