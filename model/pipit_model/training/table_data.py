"""Reads a table for training."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from pipit_model.classifiers.table_input import NO_VALUE, TableInput
from pipit_model.inputs import cells
from pipit_model.inputs.errors import InputError
from pipit_model.inputs.footers import TOTAL
from pipit_model.inputs.sheets import Source
from pipit_model.inputs.table_files import TablePart
from pipit_model.training.column_fitting import (
    Choice,
    describe_use,
    fit_column,
    is_measurement,
    merge_spellings,
    mostly_unique,
)
from pipit_model.training.dataset import Dataset, Examples, Indices, find_originals, label_examples
from pipit_model.training.gap_words import GapWords
from pipit_model.training.recipe import Recipe, TrainingError

_UNSETTLED = GapWords()
_FEW_CASES, _ROWS_PER_CASE = 50, 10  # such a table lists the same few cases over and over


def read_table(
    source: Source | bytes,
    label: str,
    recipe: Recipe,
    *,
    ignore: Sequence[str] = (),
    categorical: Sequence[str] = (),
    use: Sequence[str] = (),
    day_first: bool | None = None,
    gap_words: GapWords = _UNSETTLED,
) -> Dataset:
    """`use` names columns to learn from, even if they look like identifiers or free text."""
    table = TablePart.read(source, [label])
    target = _position(table, label)
    position = partial(_position, table)
    ignored, forced, used = (set(map(position, names)) for names in (ignore, categorical, use))
    notes = table.file.notes
    table = _labelled(table, target, gap_words, notes)
    originals: Indices | None = None
    while True:  # which rows are copies, or have no value, shows only once the columns are chosen
        examples = _examples(table, target, originals, recipe, notes.copy())
        columns, uses = [], []
        for at, name in enumerate(table.file.header):
            if at == target or at in ignored:
                uses.append((name, "the label" if at == target else "ignored"))
                continue
            choice: Choice = "categorical" if at in forced else "use" if at in used else None
            fitted = fit_column(table, at, examples, choice, day_first, gap_words)
            if isinstance(fitted, str):
                shown = repr(name) if name else at + 1
                examples.notes.append(f"column {shown} is left out: {fitted}")
            else:
                columns.append(fitted)
            uses.append((name or f"({at + 1})", describe_use(fitted)))
        if not columns:
            causes = ["the table has no column to learn from", *examples.notes]
            raise TrainingError("; ".join(causes))
        encoder = TableInput(tuple(columns))
        encoded = encoder.read_part(table)
        are_empty = [encoded.errors.get(row) == NO_VALUE for row in range(len(table.records))]
        if any(are_empty):
            table, originals = _without(table, are_empty, "a value to learn from", notes), None
            continue
        if originals is None:
            originals = _original_rows([table.texts(at) for at in map(position, encoder.names)])
            if (originals != np.arange(len(originals))).any():
                continue
        return Dataset(**vars(examples), input=encoder, items=encoded.whole(), uses=uses)


def read_texts(
    source: Source, text: str, label: str, recipe: Recipe, gap_words: GapWords = _UNSETTLED
) -> tuple[list[str], Examples]:
    table = TablePart.read(source, [text, label])
    column, target = _position(table, text), _position(table, label)
    if column == target:
        raise TrainingError(f"the texts and the labels are both in the column {label!r}")
    notes = table.file.notes
    table = _without(table, [not cell for cell in table.texts(column)], "a text", notes)
    table = _labelled(table, target, gap_words, notes)
    texts = table.texts(column)
    originals = find_originals(map(cells.value_key, texts))
    return texts, _examples(table, target, originals, recipe, notes)


def _original_rows(columns: list[list[str]]) -> Indices:
    """Rows that agree are no copies if that is only to be expected, as among a few categories.

    New data will have such a row again, so the model must not be kept from learning it.
    """
    originals = find_originals(zip(*columns, strict=True))
    rows, cases = len(originals), len(np.unique(originals))
    if cases == rows or cases <= min(_FEW_CASES, rows / _ROWS_PER_CASE):
        return np.arange(rows)
    expected = np.full(rows, float(rows))  # how often chance gives each row, from its cells' shares
    for texts in columns:
        values = find_originals(texts)
        expected *= np.bincount(values)[values] / rows
    return np.where(expected >= 1, np.arange(rows), originals)


def _position(table: TablePart, name: str) -> int:
    if (position := table.file.find(name)) is None:
        top = (record.cells for record in table.records[:10])
        header = table.file.header or max(top, key=lambda row: sum(map(bool, row)))
        raise TrainingError(f"the table has no column {name!r}; it has {', '.join(header):.400}")
    return position


def _labelled(table: TablePart, target: int, gap_words: GapWords, notes: list[str]) -> TablePart:
    texts = table.texts(target)
    gaps = gap_words.find(table.file.header[target], texts, notes, is_label=True)
    return _without(table, [text in gaps for text in texts], "a label", notes)


def _examples(
    table: TablePart, target: int, originals: Indices | None, recipe: Recipe, notes: list[str]
) -> Examples:
    names = merge_spellings(table.texts(target))
    column, rows = table.file.header[target], len(names)
    counted = f"the label column {column!r} has {len(set(names))} different values in {rows} rows"
    if not recipe.numbered_classes and is_measurement(names):
        raise TrainingError(
            f"{counted}: it looks like a measurement, and Pipit predicts classes but does no "
            "regression. Group the values into a few ranges or, if each number does name a "
            "class, give --numbered-classes"
        )
    if mostly_unique(names):
        raise TrainingError(f"{counted}: it looks like an identifier, not a class")
    _note_odd_classes(sorted(set(names)), notes)
    return label_examples(names, np.arange(rows) if originals is None else originals, recipe, notes)


def _without(table: TablePart, gaps: list[bool], what: str, notes: list[str]) -> TablePart:
    if fault := next((record.fault for record in table.records if record.fault), None):
        raise InputError(str(fault))
    if any(gaps):
        if all(gaps):
            raise TrainingError(f"no row has {what}: its column is empty")
        first = table.records[gaps.index(True)].line
        notes.append(f"rows without {what} are left out: {sum(gaps)}, the first on line {first}")
    kept = [record for record, is_gap in zip(table.records, gaps, strict=True) if not is_gap]
    return replace(table, records=kept)


def _note_odd_classes(labels: list[str], notes: list[str]) -> None:
    """No and no, or 1 and 1.0, may be one class; but Aa and AA, or 1.1 and 1.10, may be two."""
    seen: dict[str | float, str] = {}
    for label in labels:
        number = cells.parse_number(label)
        first = seen.setdefault(cells.value_key(label) if number is None else number, label)
        if first != label:
            notes.append(f"{first!r} and {label!r} are two classes: spell them alike to make one")
        if TOTAL.fullmatch(label.rpartition(" ")[2]):
            notes.append(f"{label!r} is a class: if its rows are totals, take them out")
