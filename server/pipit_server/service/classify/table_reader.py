"""Reads a request's table files: in a child of the sandbox if one is a workbook or Parquet."""

import contextlib
import importlib
import socket
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain, zip_longest
from typing import NamedTuple

from pipit_model.classifiers.table_input import NetworkInputs, TableInput
from pipit_model.inputs.binary_sheets import is_binary
from pipit_model.inputs.errors import InputError, InputTooLargeError
from pipit_model.inputs.sheets import Source
from pipit_model.inputs.table_files import TableFile, TablePart
from pipit_server.errors import ServiceError
from pipit_server.sandbox.job_loop import serve_jobs, unpickled
from pipit_server.service.classify.inputs import (
    MAX_LINES,
    MAX_ROWS,
    MAX_UNPACKED_BYTES,
    Origin,
    Tables,
    too_many_rows,
)

MEMORY_MIB = 160
# A table whose cells take less memory than this is kept from its counting, and not read again.
_KEPT_BYTES, _BYTES_PER_CELL = 8 << 20, 64
_ORIGIN_CHARACTERS = 100  # enough to recognise a row by


class TableOptions(NamedTuple):
    encoding: str | None
    skips: bool  # whether a bad row gets an error of its own
    rows_in_part: int


class Opened(NamedTuple):
    rows: int
    notes: Sequence[str]
    origins: Sequence[Origin]  # if they are wanted


def open_files(
    table: TableInput, tables: Tables, how: TableOptions, check: Callable[[], None] = lambda: None
) -> tuple[Opened, Iterator[NetworkInputs]]:
    """The rows are counted first, so that too many are refused before any is classified."""
    texts = (data for data in tables.files if not is_binary(data))
    if sum(max(data.count(b"\n"), data.count(b"\r")) for data in texts) > MAX_LINES:
        raise InputTooLargeError(f"the table has more than the limit of {MAX_LINES:,} lines")
    share = MAX_UNPACKED_BYTES // max(sum(map(is_binary, tables.files)), 1)
    files, count, size = [], 0, 0
    kept: list[TablePart] = []
    origins: list[Origin] = []
    for data, charset in zip_longest(tables.files, tables.charsets):
        file = TableFile(Source(data, how.encoding or charset, check, share), table.names)
        files.append(file)
        for part in file.parts(how.rows_in_part):
            for record in part.records:
                cells, fault = record.cells, record.fault
                if fault and not how.skips:
                    raise InputError(str(fault))
                if (count := count + 1) > MAX_ROWS:
                    raise too_many_rows()
                if tables.wants_origins:
                    origins.append(Origin(record.row_number, cells[0][:_ORIGIN_CHARACTERS]))
                if size <= _KEPT_BYTES:
                    size += _BYTES_PER_CELL * (len(cells) + 2) + sum(map(len, cells))
            kept.append(part)
            if size > _KEPT_BYTES:
                kept.clear()
    parts = kept or chain.from_iterable(file.parts(how.rows_in_part) for file in files)
    notes = [note for file in files for note in file.notes]
    return Opened(count, notes, origins), map(table.read_part, parts)


def read_files(
    pickled_input: bytes, tables: Tables, how: TableOptions
) -> Iterator[tuple[Opened, NetworkInputs]]:
    """The sandbox's job."""
    opened, parts = open_files(unpickled(pickled_input), tables, how)
    for part in parts:
        places = {row: part.place(row) for row in part.errors}  # without the file, to be pickled
        yield opened, replace(part, place=places.__getitem__)
        opened = opened._replace(origins=())  # only the first is read, and they may be many


def prepare() -> Callable[[socket.socket], None]:
    """Runs in the launcher, so that no library is loaded under a child's limits."""
    sys.modules["pandas"] = None  # type: ignore[assignment]  # or pyarrow would import it
    for name in ("chardet", "openpyxl", "pyarrow.compute", "pyarrow.parquet"):
        with contextlib.suppress(ImportError):  # the reader names the extra that is missing
            importlib.import_module(name)
    return partial(serve_jobs, refusals=(InputError, ServiceError))
