"""Reads the values that a worksheet shows.

openpyxl finds the sheets and the date formats. Its own rows hide formulas and merged cells, and
take twice as long, so the cells are read here.
"""

import heapq
from collections.abc import Callable, Iterator
from functools import cached_property, partial
from typing import IO, NamedTuple
from xml.etree.ElementTree import Element, iterparse

from openpyxl.reader.excel import ExcelReader
from openpyxl.styles.stylesheet import apply_stylesheet
from openpyxl.utils import column_index_from_string, get_column_letter, range_boundaries
from openpyxl.utils.datetime import from_excel, from_ISO8601
from openpyxl.utils.escape import unescape
from openpyxl.xml.constants import SHARED_STRINGS, SHEET_MAIN_NS

from pipit_model.inputs import cells

_BLOCK_BYTES = 1 << 16
_ROW, _VALUE, _FORMULA, _INLINE, _TEXT, _RUN, _SHARED, _MERGE, _CALCULATION = (
    f"{{{SHEET_MAIN_NS}}}{name}"
    for name in ("row", "v", "f", "is", "t", "r", "si", "mergeCell", "calcPr")
)


class _Merge(NamedTuple):
    """Its value belongs to its first column, so that a title across the table stays one cell."""

    column: int
    last_row: int


class Workbook:
    def __init__(self, file: IO[bytes], check: Callable[[], None]) -> None:
        """`check` is called often, and may raise to end the work."""
        reader = ExcelReader(file, read_only=True, data_only=True, keep_links=False)
        reader.read_manifest()
        reader.read_workbook()
        apply_stylesheet(reader.archive, reader.wb)
        self.archive, self._parser, self._check = reader.archive, reader.parser, check
        self._epoch = reader.wb.epoch
        self._dates, self._durations = (
            set(map(str, vars(reader.wb)[name])) for name in ("_date_formats", "_timedelta_formats")
        )
        part = next((x for x in reader.package.Override if x.ContentType == SHARED_STRINGS), None)
        self._texts = list(map(_text, self.elements(part.PartName[1:], _SHARED))) if part else []

    def visible_sheets(self) -> list["Worksheet"]:
        return [
            Worksheet(self, sheet.name, link.target)
            for sheet, link in self._parser.find_sheets()
            if sheet.state == "visible" and link.Type.endswith("/worksheet")
        ]

    def elements(self, path: str, tag: str) -> Iterator[Element]:
        """Those of one kind in a file of the archive. Each is emptied once the next is wanted."""
        with self.archive.open(path) as xml:
            for _, element in iterparse(xml):
                if (found := element.tag) == tag or found == _ROW:
                    self._check()
                    if found == tag:
                        yield element
                    element.clear()

    def value(self, cell: Element) -> object:
        """None if it is empty, and `cells.UNCOMPUTED` for a formula that nothing has computed."""
        kind, stored = cell.get("t", "n"), cell.findtext(_VALUE)
        if kind == "inlineStr":
            return None if (text := cell.find(_INLINE)) is None else _text(text)
        if stored in (None, "", "0") and cell.find(_FORMULA) is not None:
            # XlsxWriter stores 0 for each formula, and asks for a calculation on opening.
            is_placeholder = not stored or self._awaits_calculation
            if stored is None or (kind != "str" and is_placeholder):  # a text may well be empty
                return cells.UNCOMPUTED
        if not stored:
            return None
        if kind == "n":
            number = int(stored) if stored.lstrip("-").isdecimal() else float(stored)
            return self._date(number, style) if (style := cell.get("s")) in self._dates else number
        if kind == "s":
            return self._texts[int(stored)]
        if kind == "b":
            return bool(int(stored))
        return from_ISO8601(stored) if kind == "d" else stored

    def _date(self, days: float, style: str | None) -> object:
        try:
            return from_excel(days, self._epoch, timedelta=style in self._durations)
        except (OverflowError, ValueError):
            return "#VALUE!"

    @cached_property
    def _awaits_calculation(self) -> bool:
        """From the XML, since openpyxl takes the attribute's absence for true."""
        settings = self.elements(self._parser.workbook_part_name, _CALCULATION)
        return any(found.get("fullCalcOnLoad") in ("1", "true") for found in settings)


class Worksheet:
    def __init__(self, book: Workbook, title: str, path: str) -> None:
        self._book, self.title, self._path = book, title, path

    def rows(self) -> Iterator[tuple[int, list[object]]]:
        """The number and the values of each row that holds any. A merged range adds no row."""
        merges, number = self._merges, 0
        endings: list[tuple[int, int]] = []  # a heap of the open ranges' last rows and columns
        merged: dict[int, object] = {}  # their values, by column
        for row in self._book.elements(self._path, _ROW):
            number = int(float(row.get("r", number + 1)))
            if not (values := self._values(row, number)):
                continue
            while endings and endings[0][0] < number:
                merged.pop(heapq.heappop(endings)[1], None)
            for column, last_row in merges.get(number, ()):
                if column in values and column not in merged:
                    merged[column] = values[column]
                    heapq.heappush(endings, (last_row, column))
            values |= merged
            yield number, list(map(values.get, range(1, max(values) + 1)))

    def _values(self, row: Element, number: int) -> dict[int, object]:
        """By column."""
        values, column, value_of = dict[int, object](), 0, self._book.value
        for cell in row:
            name = cell.get("r")
            column = column_index_from_string(name.rstrip("0123456789")) if name else column + 1
            if (value := value_of(cell)) is cells.UNCOMPUTED:
                values[column] = f"{value}{get_column_letter(column)}{number}"
            elif value is not None and value != "":
                values[column] = value
        return values

    @cached_property
    def _merges(self) -> dict[int, list[_Merge]]:
        """By their first row. The file lists them after the last row, so they take a pass."""
        merges: dict[int, list[_Merge]] = {}
        with self._book.archive.open(self._path) as xml:
            if not _mentions(xml, b"mergeCell"):  # far quicker than parsing
                return merges
        for found in self._book.elements(self._path, _MERGE):
            column, row, _, last_row = range_boundaries(found.attrib["ref"])
            if column and row and last_row and last_row > row:
                merges.setdefault(row, []).append(_Merge(column, last_row))
        return merges


def _text(element: Element) -> str:
    """Of a plain or a formatted string, without the hints for its pronunciation."""
    if (text := element.findtext(_TEXT)) is None:
        text = "".join(run.findtext(_TEXT, "") for run in element.findall(_RUN))
    # Excel writes a line break as _x000D_. An escape can also spell what no text may hold.
    return (
        unescape(text).encode(errors="replace").decode().replace("\0", "") if "_x" in text else text
    )


def _mentions(xml: IO[bytes], word: bytes) -> bool:
    previous = b""
    for block in iter(partial(xml.read, _BLOCK_BYTES), b""):
        if word in previous[-len(word) :] + block:
            return True
        previous = block
    return False
