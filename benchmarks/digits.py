"""Writes out the UCI handwritten digits that scikit-learn ships, as a table and as pictures.

It also writes the larger table that the bundled `digits` model learns from.
Run as `python -m benchmarks.digits FOLDER`.
"""

import argparse
import csv
from collections.abc import Iterable
from itertools import chain
from pathlib import Path

import numpy as np
from PIL import Image
from sklearn.datasets import load_digits

from benchmarks.drawn_digits import Ink, distorted, drawn
from pipit_model.training.dataset import split
from pipit_model.training.recipe import MLP

_DARKEST = 16  # each cell counts the inked pixels in a 4x4 block


def write_digits(folder: Path) -> tuple[Path, Path]:
    """Returns the table, whose label is `digit`, and the folder of pictures."""
    digits = load_digits()
    table, pictures = folder / "digits.csv", folder / "pictures"
    pictures.mkdir(parents=True)
    _write_table(table, digits.feature_names, zip(digits.images, digits.target, strict=True))
    for number, (ink, digit) in enumerate(zip(digits.images, digits.target, strict=True)):
        (pictures / str(digit)).mkdir(exist_ok=True)
        pixels = np.round(255 * (1 - ink / _DARKEST)).astype(np.uint8)
        Image.fromarray(pixels).save(pictures / str(digit) / f"{number:04}.png")
    return table, pictures


def write_varied_digits(table: Path) -> Path:
    """Without the scans that training on the plain table holds out, so that they can test it."""
    digits = load_digits()
    kept, _ = split(list("0123456789"), digits.target, np.arange(len(digits.target)), MLP, [])
    scans, targets = digits.images[kept], digits.target[kept]
    plain = list(zip(scans, targets, strict=True)) * 4
    examples = chain(plain, distorted(scans, targets, 15, seed=0), drawn(25_000, seed=0))
    _write_table(table, digits.feature_names, examples)
    return table


def _write_table(table: Path, names: list[str], examples: Iterable[tuple[Ink, int]]) -> None:
    with table.open("x", newline="") as file:
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow([*names, "digit"])
        writer.writerows([*ink.astype(int).flat, digit] for ink, digit in examples)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    try:
        folder = parser.parse_args().folder
        print(*write_digits(folder), write_varied_digits(folder / "varied.csv"), sep="\n")
    except OSError as error:
        parser.error(f"{error.filename}: {error.strerror}")
