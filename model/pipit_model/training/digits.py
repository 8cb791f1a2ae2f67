"""Writes out the UCI handwritten digits that scikit-learn ships, as a table and as pictures.

Run as `python -m pipit_model.training.digits FOLDER`. It needs scikit-learn.
"""

import argparse
import csv
from pathlib import Path

import numpy as np
from PIL import Image

_DARKEST = 16  # each cell counts the inked pixels in a 4x4 block


def write_digits(folder: Path) -> tuple[Path, Path]:
    """Returns the table, whose label is `digit`, and the folder of pictures."""
    from sklearn.datasets import load_digits

    digits = load_digits()
    table, pictures = folder / "digits.csv", folder / "pictures"
    pictures.mkdir(parents=True)
    with table.open("x", newline="") as file:
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow([*digits.feature_names, "digit"])
        writer.writerows(np.column_stack([digits.data, digits.target]).astype(int).tolist())
    for number, (ink, digit) in enumerate(zip(digits.images, digits.target, strict=True)):
        (pictures / str(digit)).mkdir(exist_ok=True)
        pixels = np.round(255 * (1 - ink / _DARKEST)).astype(np.uint8)
        Image.fromarray(pixels).save(pictures / str(digit) / f"{number:04}.png")
    return table, pictures


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    try:
        print(*write_digits(parser.parse_args().folder), sep="\n")
    except OSError as error:
        parser.error(f"{error.filename}: {error.strerror}")
    except ModuleNotFoundError:
        parser.error("the digits come with scikit-learn: run `pip install scikit-learn`")
