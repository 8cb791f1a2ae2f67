"""Lays out the summaries of checkpoints."""

import re
from collections import defaultdict

from pipit_model.checkpoint.parts import Part, Parts
from pipit_model.kernels.formats import FORMATS


def format_table(rows: list[list[str]]) -> list[str]:
    """A blank line, then the rows with their last column aligned to the right."""
    *sizes, last = (max(map(len, column)) for column in zip(*rows, strict=True))
    return ["", *("  ".join([*map(str.ljust, row, sizes), row[-1].rjust(last)]) for row in rows)]


def format_shape(shape: tuple[int, ...]) -> str:
    return " x ".join(map(str, shape))


def format_bytes(count: int) -> str:
    for unit, size in (("GiB", 2**30), ("MiB", 2**20), ("KiB", 2**10)):
        if count >= size:
            return f"{count / size:.1f} {unit}"
    return f"{count} B"


def format_some(names: tuple[str, ...]) -> str:
    shown = names if len(names) <= 12 else (*names[:3], "...")
    return ("; " if any("," in name for name in shown) else ", ").join(shown)


def format_parts(parts: Parts) -> list[str]:
    """The like matrices of a block's experts share a row."""
    alike = defaultdict[str, list[Part]](list)
    for name, part in parts:
        alike[re.sub(r"(?<=\.experts\.)\d+", "*", name)].append(part)
    rows, total = [["layer", "weight", "bias", "parameters"]], 0
    for name, (part, *others) in alike.items():
        shape = (1 + len(others), *part.shape) if others else part.shape
        bias, count = str(shape[0]) if part.biases else "", part.parameters * (1 + len(others))
        rows.append([name, format_shape(shape), bias, f"{count:,}"])
        total += count
    return format_table([*rows, ["total", "", "", f"{total:,}"]])


def format_memory(parameters: int) -> list[str]:
    """What a model that answers in one pass takes in each dtype. None of them runs in int4."""
    sizes = [[name, format_bytes(each.bytes_for(parameters))] for name, each in FORMATS.items()]
    return format_table([["dtype", "weights"], *(row for row in sizes if row[0] != "int4")])
