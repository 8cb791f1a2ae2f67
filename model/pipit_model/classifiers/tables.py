"""The types of a table's columns. Each turns one cell into the features that a network takes."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar

import numpy as np

from pipit_model.inputs import cells, dates
from pipit_model.inputs.errors import InputError, listed, shown

FLOAT32_MAX = float(np.finfo(np.float32).max)
NO_CATEGORY = -1

CellValue = tuple[float, str | None]  # a scaled value or a category's position, and a warning
FILLED = "filled"  # the warning for a gap that a stand-in took the place of
FAR_OUTSIDE = "is far outside the"  # in the warning for a value unlike all those of training

_SIMPLE = re.compile(r"-?[0-9]{1,20}(\.[0-9]{1,20})?")


@dataclass(frozen=True)
class _Scaled:
    """One feature: (value - mean) / std."""

    name: str
    mean: float = 0.0
    std: float = 1.0
    fill: float | None = None  # stands in for a missing value; None refuses one
    seen: tuple[float, float] | None = None  # the least and the most in training

    type: ClassVar[str]
    width: ClassVar[int] = 1

    @cached_property
    def bounds(self) -> tuple[float, float]:
        """A network's trend runs wild beyond these, so a value is held within them."""
        low, high = self.seen or (-math.inf, math.inf)
        return low - (high - low), high + (high - low)

    def _filled(self, cell: object) -> CellValue:
        if self.fill is None:
            raise InputError(f"expected a {self.type}, got {cell!r}: this model takes no gaps")
        return self._scale(self.fill, cell), FILLED

    def _scale(self, value: float, cell: object) -> float:
        if abs(value) > FLOAT32_MAX or abs(scaled := (value - self.mean) / self.std) > FLOAT32_MAX:
            raise InputError(f"expected a number that fits float32 when scaled, got {cell!r:.60}")
        return scaled


@dataclass(frozen=True)
class NumberColumn(_Scaled):
    # What cells may carry, such as "%", "$" or "mm". Empty allows any currency or "%"; None, none.
    unit: str | None = None

    type: ClassVar[str] = "number"

    @cached_property
    def plausible(self) -> tuple[float, float]:
        """A value beyond these gets a warning. It is often in another unit, or stands for a gap."""
        low, high = self.seen or (-math.inf, math.inf)
        least, most = low - (high - low) / 2, high + (high - low) / 2
        if low >= 0:  # a wide range, as of incomes, would else reach far below 0
            least = max(least, low / 10 if low > high / 1000 else 0)
        return least, most

    def read(self, cell: Any) -> CellValue:
        value = cell if type(cell) in (int, float) and cell == cell else self._value(cell)
        if value is FILLED:
            return self._filled(cell)
        if not isinstance(value, int | float) or isinstance(value, bool):
            raise InputError(f"expected a number, got {shown(cell)}")
        scaled, (least, most) = self._scale(value, cell), self.plausible
        if least <= value <= most or not self.seen:
            return scaled, None
        warning = f"{value:g} {FAR_OUTSIDE} {self.seen[0]:g} to {self.seen[1]:g} of training"
        low, high = self.bounds
        return self._scale(min(max(value, low), high), cell), warning

    def _value(self, cell: object) -> object:
        if type(cell) is str and _SIMPLE.fullmatch(cell):
            return float(cell)
        if isinstance(cell, np.generic):
            cell = cell.item()
        if is_gap(cell):
            return FILLED
        if not isinstance(cell, str):
            return cell
        if "," in cell and cells.is_ambiguous(cell):
            raise InputError(f"the comma in {cell!r} is ambiguous; expected a plain number")
        numeral, unit = (cell, "") if self.unit is None else cells.split_unit(cell)
        if unit and not self._takes(unit):
            expected = f"an amount in {self.unit}" if self.unit else "a number"
            raise InputError(f"expected {expected}, got {shown(cell)}")
        number = cells.parse_number(numeral)
        return number / 100 if number and unit == "%" else number

    def _takes(self, unit: str) -> bool:
        if self.unit:
            return cells.unit_key(unit) == cells.unit_key(self.unit)
        return not cells.is_measure(unit) or cells.names_unit(self.name, unit)

    def describe(self) -> dict[str, Any]:
        ends = dict(zip(("least", "most"), self.seen or (), strict=False))
        is_whole = ends and all(end % 1 == 0 for end in ends.values())  # as years and counts are
        example = str(round(self.mean)) if is_whole else f"{self.mean:.6g}"
        return {"name": self.name, "type": self.type, "example": example, **ends}


@dataclass(frozen=True)
class DateColumn(_Scaled):
    """Its values are days since 1970."""

    day_first: bool | None = None  # in a date like 01/02/2024; None refuses such a one

    type: ClassVar[str] = "date"

    def read(self, cell: Any) -> CellValue:
        if is_gap(cell):
            return self._filled(cell)
        text = cells.tidy(cell) if isinstance(cell, str) else ""
        if self.day_first is None and dates.is_ambiguous(text):
            raise InputError(
                f"{text!r} may begin with the day or the month: write it as YYYY-MM-DD"
            )
        if (days := dates.parse_date(text, bool(self.day_first))) is None:
            raise InputError(f"expected a date, such as 2024-12-31; got {shown(cell)}")
        (low, high), warning = self.bounds, None
        if self.seen:
            if not low <= days <= high:
                seen = " to ".join(map(dates.spell, self.seen))
                warning = f"{text} {FAR_OUTSIDE} {seen} of training"
            # New data is always later, and a network's trend soon runs wild.
            days = min(max(days, self.seen[0]), self.seen[1])
        return self._scale(days, cell), warning

    def describe(self) -> dict[str, Any]:
        return {"name": self.name, "type": self.type, "example": dates.spell(self.mean)}


@dataclass(frozen=True)
class CategoryColumn:
    """One feature for each category, of which one is 1. None is the category of missing values."""

    name: str
    categories: tuple[str | None, ...]
    fill: tuple[float, ...] | None = None  # the features of any other; None refuses another

    type: ClassVar[str] = "category"

    @property
    def width(self) -> int:
        return len(self.categories)

    def read(self, cell: Any) -> CellValue:
        missing = is_gap(cell)
        is_nested = isinstance(cell, Sequence | dict) and not isinstance(cell, str)
        text = cells.tidy(shown(cell) if is_nested else str(cell))
        # An exported model may have a category that is spelled like a gap, such as "none".
        if isinstance(cell, str) or not missing:
            for spelling in (text, cells.value_key(text)):
                if spelling in self._positions:
                    return self._positions[spelling], None
        if missing:
            position = self._positions.get(None, NO_CATEGORY)
            return position, FILLED if position == NO_CATEGORY else None
        if (number := cells.parse_number(text)) is not None and number in self._positions:
            return self._positions[number], None
        if self.fill is not None and not is_nested:
            return NO_CATEGORY, f"{shown(cell)} was not seen in training"
        raise InputError(f"expected one of {listed(self.known)}; got {shown(cell)}")

    def names(self, cell: object) -> bool:
        """Whether the cell spells one of the categories, even one that looks like a gap."""
        return isinstance(cell, str) and cells.value_key(cells.tidy(cell)) in self._positions

    def describe(self) -> dict[str, Any]:
        example, known = next(iter(self.known), ""), list(self.known)
        return {"name": self.name, "type": self.type, "example": example, "categories": known}

    @cached_property
    def known(self) -> list[str]:
        return [name for name in self.categories if name is not None]

    @cached_property
    def _positions(self) -> dict[str | float | None, int]:
        positions: dict[str | float | None, int] = {}
        for at, name in enumerate(self.categories):
            if name is not None:
                positions.setdefault(cells.value_key(name), at)
                if (number := cells.parse_number(name)) is not None:
                    positions.setdefault(number, at)  # JSON sends the code "3" as 3.0
        return positions | {name: at for at, name in enumerate(self.categories)}


Column = NumberColumn | DateColumn | CategoryColumn


def is_gap(cell: object) -> bool:
    if isinstance(cell, str):
        if len(cell) > cells.MAX_CELL_CHARACTERS:
            limit = f"the limit is {cells.MAX_CELL_CHARACTERS:,}"
            raise InputError(f"the cell has {len(cell):,} characters; {limit}")
        return cells.is_missing(cell)
    return cell is None or (isinstance(cell, float) and math.isnan(cell))
