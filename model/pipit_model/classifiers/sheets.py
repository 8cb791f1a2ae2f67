"""Reads CSV and TSV files as people and spreadsheets save them."""

import csv
import io
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import islice

import charset_normalizer

from pipit_model.classifiers import cells
from pipit_model.classifiers.errors import InputError

# The comma comes last and so loses ties, because it also turns up inside numbers.
_DELIMITERS = "\t;|,"
_ENCODINGS = ["utf_8", "utf_16", "utf_32", "cp1252"]
_ROWS_SEARCHED = 50  # for the header and the delimiter

_Record = tuple[int, list[str]]  # the line on which a row ends, and its cells


@dataclass(frozen=True)
class Sheet:
    header: list[str]  # empty if no row holds any of the names that were looked for
    rows: list[list[str]]  # all as wide as the header, if there is one
    lines: list[int]
    delimiter: str

    @classmethod
    def read(cls, data: bytes, names: Sequence[str]) -> "Sheet":
        """The header is the row that holds most of `names`. Whatever is above it is a title."""
        text = _decode(data)
        keys = {cells.name_key(name) for name in names}
        tops = {mark: _top_rows(text, mark) for mark in _DELIMITERS}
        found = {mark: _find_header(top, keys) for mark, top in tops.items()}
        delimiter = max(_DELIMITERS, key=lambda mark: (found[mark][0], _regularity(tops[mark])))
        records = list(_records(text, delimiter))
        matches, position = found[delimiter]
        header = records[position][1] if matches else []
        if header:
            records = records[position + 1 :]
            if not _is_numbers(header):  # joining two files repeats the header
                records = [record for record in records if record[1] != header]
            while not header[-1]:
                header.pop()
            records = [(line, _fit(row, header, line)) for line, row in records]
        if not records:
            raise InputError(
                "the table has a header but no rows" if header else "the table is empty"
            )
        return cls(header, [row for _, row in records], [line for line, _ in records], delimiter)

    def place(self, row: int) -> str:
        return f"row {row + 1} (line {self.lines[row]})"

    def find(self, name: str) -> int | None:
        """The position of the column with this name."""
        key = cells.name_key(name)
        found = [at for at, other in enumerate(self.header) if other == name] or self._keys.get(key)
        if found and len(found) > 1:
            raise InputError(
                f"columns {found[0] + 1} and {found[1] + 1} are both named {name!r}: rename one"
            )
        return found[0] if found else None

    def texts(self, column: int) -> list[str]:
        return [row[column] for row in self.rows]

    def numbers(self, column: int, name: str) -> list[float | str]:
        """A column with its numbers parsed. Any other cell stays text."""
        texts = self.texts(column)
        doubtful = next((at for at, text in enumerate(texts) if cells.is_ambiguous(text)), None)
        decimal = "." if doubtful is None else self._decimal_mark(texts, doubtful, name)
        parsed = {text: cells.parse_number(text, decimal) for text in set(texts)}
        return [text if (number := parsed[text]) is None else number for text in texts]

    def _decimal_mark(self, texts: list[str], doubtful: int, name: str) -> str:
        marks = cells.decimal_marks(texts) or self._marks_in_file
        if len(marks) == 1:
            return next(iter(marks))
        # Semicolons are the sign of a country where 1.234 may well be a whole number.
        if self.delimiter != ";" and "," not in marks and not any("," in text for text in texts):
            return "."
        raise InputError(
            f"{self.place(doubtful)}, column {name!r}: {texts[doubtful]!r} may have a decimal mark "
            "or a thousands separator, and the other numbers do not settle which. Write it "
            "without a separator, or with a fourth decimal"
        )

    @cached_property
    def _marks_in_file(self) -> set[str]:
        return cells.decimal_marks(text for row in self.rows for text in row)

    @cached_property
    def _keys(self) -> dict[str, list[int]]:
        positions: dict[str, list[int]] = {}
        for at, name in enumerate(self.header):
            positions.setdefault(cells.name_key(name), []).append(at)
        return positions


def _decode(data: bytes) -> str:
    match = charset_normalizer.from_bytes(data, cp_isolation=_ENCODINGS, threshold=100).best()
    if match is None or "\0" in str(match):
        cause = "holds NUL bytes" if b"\0" in data else "has an unknown encoding"
        raise InputError(f"the table is not text, since it {cause}: save it as CSV in UTF-8")
    return str(match).rstrip("\x1a")  # DOS's end-of-file mark


def _records(text: str, delimiter: str) -> Iterator[_Record]:
    """The rows that hold anything."""
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True)
    try:
        for row in reader:
            if any(tidied := [cells.tidy(cell) for cell in row]):
                yield reader.line_num, tidied
    except csv.Error as error:
        raise InputError(f"line {reader.line_num}: {error}. Is a quote left open?") from None


def _top_rows(text: str, delimiter: str) -> list[list[str]]:
    rows = []
    try:
        for _, row in islice(_records(text, delimiter), _ROWS_SEARCHED):
            rows.append(row)
    except InputError:
        pass  # most likely the wrong delimiter; if not, reading in full reports it
    return rows


def _find_header(rows: list[list[str]], keys: set[str]) -> tuple[int, int]:
    """How many of the names the best row holds, and its position."""
    widest = max((sum(map(bool, row)) for row in rows), default=0)
    best = (0, 0)
    above: list[list[str]] = []
    for position, row in enumerate(rows):
        if widest > 1 and sum(map(bool, row)) == 1:  # a title
            continue
        matches = len(keys.intersection(map(cells.name_key, row)))
        # Where columns are named 0, 1 and so on, a row of data can look like the header.
        if matches > best[0] and not (_is_numbers(row) and any(map(_is_numbers, above))):
            best = (matches, position)
        above.append(row)
    return best


def _is_numbers(row: list[str]) -> bool:
    return all(cells.parse_number(cell) is not None for cell in row if cell)


def _regularity(rows: list[list[str]]) -> int:
    """How many rows split into the same number of cells."""
    return max(Counter(len(row) for row in rows if len(row) > 1).values(), default=0)


def _fit(row: list[str], header: list[str], line: int) -> list[str]:
    if len(row) < len(header):
        raise InputError(
            f"the row on line {line} has {len(row)} cells and ends before column "
            f"{header[len(row)]!r}; expected {len(header)}, as in the header"
        )
    if any(row[len(header) :]):
        raise InputError(
            f"the row on line {line} has {len(row)} cells and runs past the last column, "
            f"{header[-1]!r}; expected {len(header)}, as in the header"
        )
    return row[: len(header)]
