"""More digits to learn from: the scanned ones distorted, and others drawn along rough paths.

The scans are all upright, bold and centred, which a stroke on a screen is not.
"""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw

Ink = NDArray[np.float64]  # [8, 8], from 0 to 16

_DOTS = 64  # along a side, before they are counted in blocks of 8 by 8
# The usual ways to write each digit. A point is two figures, across and down, from 0 to 9. A slash
# is a sharp turn or a new stroke.
_PATHS = (
    ("40 11 04 18 49 88 94 81 40", "60 21 04 08 49 87 93 70 41"),
    ("50 59", "50 59", "23 50/50 59", "22 50/50 59/19 99", "05 70/70 79"),
    ("02 20 70 93 46 09/09 99", "11 50 82 67 29 08 26 58 99", "01 40 91/91 09/09 99"),
    ("01 50 91 83 34/34 85 98 49 08", "00 90/90 34/34 95 98 49 08"),
    ("70 06/06 96/70 79", "20 05/05 95/80 79", "40 06/06 96/63 69", "10 04 35 84/90 84 79"),
    ("90 10/10 04/04 53 95 98 49 08", "90 21/21 14/14 64 86 69 08"),
    ("70 22 06 19 79 96 54 16", "50 13 07 39 88 86 45 39"),
    ("00 90/90 39", "00 90/90 39/25 95", "03 00/00 90/90 69", "01 50 90/90 64 59"),
    ("81 40 01 23 76 98 49 08 26 73 91 50", "50 10 12 44 82 80 50/44 06 09 49 99 96 44"),
    ("81 40 01 04 45 92/90 89", "91 40 01 04 55 92/91 96 69 18", "81 40 02 24 82/91 39"),
)


def drawn(count: int, seed: int) -> Iterator[tuple[Ink, int]]:
    generator = np.random.default_rng(seed)
    for digit in np.arange(count) % 10:
        path = _PATHS[digit][generator.integers(len(_PATHS[digit]))]
        jitter = generator.normal(0, 0.5, (10, 10, 2))  # by point, so that strokes still meet
        strokes = [
            _smooth(
                np.array([(x, y) + jitter[x, y] for x, y in (map(int, p) for p in stroke.split())])
            )
            for stroke in path.split("/")
        ]
        page = Image.new("L", (2 * _DOTS, 2 * _DOTS))
        scale, width = (generator.uniform(3, 6.5), 6), int(generator.integers(4, 14))
        for stroke in strokes:
            points = [(x, y) for x, y in ((stroke - 4.5) * scale + _DOTS).tolist()]
            ImageDraw.Draw(page).line(points, 255, width, "curve")
        yield _placed(page, generator), int(digit)


def distorted(
    scans: Ink, digits: NDArray[np.int64], copies: int, seed: int
) -> Iterator[tuple[Ink, int]]:
    generator = np.random.default_rng(seed)
    for ink, digit in list(zip(scans, digits.tolist(), strict=True)) * copies:
        large = Image.fromarray((ink * 255 / 16).astype(np.uint8)).resize(
            (_DOTS, _DOTS), Image.Resampling.BICUBIC
        )
        page = Image.new("L", (2 * _DOTS, 2 * _DOTS))
        page.paste(
            Image.fromarray(np.asarray(large) > generator.uniform(80, 170)), (_DOTS // 2,) * 2
        )
        yield _placed(page, generator), digit


def _smooth(points: Ink) -> Ink:
    """Chaikin's corner cutting."""
    for _ in range(2):
        cuts = np.stack([3 * points[:-1] + points[1:], points[:-1] + 3 * points[1:]], 1) / 4
        points = np.vstack([points[:1], cuts.reshape(-1, 2), points[-1:]])
    return points


def _placed(page: Image.Image, generator: np.random.Generator) -> Ink:
    """Slanted and turned; and half the time, smaller and off centre."""
    slant = generator.normal(0.05, 0.18)
    page = page.transform(page.size, Image.Transform.AFFINE, (1, slant, -slant * _DOTS, 0, 1, 0))
    page = page.rotate(generator.normal(0, 6))
    left, top, right, bottom = page.getbbox() or (0, 0, *page.size)
    is_loose = generator.random() < 0.5
    side = max(bottom - top, right - left) * (generator.uniform(1, 1.35) if is_loose else 1)
    across = side * generator.uniform(0.9, 1.25)
    room = np.maximum([across - (right - left), side - (bottom - top)], 0) / 2
    shift = generator.uniform(-1, 1, 2) * np.minimum(room, side / 5 if is_loose else side / 25)
    x, y = (left + right - across) / 2 + shift[0], (top + bottom - side) / 2 + shift[1]
    small = page.crop((round(x), round(y), round(x + across), round(y + side)))
    ink = np.asarray(small.resize((8, 8), Image.Resampling.BOX)) * (16 / 255)
    ink *= generator.uniform(1, 16 / max(ink.max(), 8))
    return np.asarray(np.minimum(ink, 16).round())
