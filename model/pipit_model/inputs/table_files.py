"""Reads CSV and TSV files as people and spreadsheets save them."""

import csv
import io
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import islice

import charset_normalizer

from pipit_model.inputs import cells
from pipit_model.inputs.errors import InputError

MAX_ROW_CHARACTERS = 2_000_000

# The comma comes last and so loses ties, because it also turns up inside numbers.
_DELIMITERS = "\t;|,"
_ENCODINGS = ["utf_8", "utf_16", "utf_32", "cp1252"]
_ROWS_SEARCHED = 50  # for the header and the delimiter
_CELLS_AT_ONCE = 100_000

_Record = tuple[int, list[str]]  # the line on which a row ends, and its cells


class TableFile:
    """Reads a part at a time, since cells take many times the memory of their text."""

    def __init__(
        self, data: bytes, names: Sequence[str], check: Callable[[], None] = lambda: None
    ) -> None:
        """The header is the row that holds most of `names`. Whatever is above it is a title.

        `check` is called for each line that is read, and may raise to end the work.
        """
        text = charset_normalizer.from_bytes(data, cp_isolation=_ENCODINGS, threshold=100).best()
        if text is None or "\0" in str(text):
            cause = "holds NUL bytes" if b"\0" in data else "has an unknown encoding"
            raise InputError(f"the table is not text, since it {cause}: save it as CSV in UTF-8")
        self._utf8, self._check = str(text).rstrip("\x1a").encode(), check  # DOS ends a file so
        del text
        keys = {cells.name_key(name) for name in names}
        found = {mark: self._try_delimiter(mark, keys) for mark in _DELIMITERS}
        self.delimiter = max(_DELIMITERS, key=lambda mark: found[mark][0])
        _, self._above, self._header_row = found[self.delimiter]
        self.header = self._header_row.copy()
        while self.header and not self.header[-1]:
            self.header.pop()

    def __iter__(self) -> Iterator[_Record]:
        """The rows below the header."""
        header, is_empty = self.header, True
        # Joining two files repeats the header.
        repeated = None if _is_numbers(header) else self._header_row
        for line, row in islice(self._records(self.delimiter), self._above, None):
            if row != repeated:
                is_empty = False
                yield line, _fit(row, header, line) if header else row
        if is_empty:
            raise InputError(
                "the table has a header but no rows" if header else "the table is empty"
            )

    def parts(self, most_rows: int) -> Iterator["TablePart"]:
        records, first = iter(self), 0
        while part := list(_a_few(records, most_rows)):
            yield TablePart.of(self, part, first)
            first += len(part)

    @cached_property
    def positions(self) -> dict[str, list[int]]:
        """Of the columns, by `name_key`."""
        positions: dict[str, list[int]] = {}
        for at, name in enumerate(self.header):
            positions.setdefault(cells.name_key(name), []).append(at)
        return positions

    @cached_property
    def punctuation(self) -> tuple[dict[int, set[str]], set[int]]:
        """Each column's decimal marks, or else the file's; and the columns that hold a comma."""
        marks, with_commas = defaultdict[int, set[str]](set), set()
        for part in self.parts(_CELLS_AT_ONCE):
            for column, texts in enumerate(zip(*part.rows, strict=False)):
                marks[column] |= cells.decimal_marks(texts)
                if any("," in text for text in texts):
                    with_commas.add(column)
        in_file = set[str]().union(*marks.values())
        return {column: own or in_file for column, own in marks.items()}, with_commas

    def _try_delimiter(self, mark: str, keys: set[str]) -> tuple[tuple[int, int], int, list[str]]:
        """How well it fits, how many rows come before the data, and the header."""
        top = []
        try:
            for _, row in _a_few(self._records(mark), _ROWS_SEARCHED):
                top.append(row)
        except InputError:
            pass  # most likely the wrong delimiter; if not, reading in full reports it
        matches, position = _find_header(top, keys)
        fit = matches, _regularity(top)
        return (fit, position + 1, top[position]) if matches else (fit, 0, [])

    def _records(self, delimiter: str) -> Iterator[_Record]:
        """The rows that hold anything."""
        text = io.TextIOWrapper(io.BytesIO(self._utf8), "utf-8", newline="")
        row_characters = 0

        def lines() -> Iterator[str]:
            nonlocal row_characters
            while line := text.readline(MAX_ROW_CHARACTERS + 1):
                self._check()
                if (row_characters := row_characters + len(line)) > MAX_ROW_CHARACTERS:
                    raise InputError(
                        f"line {reader.line_num + 1}: the row has more than the limit of "
                        f"{MAX_ROW_CHARACTERS:,} characters"
                    )
                yield line

        reader = csv.reader(lines(), delimiter=delimiter, skipinitialspace=True)
        try:
            for row in reader:
                row_characters = 0
                if any(tidied := list(map(cells.tidy, row))):
                    yield reader.line_num, tidied
        except csv.Error as error:
            raise InputError(f"line {reader.line_num}: {error}. Is a quote left open?") from None


@dataclass(frozen=True)
class TablePart:
    """Rows of a file: all of them, or a part."""

    header: list[str]  # empty if no row holds any of the names that were looked for
    rows: list[list[str]]  # all as wide as the header, if there is one
    lines: list[int]
    file: TableFile
    first: int = 0  # how many rows come before these

    @classmethod
    def read(cls, data: bytes, names: Sequence[str]) -> "TablePart":
        file = TableFile(data, names)
        return cls.of(file, list(file))

    @classmethod
    def of(cls, file: TableFile, records: list[_Record], first: int = 0) -> "TablePart":
        rows, lines = [row for _, row in records], [line for line, _ in records]
        return cls(file.header, rows, lines, file, first)

    def place(self, row: int) -> str:
        return f"row {self.first + row + 1} (line {self.lines[row]})"

    def find(self, name: str) -> int | None:
        """The position of the column with this name."""
        alike = self.file.positions.get(cells.name_key(name), [])
        found = [at for at in alike if self.header[at] == name] or alike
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
        distinct = dict.fromkeys(texts)
        doubtful = next(filter(cells.is_ambiguous, distinct), None)
        decimal = "." if doubtful is None else self._decimal_mark(column, doubtful, name)
        parsed = {text: cells.parse_number(text, decimal) for text in distinct}
        return [text if (number := parsed[text]) is None else number for text in texts]

    def _decimal_mark(self, column: int, doubtful: str, name: str) -> str:
        by_column, with_commas = self.file.punctuation
        marks = by_column.get(column, set())
        if len(marks) == 1:
            return next(iter(marks))
        # Semicolons are the sign of a country where 1.234 may well be a whole number.
        if self.file.delimiter != ";" and "," not in marks and column not in with_commas:
            return "."
        place = self.place(self.texts(column).index(doubtful))
        raise InputError(
            f"{place}, column {name!r}: {doubtful!r} may have a decimal mark "
            "or a thousands separator, and the other numbers do not settle which. Write it "
            "without a separator, or with a fourth decimal"
        )


def _a_few(records: Iterable[_Record], most: int) -> Iterator[_Record]:
    """So many, or fewer if they are wide."""
    count = 0
    for record in islice(records, most):
        yield record
        if (count := count + len(record[1])) > _CELLS_AT_ONCE:
            return


def _find_header(rows: list[list[str]], keys: set[str]) -> tuple[int, int]:
    """How many of the names the best row holds, and its position."""
    widest = max((sum(map(bool, row)) for row in rows), default=0)
    best = (0, 0)
    is_below_numbers = False
    for position, row in enumerate(rows):
        if widest > 1 and sum(map(bool, row)) == 1:  # a title
            continue
        matches = len(keys.intersection(map(cells.name_key, row)))
        # Where columns are named 0, 1 and so on, a row of data can look like the header.
        is_numbers = _is_numbers(row)
        if matches > best[0] and not (is_numbers and is_below_numbers):
            best = (matches, position)
        is_below_numbers |= is_numbers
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
