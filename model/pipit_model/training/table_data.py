"""Reads a CSV or TSV file for training, and decides how each column is encoded."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from pipit_model.inputs import cells
from pipit_model.inputs.errors import InputError
from pipit_model.inputs.table_files import TablePart
from pipit_model.inputs.tables import (
    FLOAT32_MAX,
    CategoryColumn,
    Column,
    NumberColumn,
    TableInput,
)
from pipit_model.training.dataset import Dataset, Indices, natural_order, number_labels, split
from pipit_model.training.recipe import Recipe, TrainingError

_MAX_CATEGORIES = 1000
_FEW = 20  # so few different values never count as identifiers


def read_table(
    data: bytes,
    label: str,
    recipe: Recipe,
    *,
    ignore: Sequence[str] = (),
    categorical: Sequence[str] = (),
) -> Dataset:
    table = TablePart.read(data, [label])
    target = _position(table, label)
    notes: list[str] = []
    table = _labelled_rows(table, target, notes)
    names = _merge_spellings(table.texts(target))
    if _mostly_unique(names):
        raise TrainingError(
            f"the label column {label!r} has {len(set(names))} different values in {len(names)} "
            "rows: it looks like a measurement or an identifier, not a class"
        )
    labels, targets = number_labels(names)
    _note_lookalikes(labels, notes)
    training, validation = split(labels, targets, recipe, notes)
    skipped = {target, *(_position(table, name) for name in ignore)}
    forced = {_position(table, name) for name in categorical}
    columns = []
    for at, name in enumerate(table.header):
        if at in skipped:
            continue
        fitted = _fit_column(table, at, training, at in forced) if name else "it has no name"
        if isinstance(fitted, str):
            notes.append(f"column {repr(name) if name else at + 1} is left out: {fitted}")
        else:
            columns.append(fitted)
    if not columns:
        raise TrainingError("; ".join(["the table has no column to learn from", *notes]))
    encoder = TableInput(tuple(columns))
    return Dataset(
        encoder, encoder.encode_part(table), labels, targets, training, validation, notes
    )


def _position(table: TablePart, name: str) -> int:
    if (position := table.find(name)) is None:
        header = table.header or max(table.rows[:10], key=lambda row: sum(map(bool, row)))
        raise TrainingError(f"the table has no column {name!r}; it has {', '.join(header):.400}")
    return position


def _labelled_rows(table: TablePart, target: int, notes: list[str]) -> TablePart:
    texts = table.texts(target)
    # "None" is a common name for a class, and a rare one for a gap. So is "-", beside "+".
    classes = {"none", "-"} if "+" in texts else {"none"}
    gaps = [cells.is_missing(text) and text.casefold() not in classes for text in texts]
    if any(gaps):
        first = table.lines[gaps.index(True)]
        notes.append(f"rows without a label are left out: {sum(gaps)}, the first on line {first}")
    kept = [at for at, gap in enumerate(gaps) if not gap]
    return replace(
        table, rows=[table.rows[at] for at in kept], lines=[table.lines[at] for at in kept]
    )


def _note_lookalikes(labels: list[str], notes: list[str]) -> None:
    """No and no, or 1 and 1.0, may be one class; but Aa and AA, or 1.1 and 1.10, may be two."""
    seen: dict[str | float, str] = {}
    for label in labels:
        number = cells.parse_number(label)
        first = seen.setdefault(cells.value_key(label) if number is None else number, label)
        if first != label:
            notes.append(f"{first!r} and {label!r} are two classes: spell them alike to make one")


def _fit_column(table: TablePart, at: int, training: Indices, categorical: bool) -> Column | str:
    """The column's encoding, or why it is of no use."""
    name, texts = table.header[at], table.texts(at)
    present = [text for text in texts if not cells.is_missing(text)]
    if not present:
        return "it is empty"
    counts = Counter(present)
    numeric = sum(count for text, count in counts.items() if cells.parse_number(text) is not None)
    if not categorical and 2 * numeric > len(present):
        return _fit_numbers(table, at, training)
    spellings = _merge_spellings(present)
    categories: list[str | None] = [*natural_order(set(spellings))]
    if not categorical and (_mostly_unique(spellings) or len(categories) > _MAX_CATEGORIES):
        return (
            f"it holds {len(categories)} different texts, like {present[0]!r:.40}, which are "
            "neither plain numbers nor categories"
        )
    return CategoryColumn(name, tuple(categories + [None] * (len(present) < len(texts))))


def _fit_numbers(table: TablePart, at: int, training: Indices) -> NumberColumn | str:
    name = table.header[at]
    values = np.full(len(table.rows), np.nan)
    for row, cell in enumerate(table.numbers(at, name)):
        if isinstance(cell, float) and abs(cell) <= FLOAT32_MAX:
            values[row] = cell
        elif isinstance(cell, float) or not cells.is_missing(cell):
            expected = "a number that fits float32" if isinstance(cell, float) else "a number"
            raise InputError(
                f"{table.place(row)}, column {name!r}: expected {expected}, like the rest of the "
                f"column, got {table.rows[row][at]!r:.60}. Correct it, or mark the column as "
                "categorical or ignored"
            )
    known = values[training][~np.isnan(values[training])]
    if not known.size:
        return "it is empty in the rows to learn from"
    # Rounding gives a constant column a tiny spread, which would blow up any other value.
    std = float(known.std()) if known.min() < known.max() else 1.0
    return NumberColumn(name, float(known.mean()), std, fill=float(known.mean()))


def _merge_spellings(texts: list[str]) -> list[str]:
    """Male and male become the commoner of the two. In short codes, like Aa and AA, case counts."""
    keys = {text: cells.value_key(text) if len(text) > 2 else text for text in set(texts)}
    usual: dict[str, str] = {}
    for text, _ in Counter(texts).most_common():
        usual.setdefault(keys[text], text)
    return [usual[keys[text]] for text in texts]


def _mostly_unique(texts: list[str]) -> bool:
    return len(set(texts)) > max(_FEW, len(texts) / 2)
