"""Reads a folder of pictures for training, with one folder inside it for each class."""

import statistics
from dataclasses import replace
from pathlib import Path

import numpy as np
import psutil
from PIL import Image
from tqdm import tqdm

from pipit_model.inputs.cells import tidy
from pipit_model.inputs.errors import InputError
from pipit_model.inputs.pictures import ImageInput, open_picture
from pipit_model.training.dataset import Dataset, number_labels, split
from pipit_model.training.recipe import Recipe, TrainingError

_LARGEST_DEFAULT_SIDE = 64
_PICTURES_MEASURED = 25
_SPLITS = {"train", "test", "val", "valid", "validation"}


def read_pictures(
    folder: Path, recipe: Recipe, *, size: int | None = None, progress: bool = False
) -> Dataset:
    """Pictures are stretched to a square of `size`: by default their own, up to 64."""
    notes: list[str] = []
    paths, names = _list_pictures(folder, notes)
    labels, targets = number_labels(names)
    training, validation = split(labels, targets, recipe, notes)
    if size is None:
        sample = paths[:: max(len(paths) // _PICTURES_MEASURED, 1)]
        usual = statistics.median_low(max(_open(path).size) for path in sample)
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
        pixels[at] = source.pixels(_open(path))
    if all((picture == picture[:1]).all() for picture in pixels):  # all grey
        pixels = pixels[:, :1].copy()
    # A picture at a time, since all of them in floating point may not fit.
    mean = np.mean([pixels[at].mean(axis=(1, 2)) for at in training], axis=0)
    square = np.mean([np.square(pixels[at], dtype=float).mean(axis=(1, 2)) for at in training], 0)
    std = np.sqrt(np.maximum(square - mean**2, 1))
    source = replace(
        source,
        shape=(pixels.shape[1], size, size),
        mean=tuple((mean / 255).tolist()),
        std=tuple((std / 255).tolist()),
    )
    return Dataset(source, pixels, labels, targets, training, validation, notes)


def _list_pictures(folder: Path, notes: list[str]) -> tuple[list[Path], list[str]]:
    if not folder.is_dir():
        raise TrainingError(f"{folder} is not a folder")
    suffixes = {*Image.registered_extensions(), ".heic", ".heif"} - {".pdf", ".h5", ".hdf"}
    paths, names, others = [], [], []
    for entry in sorted(path for path in folder.iterdir() if not _is_hidden(path.name)):
        if not entry.is_dir():
            others.append(entry)
            continue
        for path in sorted(entry.rglob("*")):
            if path.is_dir() or any(map(_is_hidden, path.relative_to(entry).parts)):
                continue
            if path.suffix.lower() in suffixes:
                paths.append(path)
                names.append(tidy(entry.name))
            else:
                others.append(path)
        if not paths or not paths[-1].is_relative_to(entry):
            notes.append(f"{entry} is left out: it holds no pictures")
    if not paths:
        raise TrainingError(f"{folder} must hold a folder of pictures for each class, and has none")
    if {"train"} < {name.lower() for name in names} <= _SPLITS:
        raise TrainingError(f"{folder} holds splits, not classes: name its train folder")
    if others:
        notes.append(
            f"files that are not pictures in a class's folder are left out: {len(others)}, "
            f"such as {others[0]}"
        )
    return paths, names


def _is_hidden(name: str) -> bool:
    return name.startswith(".") or name in ("__MACOSX", "Thumbs.db", "desktop.ini")


def _open(path: Path) -> Image.Image:
    try:
        return open_picture(path.read_bytes())
    except InputError as error:
        raise type(error)(f"{path}: {error}") from None
