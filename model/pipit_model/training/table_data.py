"""Reads a table for training."""

from collections.abc import Sequence
from dataclasses import replace

from pipit_model.inputs import cells
from pipit_model.inputs.errors import InputError
from pipit_model.inputs.footers import TOTAL
from pipit_model.inputs.sheets import Source
from pipit_model.inputs.table_files import TablePart
from pipit_model.inputs.tables import TableInput
from pipit_model.training.column_fitting import (
    describe_use,
    fit_column,
    merge_spellings,
    mostly_unique,
)
from pipit_model.training.dataset import Dataset, Examples, label_examples
from pipit_model.training.recipe import Recipe, TrainingError


def read_table(
    source: Source | bytes,
    label: str,
    recipe: Recipe,
    *,
    ignore: Sequence[str] = (),
    categorical: Sequence[str] = (),
    use: Sequence[str] = (),
    day_first: bool | None = None,
) -> Dataset:
    """`use` names columns to learn from, even if they look like identifiers or free text."""
    table = TablePart.read(source, [label])
    target = _position(table, label)
    table, examples = _labelled(table, target, recipe, [])
    ignored, forced, used = (
        {_position(table, x) for x in own} for own in (ignore, categorical, use)
    )
    columns, uses = [], []
    for at, name in enumerate(table.file.header):
        if at == target or at in ignored:
            uses.append((name, "the label" if at == target else "ignored"))
            continue
        how = {"categorical": at in forced, "is_wanted": at in used, "day_first": day_first}
        fitted = fit_column(table, at, examples.training, **how) if name else "it has no name"  # type: ignore[arg-type]
        if isinstance(fitted, str):
            examples.notes.append(f"column {repr(name) if name else at + 1} is left out: {fitted}")
        else:
            columns.append(fitted)
        uses.append((name or f"({at + 1})", describe_use(fitted)))
    if not columns:
        raise TrainingError("; ".join(["the table has no column to learn from", *examples.notes]))
    encoder = TableInput(tuple(columns))
    return Dataset(
        **vars(examples), input=encoder, items=encoder.read_part(table).whole(), uses=uses
    )


def read_texts(source: Source, text: str, label: str, recipe: Recipe) -> tuple[list[str], Examples]:
    table = TablePart.read(source, [text, label])
    column, target = _position(table, text), _position(table, label)
    if column == target:
        raise TrainingError(f"the texts and the labels are both in the column {label!r}")
    notes: list[str] = []
    table = _without(table, [not own for own in table.texts(column)], "a text", notes)
    table, examples = _labelled(table, target, recipe, notes)
    return table.texts(column), examples


def _position(table: TablePart, name: str) -> int:
    if (position := table.file.find(name)) is None:
        top = (own.cells for own in table.records[:10])
        header = table.file.header or max(top, key=lambda row: sum(map(bool, row)))
        raise TrainingError(f"the table has no column {name!r}; it has {', '.join(header):.400}")
    return position


def _labelled(
    table: TablePart, target: int, recipe: Recipe, notes: list[str]
) -> tuple[TablePart, Examples]:
    texts, notes = table.texts(target), table.file.notes + notes
    # "None" is a common name for a class, and a rare one for a gap. So is "-", beside "+".
    classes = {"none", "-"} if "+" in texts else {"none"}
    gaps = [cells.is_missing(text) and text.casefold() not in classes for text in texts]
    table = _without(table, gaps, "a label", notes)
    names = merge_spellings(table.texts(target))
    if mostly_unique(names):
        raise TrainingError(
            f"the label column {table.file.header[target]!r} has {len(set(names))} different "
            f"values in {len(names)} rows: it looks like a measurement or an identifier, "
            "not a class"
        )
    _note_odd_classes(sorted(set(names)), notes)
    return table, label_examples(names, recipe, notes)


def _without(table: TablePart, gaps: list[bool], what: str, notes: list[str]) -> TablePart:
    if fault := next((own.fault for own in table.records if own.fault), None):
        raise InputError(fault)
    if any(gaps):
        if all(gaps):
            raise TrainingError(f"no row has {what}: its column is empty")
        first = table.records[gaps.index(True)].line
        notes.append(f"rows without {what} are left out: {sum(gaps)}, the first on line {first}")
    kept = [own for own, is_gap in zip(table.records, gaps, strict=True) if not is_gap]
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
