"""Finds the table in a file as people and spreadsheets save it."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import islice

from pipit_model.inputs import cells, dates
from pipit_model.inputs.binary_sheets import binary_sheets
from pipit_model.inputs.errors import Fault, InputError, InputTooLargeError, listed
from pipit_model.inputs.footers import without_footer
from pipit_model.inputs.sheets import Record, Sheet, Source
from pipit_model.inputs.text_sheets import text_sheets

_ROWS_SEARCHED = 50  # for the header and the delimiter
_CELLS_AT_ONCE = 100_000


class TableFile:
    """Reads a part at a time, since cells take many times the memory of their text."""

    def __init__(self, source: Source | bytes, names: Sequence[str]) -> None:
        """The header is the row that holds most of `names`. Whatever is above it is a title."""
        source = Source(source) if isinstance(source, bytes) else source
        keys = {cells.name_key(name) for name in names}
        sheets = binary_sheets(source) or text_sheets(source)
        tried = ((sheet, *_try_sheet(sheet, keys)) for sheet in sheets)
        self._sheet, _, top, below = max(tried, key=lambda found: found[1])
        self._above, self._header_row = len(top), top[-1].cells if top else []
        self.header = cells.computed(self._header_row.copy())
        while self.header and not self.header[-1]:
            self.header.pop()
        if self._sheet.may_name_rows and _names_rows(self._header_row, below):
            self.header.insert(0, "")
        self._notes = dict.fromkeys(filter(None, [self._sheet.note]))
        if top[:-1]:
            self._note(f"what is above the header on line {top[-1].line} is taken for a title")
        self._orders: dict[int, set[bool]] = {}

    @property
    def notes(self) -> list[str]:
        """What was assumed or left out. Complete once the last row has been read."""
        return list(self._notes)

    def _note(self, text: str) -> None:
        self._notes[text] = None

    def __iter__(self) -> Iterator[Record]:
        """The rows below the header. If there is one, they are as wide as it."""
        header, is_empty = self.header, True
        repeated = None if _is_numbers(header) else self._header_row
        empty_line = 0  # of the first empty row that follows a row of the table

        def filled() -> Iterator[Record]:
            nonlocal empty_line
            for record in self._sheet.records():
                if record.cells:
                    yield record
                elif not (is_empty or empty_line):
                    empty_line = record.line

        for record in without_footer(islice(filled(), self._above, None), len(header), self._note):
            if record.cells == repeated:  # joining two files repeats the header
                self._note("repeats of the header are left out")
                continue
            if 0 < empty_line < record.line:
                self._note(f"empty rows are left out, such as line {empty_line}")
            is_empty = False
            yield self._fit(record) if header and len(record.cells) != len(header) else record
        if is_empty:
            raise InputError(f"the table {'has a header but no rows' if header else 'is empty'}")

    def _fit(self, record: Record) -> Record:
        (line, row, fault, inner_breaks), width = record, len(self.header)
        is_short = len(row) < width and self._sheet.delimiter  # a workbook omits empty cells
        if not fault and (is_short or any(row[width:])):
            fault = Fault(f"{misfit(len(row), self.header)}, as in the header", line=line)
        return Record(line, row[:width] + [""] * (width - len(row)), fault, inner_breaks)

    def parts(self, most_rows: int) -> Iterator["TablePart"]:
        records, first = iter(self), 0
        while part := list(_limited(records, most_rows)):
            yield TablePart(part, self, first)
            first += len(part)

    def find(self, name: str) -> int | None:
        """The position of the column with this name."""
        alike = self._positions.get(cells.name_key(name), [])
        found = [at for at in alike if self.header[at] == name] or alike
        if len(found) > 1:
            raise InputError(
                f"columns {found[0] + 1} and {found[1] + 1} are both named {name!r}: rename one"
            )
        return found[0] if found else None

    def require(self, names: Sequence[str]) -> list[int]:
        """The positions of these columns."""
        found = [self.find(name) for name in names]
        if absent := [name for name, at in zip(names, found, strict=True) if at is None]:
            top = self.header or next(iter(self)).cells
            raise InputError(f"the header {lacks(absent)}; it has {listed(top)}")
        return [at for at in found if at is not None]

    def decimal_mark(self, column: int) -> str | None:
        """The mark that the column's unambiguous numbers use, or else the file's. None if mixed."""
        by_column, with_commas = self._punctuation
        marks = by_column.get(column) or set[str]().union(*by_column.values())
        if len(marks) == 1:
            return next(iter(marks))
        # Semicolons are the sign of a country where 1.234 may well be a whole number.
        is_doubtful = self._sheet.delimiter == ";" or "," in marks or column in with_commas
        return None if is_doubtful else "."

    def day_first(self, column: int) -> bool | None:
        """Whether the column's unambiguous dates begin with the day. None if they do not show."""
        if column not in self._orders:
            texts = (row[column] for _, row, fault, _ in self if not fault and column < len(row))
            self._orders[column] = dates.orders(texts)
        return next(iter(self._orders[column])) if len(self._orders[column]) == 1 else None

    @cached_property
    def _positions(self) -> dict[str, list[int]]:
        positions: dict[str, list[int]] = {}
        for at, name in enumerate(self.header):
            positions.setdefault(cells.name_key(name), []).append(at)
        return positions

    @cached_property
    def _punctuation(self) -> tuple[dict[int, set[str]], set[int]]:
        """Each column's decimal marks, and the columns that hold a comma."""
        marks, with_commas = defaultdict[int, set[str]](set), set()
        for part in self.parts(_CELLS_AT_ONCE):
            rows = (record.cells for record in part.records if not record.fault)
            for column, texts in enumerate(zip(*rows, strict=False)):
                if has_comma := "," in "".join(texts):
                    with_commas.add(column)
                if has_comma or "." not in marks[column]:
                    marks[column] |= cells.decimal_marks(texts)
        return marks, with_commas


@dataclass(frozen=True)
class TablePart:
    """Consecutive rows of a file, which may be all of them."""

    records: list[Record]
    file: TableFile
    first: int = 0  # how many rows come before these

    @classmethod
    def read(cls, source: Source | bytes, names: Sequence[str]) -> "TablePart":
        file = TableFile(source, names)
        return cls(list(file), file)

    def place(self, row: int) -> str:
        return f"row {self.first + row + 1} (line {self.records[row].line})"

    def texts(self, column: int) -> list[str]:
        texts = [row[column] if column < len(row) else "" for _, row, _, _ in self.records]
        return cells.computed(texts)

    def select(self, types: Mapping[str, str]) -> tuple[list[list[str]], dict[int, Fault]]:
        """The columns of these names and types, and the faults of rows.

        Cells whose meaning depends on the rest of the file are rewritten so that it does not.
        """
        names = list(types)
        faults = {at: record.fault for at, record in enumerate(self.records) if record.fault}
        has_header = self.file.header or (not self.first and _are_names(self.records[0], types))
        positions = self.file.require(names) if has_header else range(len(names))
        for at, record in enumerate(() if self.file.header else self.records):
            if len(record.cells) != len(names):
                cause = f"{misfit(len(record.cells), names)}: {listed(names)}"
                faults.setdefault(at, Fault(f"{cause}; and no header names the model's columns"))
        by_column = list(map(self.texts, positions))
        for name, column, texts in zip(names, positions, by_column, strict=True):
            if types[name] == "number":
                self._settle_numbers(name, column, texts, faults)
            elif types[name] == "date":
                self._settle_dates(column, texts)
        return by_column, faults

    def _settle_numbers(
        self, name: str, column: int, texts: list[str], faults: dict[int, Fault]
    ) -> None:
        if not (doubtful := set(filter(cells.is_ambiguous, set(texts)))):
            return
        if mark := self.file.decimal_mark(column):
            settled = {text: cells.settle(text, mark) for text in doubtful}
            texts[:] = map(settled.get, texts, texts)
            return
        for at in (at for at, text in enumerate(texts) if text in doubtful and at not in faults):
            cause = (
                f"{texts[at]!r} may have a decimal mark or a thousands separator, and the other "
                "numbers do not settle which. Write it without a separator, or with a fourth "
                "decimal"
            )
            faults[at] = Fault(cause, name)

    def _settle_dates(self, column: int, texts: list[str]) -> None:
        doubtful = set(filter(dates.is_ambiguous, set(texts)))
        if doubtful and (day_first := self.file.day_first(column)) is not None:
            settled = {text: dates.settle(text, day_first) for text in doubtful}
            texts[:] = map(settled.get, texts, texts)


def lacks(absent: Sequence[str]) -> str:
    return f"lacks the column{'s' * (len(absent) > 1)} {listed(absent)}"


def misfit(count: int, names: Sequence[str]) -> str:
    """How a row of so many cells differs from these columns."""
    if count < len(names):
        return f"has {count} cells and ends before column {names[count]!r}; expected {len(names)}"
    return f"has {count} cells and runs past the last column, {names[-1]!r}; expected {len(names)}"


def _are_names(record: Record, types: Mapping[str, str]) -> bool:
    """Whether a row has only words where numbers belong, as the header of other columns would."""
    texts = [x for x, kind in zip(record.cells, types.values(), strict=False) if kind == "number"]
    are_words = (cells.parse_amount(x) is None and not cells.is_missing(x) for x in texts)
    return len(texts) > 1 and all(are_words)


def _limited(records: Iterable[Record], most: int) -> Iterator[Record]:
    """The next `most` records, or fewer if they are wide or long."""
    count = 0
    for record in islice(records, most):
        yield record
        count += len(record.cells) + sum(map(len, record.cells)) // 50
        if count > _CELLS_AT_ONCE:
            return


def _try_sheet(sheet: Sheet, keys: set[str]) -> tuple[tuple[int, int], list[Record], list[Record]]:
    """How well the sheet fits the names, its rows down to the header, and some of those below."""
    top: list[Record] = []
    try:
        filled = (record for record in sheet.records() if record.cells)
        top.extend(_limited(filled, _ROWS_SEARCHED))  # which keeps those before an error
    except InputTooLargeError:
        raise
    except InputError:
        pass  # most likely the wrong delimiter; if not, reading in full reports it
    rows = [record.cells for record in top]
    matches, position = _find_header(rows, keys)
    fit = matches, _regularity(rows) if sheet.delimiter else 0
    end = position + 1 if matches else 0
    return fit, top[:end], top[end:]


def _names_rows(header: list[str], below: list[Record]) -> bool:
    """Whether each row has one cell more than the header, and begins with a name of its own."""
    rows = [record.cells for record in below if record.cells != header]
    return (
        bool(header)
        and all(len(row) == len(header) + 1 for row in rows)
        and any(row[-1] for row in rows)  # or each merely ends in a delimiter
        and len({row[0] for row in rows}) == len(rows)
    )


def _find_header(rows: list[list[str]], keys: set[str]) -> tuple[int, int]:
    """How many of the names the best row holds, and its position."""
    widths = [sum(map(bool, row)) for row in rows]
    best, best_position, is_below_numbers = 0, 0, False
    for position, row in enumerate(rows):
        if max(widths) > 1 and widths[position] == 1:  # a title
            continue
        matches = len(keys.intersection(map(cells.name_key, row)))
        # Where columns are named 0, 1 and so on, a row of data can look like the header.
        is_numbers = _is_numbers(row)
        is_better = matches > best or (
            # A title may name a column too, but it is narrower.
            matches == best
            and widths[position] > widths[best_position]
            and all(cells.parse_number(cell) is None for cell in row)
        )
        if is_better and not (is_numbers and is_below_numbers):
            best, best_position = matches, position
        is_below_numbers |= is_numbers
    return best, best_position


def _is_numbers(row: list[str]) -> bool:
    return all(cells.parse_number(cell) is not None for cell in row if cell)


def _regularity(rows: list[list[str]]) -> int:
    """How many rows split into the same number of cells."""
    return max(Counter(len(row) for row in rows if len(row) > 1).values(), default=0)
