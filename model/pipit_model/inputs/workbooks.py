"""Reads the values that a worksheet shows. openpyxl's own rows hide formulas and merged cells."""

import heapq
from collections.abc import Callable, Iterator
from functools import cached_property, partial
from typing import IO, Any, NamedTuple
from xml.etree.ElementTree import Element
from xml.parsers import expat

from openpyxl.reader.excel import ExcelReader
from openpyxl.utils import get_column_letter, range_boundaries
from openpyxl.worksheet._reader import FORMULA_TAG, VALUE_TAG, WorkSheetParser

from pipit_model.inputs import cells

_BLOCK_BYTES = 1 << 16
_MERGE_TAG = "mergeCell"


class _Merge(NamedTuple):
    """Its value belongs to its first column, so that a title across the table stays one cell."""

    column: int
    last_row: int


class Workbook:
    def __init__(self, file: IO[bytes], check: Callable[[], None]) -> None:
        """`check` is called often, and may raise to end the work."""
        self._reader = ExcelReader(file, read_only=True, data_only=True, keep_links=False)
        self._reader.read()
        self.check = check

    def visible_sheets(self) -> list["Worksheet"]:
        sheets = self._reader.wb.worksheets
        return [Worksheet(self, sheet) for sheet in sheets if sheet.sheet_state == "visible"]

    def is_uncomputed(self, cell: Element) -> bool:
        """Whether this is a formula that no spreadsheet has computed."""
        if cell.find(FORMULA_TAG) is None or cell.get("t") == "inlineStr":
            return False
        stored = cell.findtext(VALUE_TAG)
        if cell.get("t") == "str":  # a text, which may well be empty
            return stored is None
        # XlsxWriter stores 0 for each formula, and asks for a calculation on opening.
        return not stored or (stored == "0" and self._awaits_calculation)

    @cached_property
    def _awaits_calculation(self) -> bool:
        """From the XML, since openpyxl takes the attribute's absence for true."""
        with self._reader.archive.open(self._reader.parser.workbook_part_name) as xml:
            settings = _elements(xml, "calcPr", self.check)
            return any(found.get("fullCalcOnLoad") in ("1", "true") for found in settings)


class Worksheet:
    def __init__(self, book: Workbook, sheet: Any) -> None:
        self.title: str = sheet.title
        self._book, self._sheet = book, sheet

    def rows(self) -> Iterator[tuple[int, list[object]]]:
        """The number and the values of each row that holds any. A merged range adds no row."""
        merges = self._merges
        endings: list[tuple[int, int]] = []  # a heap of the open ranges' last rows and columns
        merged: dict[int, object] = {}  # their values, by column
        with self._sheet._get_source() as xml:
            for number, parsed in _Parser(xml, self._book, self._sheet).parse():
                self._book.check()
                values = {x["column"]: x["value"] for x in parsed if x["value"] not in (None, "")}
                if not values:
                    continue
                while endings and endings[0][0] < number:
                    merged.pop(heapq.heappop(endings)[1], None)
                for column, last_row in merges.get(number, ()):
                    if column in values and column not in merged:
                        merged[column] = values[column]
                        heapq.heappush(endings, (last_row, column))
                values |= merged
                yield number, list(map(values.get, range(1, max(values) + 1)))

    @cached_property
    def _merges(self) -> dict[int, list[_Merge]]:
        """By their first row. The file lists them after the last row, so they take a pass."""
        merges: dict[int, list[_Merge]] = {}
        with self._sheet._get_source() as xml:
            if not _mentions(xml, _MERGE_TAG):  # far quicker than parsing
                return merges
            xml.seek(0)
            for found in _elements(xml, _MERGE_TAG, self._book.check):
                column, row, _, last_row = range_boundaries(found["ref"])
                if column and row and last_row and last_row > row:
                    merges.setdefault(row, []).append(_Merge(column, last_row))
        return merges


class _Parser(WorkSheetParser):
    """Marks each formula that has no stored value."""

    def __init__(self, xml: IO[bytes], book: Workbook, sheet: Any) -> None:
        formats = sheet.parent._date_formats, sheet.parent._timedelta_formats
        super().__init__(xml, sheet._shared_strings, True, sheet.parent.epoch, *formats)
        self._book = book

    def parse_row(self, row: Any) -> tuple[int, list[Any]]:
        number, parsed = super().parse_row(row)
        self.row_dimensions.clear()  # or it would keep the height and style of a million rows
        if next(row.iter(FORMULA_TAG), None) is not None:
            for element, cell in zip(row, parsed, strict=True):
                if self._book.is_uncomputed(element):
                    cell["value"] = f"{cells.UNCOMPUTED}{get_column_letter(cell['column'])}{number}"
        return number, parsed


def _blocks(xml: IO[bytes]) -> Iterator[bytes]:
    return iter(partial(xml.read, _BLOCK_BYTES), b"")


def _mentions(xml: IO[bytes], word: str) -> bool:
    previous = b""
    for block in _blocks(xml):
        if word.encode() in previous[-len(word) :] + block:
            return True
        previous = block
    return False


def _elements(xml: IO[bytes], tag: str, check: Callable[[], None]) -> Iterator[dict[str, str]]:
    """The attributes of each element with this name, in any namespace."""
    found: list[dict[str, str]] = []

    def keep(name: str, attributes: dict[str, str]) -> None:
        if name.rpartition(":")[2] == tag:
            found.append(attributes)

    parser = expat.ParserCreate()
    parser.StartElementHandler = keep
    for block in _blocks(xml):
        check()
        parser.Parse(block)
        yield from found
        found.clear()
