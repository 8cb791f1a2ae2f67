"""From a table's rows to the features that a network takes, in training and serving alike."""

import math
import reprlib
from collections.abc import Callable, Mapping, Sequence, Sized
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from pipit_model.inputs import cells
from pipit_model.inputs.errors import InputError
from pipit_model.inputs.table_files import TablePart

Row = Sequence[object] | Mapping[str, object]

FLOAT32_MAX = float(np.finfo(np.float32).max)


@dataclass(frozen=True)
class NumberColumn:
    """One feature: (value - mean) / std."""

    name: str
    mean: float = 0.0
    std: float = 1.0
    fill: float | None = None  # stands in for a missing value; None refuses one

    @property
    def width(self) -> int:
        return 1

    def encode(self, cell: object) -> list[float]:
        value = cell if type(cell) in (int, float) and cell == cell else self._read(cell)
        if not isinstance(value, int | float) or isinstance(value, bool):
            raise InputError(f"expected a number, got {_shown(cell)}")
        if abs(value) > FLOAT32_MAX or abs(scaled := (value - self.mean) / self.std) > FLOAT32_MAX:
            raise InputError(f"expected a number that fits float32 when scaled, got {cell!r:.60}")
        return [scaled]

    def _read(self, cell: object) -> object:
        if isinstance(cell, np.generic):
            cell = cell.item()
        if _is_missing(cell):
            if self.fill is None:
                raise InputError(f"expected a number, got {cell!r}: this model takes no gaps")
            return self.fill
        if not isinstance(cell, str):
            return cell
        if "," in cell and cells.is_ambiguous(cell):
            raise InputError(f"the comma in {cell!r} is ambiguous; expected a plain number")
        return cells.parse_number(cell)


@dataclass(frozen=True)
class CategoryColumn:
    """One feature for each category, of which one is 1. None is the category of missing values."""

    name: str
    categories: tuple[str | None, ...]

    @property
    def width(self) -> int:
        return len(self.categories)

    def encode(self, cell: object) -> list[float]:
        features = [0.0] * self.width
        if (position := self.position(cell)) is not None:
            features[position] = 1.0
        return features

    def position(self, cell: object) -> int | None:
        missing = _is_missing(cell)
        text = cells.tidy(_shown(cell) if isinstance(cell, list | dict) else str(cell))
        # An exported model may have a category that is spelled like a gap, such as "none".
        if isinstance(cell, str) or not missing:
            for spelling in (text, cells.value_key(text)):
                if spelling in self._positions:
                    return self._positions[spelling]
        if missing:
            return self._positions.get(None)
        if (number := cells.parse_number(text)) is not None and number in self._positions:
            return self._positions[number]
        known = [repr(name) for name in self.categories if name is not None]
        listed = ", ".join(known[:20]) + (", ..." if len(known) > 20 else "")
        raise InputError(f"expected one of {listed}; got {_shown(cell)}")

    @cached_property
    def _positions(self) -> dict[str | float | None, int]:
        positions: dict[str | float | None, int] = {}
        for at, name in enumerate(self.categories):
            if name is not None:
                positions.setdefault(cells.value_key(name), at)
                if (number := cells.parse_number(name)) is not None:
                    positions.setdefault(number, at)  # JSON sends the code "3" as 3.0
        return positions | {name: at for at, name in enumerate(self.categories)}


Column = NumberColumn | CategoryColumn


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

    def encode(self, rows: Sequence[Row], first: int = 0) -> NDArray[np.float32]:
        """Rows, each a list of cells or a dict keyed by column name, as [N, features].

        `first` is how many came before these, for the messages.
        """
        plain = self._encode_plain_numbers(rows)
        return self._encode(rows, lambda at: f"row {first + at + 1}") if plain is None else plain

    def read_csv(self, data: bytes) -> NDArray[np.float32]:
        """A CSV or TSV file as [N, features]. Without a header, its columns must be in order."""
        return self.encode_part(TablePart.read(data, self.names))

    def encode_part(self, part: TablePart) -> NDArray[np.float32]:
        if part.header:
            found = [part.find(name) for name in self.names]
            if None in found:
                raise InputError(f"the header {self._lacks(found)}; it has {_list(part.header)}")
            positions = [at for at in found if at is not None]
        else:
            for at, row in enumerate(part.rows):
                self._check_length(
                    row, f"no header names the model's columns, and {part.place(at)}"
                )
            positions = list(range(len(self.columns)))
        values = [
            part.numbers(at, column.name) if isinstance(column, NumberColumn) else part.texts(at)
            for at, column in zip(positions, self.columns, strict=True)
        ]
        rows = list(map(list, zip(*values, strict=True)))
        plain = self._encode_plain_numbers(rows)
        return self._encode(rows, part.place) if plain is None else plain

    @cached_property
    def _scaling(self) -> NDArray[np.float64] | None:
        """The means and the deviations [2, columns], if every column is a number."""
        pairs = [(own.mean, own.std) for own in self.columns if isinstance(own, NumberColumn)]
        return np.array(pairs, np.float64).T if len(pairs) == len(self.columns) else None

    def _encode_plain_numbers(self, rows: Sequence[Row]) -> NDArray[np.float32] | None:
        """The usual case, all at once. None leaves gaps and faults to be found cell by cell."""
        if self._scaling is None:
            return None
        rows = [list(map(row.get, self.names)) if type(row) is dict else row for row in rows]
        if not all(
            type(row) is list
            and len(row) == len(self.columns)
            and {*map(type, row)} <= {int, float}
            for row in rows
        ):
            return None
        try:
            values = np.array(rows, np.float64)
        except OverflowError:
            return None
        if not (values.size and np.abs(values).max() <= FLOAT32_MAX):
            return None
        mean, std = self._scaling
        scaled = (values - mean) / std
        return scaled.astype(np.float32) if np.abs(scaled).max() <= FLOAT32_MAX else None

    def _encode(self, rows: Sequence[Row], place: Callable[[int], str]) -> NDArray[np.float32]:
        if not len(rows):
            raise InputError("there are no rows to classify")
        encoded = []
        for at, row in enumerate(rows):
            features: list[float] = []
            for column, cell in zip(self.columns, self._cells(row, place(at)), strict=True):
                try:
                    features += column.encode(cell)
                except InputError as error:
                    raise InputError(f"{place(at)}, column {column.name!r}: {error}") from None
            encoded.append(np.array(features, np.float32))
        return np.stack(encoded)

    def _cells(self, row: object, place: str) -> Sequence[object]:
        if isinstance(row, Mapping):
            return self._named_cells(row, place)
        if isinstance(row, np.ndarray):
            if row.ndim:
                self._check_length(row, place)
            row = row.tolist()
        if not isinstance(row, Sequence) or isinstance(row, str | bytes):
            raise InputError(f"{place} is {_shown(row)}; expected a list of cells or an object")
        self._check_length(row, place)
        return row

    def _named_cells(self, row: Mapping[str, object], place: str) -> list[object]:
        """Other keys, such as an id or the label, are passed over. A typo shows as a lack."""
        if all(name in row for name in self.names):
            return [row[name] for name in self.names]
        spellings: dict[str, list[str]] = {}
        for key in row:
            spellings.setdefault(cells.name_key(str(key)[: cells.MAX_CELL_CHARACTERS]), []).append(
                key
            )
        found = [[n] if n in row else spellings.get(cells.name_key(n)) for n in self.names]
        if None in found:
            raise InputError(
                f"{place} {self._lacks(found)} (a missing value is null); it has {_list(list(row))}"
            )
        if twice := next((keys for keys in found if keys and len(keys) > 1), None):
            raise InputError(f"{place} names one column twice: {_list(twice)}")
        return [row[keys[0]] for keys in found if keys]

    def _check_length(self, row: Sized, place: str) -> None:
        if len(row) == len(self.names):
            return
        if len(row) < len(self.names):
            fault = f"ends before column {self.names[len(row)]!r}"
        else:
            fault = f"runs past the last column, {self.names[-1]!r}"
        raise InputError(
            f"{place} has {len(row)} cells and {fault}; expected {len(self.names)}: "
            f"{_list(self.names)}"
        )

    def _lacks(self, found: Sequence[object]) -> str:
        absent = [name for name, at in zip(self.names, found, strict=True) if at is None]
        return f"lacks the column{'s' * (len(absent) > 1)} {_list(absent)}"


def _is_missing(cell: object) -> bool:
    if isinstance(cell, str):
        if len(cell) > cells.MAX_CELL_CHARACTERS:
            limit = f"the limit is {cells.MAX_CELL_CHARACTERS:,}"
            raise InputError(f"the cell has {len(cell):,} characters; {limit}")
        return cells.is_missing(cell)
    return cell is None or (isinstance(cell, float) and math.isnan(cell))


def _shown(value: object) -> str:
    """Only its beginning is looked at, since it may be huge."""
    return f"{value[:60]!r:.60}" if isinstance(value, str) else reprlib.repr(value)[:60]


def _list(names: Sequence[str]) -> str:
    return ", ".join(f"{_shown(name):.40}" for name in names[:10]) + (
        ", ..." if len(names) > 10 else ""
    )
