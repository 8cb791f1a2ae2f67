"""From a table's rows to the features that a network takes, in training and serving alike."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache, cached_property, lru_cache

import numpy as np
from numpy.typing import NDArray

from pipit_model.classifiers.tables import (
    FILLED,
    FLOAT32_MAX,
    NO_CATEGORY,
    CategoryColumn,
    Column,
    NumberColumn,
    is_gap,
)
from pipit_model.inputs import cells
from pipit_model.inputs.errors import Fault, InputError, listed, shown
from pipit_model.inputs.table_files import TablePart, lacks, misfit

Row = Sequence[object] | Mapping[str, object]

NO_VALUE = Fault("has no value in any column that the model reads")

_MOST_WARNINGS = 3  # for one row, beside the one that names its gaps


@dataclass(frozen=True)
class NetworkInputs:
    """Items as a network takes them. One that has an error has harmless values."""

    values: NDArray[np.float32]  # [N, ...]
    errors: dict[int, Fault] = field(default_factory=dict)
    warnings: dict[int, list[str]] = field(default_factory=dict)
    first_place: str = ""  # of the first item that has an error, such as `row 3`

    def whole(self) -> NDArray[np.float32]:
        """Raises the first error."""
        if self.errors:
            raise self.errors[min(self.errors)].error(self.first_place)
        return self.values


@dataclass(frozen=True)
class TableInput:
    columns: tuple[Column, ...]

    @cached_property
    def names(self) -> tuple[str, ...]:
        return tuple(column.name for column in self.columns)

    @cached_property
    def shape(self) -> tuple[int]:
        """Of one encoded row, which is wider than the table if that has categories."""
        return (sum(column.width for column in self.columns),)

    def read_rows(self, rows: Sequence[Row], first: int = 0) -> NetworkInputs:
        """Each is a list of cells or a dict by column name. `first` rows came before these."""
        if not len(rows):
            raise InputError("there are no rows to classify")
        if (plain := self._encode_plain_numbers(rows)) is not None:
            return NetworkInputs(plain)
        errors, ordered = {}, []
        for at, row in enumerate(rows):
            try:
                ordered.append(self._cells(row))
            except InputError as error:
                errors[at] = Fault(str(error))
                ordered.append([None] * len(self.columns))
        by_column = list(zip(*ordered, strict=True))
        return self._encode(by_column, errors, lambda at: f"row {first + at + 1}")

    def read_part(self, part: TablePart) -> NetworkInputs:
        """Without a header, its columns must be in order."""
        types = {column.name: column.type for column in self.columns}
        return self._encode(*part.select(types), part.place)

    @cached_property
    def _scaling(self) -> tuple[NDArray[np.float64], ...]:
        """If all columns are numbers: the means, the deviations, and the ordinary ranges."""
        numbers = [column for column in self.columns if isinstance(column, NumberColumn)]
        if len(numbers) < len(self.columns):
            return ()
        table = [(column.mean, column.std, *column.plausible) for column in numbers]
        # Each is [1, columns], so that one row needs no broadcast.
        mean, std, low, high = np.array(table, np.float64).T.copy()[:, None]
        reach = FLOAT32_MAX / 2 * np.minimum(std, 1)
        return mean, std, np.maximum(low, mean - reach), np.minimum(high, mean + reach)

    def _encode_plain_numbers(self, rows: Sequence[Row]) -> NDArray[np.float32] | None:
        """The usual case, all at once. None leaves gaps and faults to be found cell by cell."""
        if not self._scaling:
            return None
        rows = [list(map(row.get, self.names)) if type(row) is dict else row for row in rows]
        width = len(self.columns)
        for row in rows:
            if type(row) is not list or len(row) != width or not {*map(type, row)} <= {int, float}:
                return None
        try:
            values = np.array(rows, np.float64)
        except OverflowError:
            return None
        mean, std, low, high = self._scaling
        if np.count_nonzero(np.minimum(np.maximum(values, low), high) != values):  # or NaN
            return None
        return ((values - mean) / std).astype(np.float32)

    def _encode(
        self,
        by_column: Sequence[Sequence[object]],
        errors: dict[int, Fault],
        place: Callable[[int], str],
    ) -> NetworkInputs:
        values, start = np.zeros((len(by_column[0]), *self.shape), np.float32), 0
        warnings: dict[int, list[str]] = {}
        filled: dict[int, list[str]] = {}  # the columns of each row's gaps
        for column, column_cells in zip(self.columns, by_column, strict=True):
            readings = _read_column(column, column_cells, errors, warnings, filled)
            if isinstance(column, CategoryColumn):
                positions = np.array(readings, np.intp)
                known = positions != NO_CATEGORY
                values[known, start + positions[known]] = 1
                values[~known, start : start + column.width] = column.fill or 0
            else:
                values[:, start] = readings
            start += column.width
        for at in range(len(values)):
            if at in errors:
                continue
            if self._lacks_values(by_column, at, has_fill=at in filled):
                errors[at] = NO_VALUE
            elif at in filled:
                warnings.setdefault(at, []).append(_name_gaps(tuple(filled[at])))
        values[list(errors)] = 0
        return NetworkInputs(values, errors, warnings, place(min(errors)) if errors else "")

    def _lacks_values(self, by_column: Sequence[Sequence[object]], at: int, has_fill: bool) -> bool:
        if len(self.columns) == 1:  # its category of gaps, if it has one, is a value like another
            return has_fill
        for column, texts in zip(self.columns, by_column, strict=True):
            if not is_gap(cell := texts[at]):
                return False
            # A model may have learnt from a word like "none" as its category of gaps.
            is_word = isinstance(cell, str) and cell.strip()
            if (
                is_word
                and isinstance(column, CategoryColumn)
                and (not has_fill or column.names(cell))
            ):
                return False
        return True

    def _cells(self, row: object) -> Sequence[object]:
        """In the columns' order. An error's message is meant to follow the row's name."""
        if isinstance(row, Mapping):
            return self._named_cells(row)
        if isinstance(row, np.ndarray) and not row.ndim:
            row = row.item()
        if not isinstance(row, Sequence | np.ndarray) or isinstance(row, str | bytes):
            raise InputError(f"is {shown(row)}; expected a list of cells or an object")
        if len(row) != len(self.names):
            raise InputError(f"{misfit(len(row), self.names)}: {listed(self.names)}")
        return row.tolist() if isinstance(row, np.ndarray) else row

    def _named_cells(self, row: Mapping[str, object]) -> list[object]:
        """Other keys, such as an id or the label, are passed over. A typo shows as a lack."""
        if all(name in row for name in self.names):
            return [row[name] for name in self.names]
        spellings: dict[str, list[str]] = {}
        for key in row:
            spelling = cells.name_key(str(key)[: cells.MAX_CELL_CHARACTERS])
            spellings.setdefault(spelling, []).append(key)
        found = [[n] if n in row else spellings.get(cells.name_key(n)) for n in self.names]
        if absent := [name for name, keys in zip(self.names, found, strict=True) if not keys]:
            raise InputError(
                f"{lacks(absent)} (a missing value is null); it has {listed(list(row))}"
            )
        if twice := next((keys for keys in found if keys and len(keys) > 1), None):
            raise InputError(f"names one column twice: {listed(twice)}")
        return [row[keys[0]] for keys in found if keys]


@lru_cache(maxsize=256)  # many rows have the same gaps
def _name_gaps(names: Sequence[str]) -> str:
    if len(names) == 1:
        return f"column {names[0]!r}: the gap was filled in"
    return f"the row has {len(names)} gaps, which were filled in: {listed(names)}"


def _read_column(
    column: Column,
    column_cells: Sequence[object],
    errors: dict[int, Fault],
    warnings: dict[int, list[str]],
    filled: dict[int, list[str]],
) -> list[float]:
    read_text = cache(column.read)  # a column's texts repeat
    values = [0.0] * len(column_cells)
    for at, cell in enumerate(column_cells):
        if at in errors:
            continue
        try:
            values[at], warning = read_text(cell) if type(cell) is str else column.read(cell)
        except InputError as error:
            errors[at] = Fault(str(error), column.name)
            continue
        if warning is FILLED:
            filled.setdefault(at, []).append(column.name)
        elif warning and len(kept := warnings.setdefault(at, [])) < _MOST_WARNINGS:
            kept.append(f"column {column.name!r}: {warning}")
    return values
