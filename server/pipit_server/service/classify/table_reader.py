"""Reads a request's table files: in a child of the sandbox if one is a workbook or Parquet."""

import contextlib
import importlib
import socket
import sys
from collections.abc import Callable, Iterator
from itertools import chain, zip_longest
from typing import Any

from pipit_model.classifiers.table_input import TableInput
from pipit_model.inputs.binary_sheets import is_binary
from pipit_model.inputs.errors import InputError, InputTooLargeError
from pipit_model.inputs.sheets import Source
from pipit_model.inputs.table_files import TableFile, TablePart
from pipit_server.sandbox.job_loop import serve_jobs, unpickled
from pipit_server.service.classify.inputs import (
    MAX_ROWS,
    ClassifyOptions,
    InputPart,
    Origin,
    Tables,
    too_many_rows,
)

MAX_LINES = 2_000_000  # a spreadsheet may save a million empty ones
MAX_UNPACKED_BYTES = 64 << 20  # of a workbook or a Parquet file
# A table whose cells take less memory than this is kept from its counting, and not read again.
_KEPT_BYTES, _BYTES_PER_CELL = 8 << 20, 64
_ORIGIN_CHARACTERS = 100  # enough to recognise a row by


def read_files(
    table: TableInput,
    tables: Tables,
    options: ClassifyOptions,
    rows_in_part: int,
    check: Callable[[], None] = lambda: None,
) -> Iterator[InputPart]:
    """The rows are counted first, so that too many are refused before any is classified."""
    texts = (data for data in tables.files if not is_binary(data))
    if sum(max(data.count(b"\n"), data.count(b"\r")) for data in texts) > MAX_LINES:
        raise InputTooLargeError(f"the table has more than the limit of {MAX_LINES:,} lines")
    share = MAX_UNPACKED_BYTES // max(sum(map(is_binary, tables.files)), 1)
    files, count, size = [], 0, 0
    kept: list[TablePart] = []
    for data, charset in zip_longest(tables.files, tables.charsets):
        file = TableFile(Source(data, options.encoding or charset, check, share), table.names)
        files.append(file)
        for part in file.parts(rows_in_part):
            for _, cells, fault, _ in part.records:
                if fault and options.on_error == "fail":
                    raise InputError(str(fault))
                if size <= _KEPT_BYTES:
                    size += _BYTES_PER_CELL * (len(cells) + 2) + sum(map(len, cells))
            if (count := count + len(part.records)) > MAX_ROWS:
                raise InputTooLargeError(too_many_rows().message)
            kept.append(part)
            if size > _KEPT_BYTES:
                kept.clear()
    notes = [note for file in files for note in file.notes]
    for part in kept or chain.from_iterable(file.parts(rows_in_part) for file in files):
        records = part.records if tables.wants_origins else ()
        origins = [Origin(x.row_number, x.cells[0][:_ORIGIN_CHARACTERS]) for x in records]
        yield InputPart(table.read_part(part), count, notes, origins)


def read_upload(pickled_input: bytes, is_long: bool, *arguments: Any) -> Iterator[InputPart]:
    """The sandbox's job."""
    return read_files(unpickled(pickled_input), *arguments)


def prepare() -> Callable[[socket.socket], None]:
    """Runs in the launcher, so that no library is loaded under a child's limits."""
    sys.modules["pandas"] = None  # type: ignore[assignment]  # or pyarrow would import it
    for name in ("chardet", "openpyxl", "pyarrow.compute", "pyarrow.parquet"):
        with contextlib.suppress(ImportError):  # the reader names the extra that is missing
            importlib.import_module(name)
    return serve_jobs
