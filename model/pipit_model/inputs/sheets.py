"""The ways in which a file may hold a table: by a delimiter, or as one of its sheets."""

import io
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO, NamedTuple

from pipit_model.inputs.errors import Fault


class Record(NamedTuple):
    line: int  # the line of the file on which the row ends
    # Tidied. A spreadsheet's empty row, which may be only spacing, has none; but Parquet's row of
    # nulls is surely a row, and has an empty cell for each column.
    cells: list[str]
    fault: Fault | None = None
    inner_breaks: int = 0  # how many of the file's lines so far have ended inside a cell

    @property
    def row_number(self) -> int:
        """As a spreadsheet shows it."""
        return self.line - self.inner_breaks


class Sheet(NamedTuple):
    records: Callable[[], Iterator[Record]]  # each call reads it anew
    delimiter: str = ""
    note: str = ""  # what a user should know, if this is the one that is read
    may_name_rows: bool = False  # as R does, in a first column for which the header has no cell


@dataclass(frozen=True)
class Source:
    data: bytes | Path  # a file, or a folder of Parquet files
    encoding: str | None = None  # of a text file; None finds it
    check: Callable[[], None] = lambda: None  # called for each row; may raise to end the work
    most_bytes: float = float("inf")  # that a compressed file may unpack to

    def open(self) -> BinaryIO:
        return io.BytesIO(self.data) if isinstance(self.data, bytes) else self.data.open("rb")

    def start(self, count: int) -> bytes:
        with self.open() as file:
            return file.read(count)
