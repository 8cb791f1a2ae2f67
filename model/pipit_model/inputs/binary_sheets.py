"""Reads the rows of Excel's workbooks and of Parquet files, as the text that a CSV file has."""

import contextlib
import io
import warnings
import zipfile
from collections.abc import Iterable, Iterator
from concurrent.futures import CancelledError
from datetime import datetime, time
from decimal import Decimal
from functools import partial
from typing import Any
from xml.parsers.expat import errors as expat_errors

from pipit_model.extras import missing_extra
from pipit_model.inputs import cells
from pipit_model.inputs.errors import InputError, InputTooLargeError
from pipit_model.inputs.sheets import Record, Sheet, Source

_ZIP, _PARQUET = b"PK\x03\x04", b"PAR1\x15"
_MOST_SHEETS = 50
_CELLS_AT_ONCE, _BYTES_AT_ONCE = 50_000, 2 << 20

warnings.filterwarnings("ignore", module="openpyxl")  # about styles, which we do not read


def is_binary(start: bytes) -> bool:
    return start.startswith((_ZIP, _PARQUET))


def binary_sheets(source: Source) -> list[Sheet]:
    """The list is empty if the file is neither a workbook nor Parquet."""
    start = source.start(8)
    if start.startswith(b"\xd0\xcf\x11\xe0"):
        raise InputError("this is an old .xls file, or has a password: save it as .xlsx or CSV")
    if start.startswith(_PARQUET):
        return [Sheet(partial(_parquet_records, source))]
    if not start.startswith(_ZIP):
        return []
    from pipit_model.inputs.workbooks import Workbook  # slow to import

    # The sheets are read more than once and in any order, so the compressed file is held whole.
    file = io.BytesIO(source.start(-1))
    with _explaining_failure("an .xlsx workbook"):
        _check_size(source, sum(entry.file_size for entry in zipfile.ZipFile(file).infolist()))
        shown = Workbook(file, source.check).visible_sheets()[:_MOST_SHEETS]
    if not shown:
        raise InputError("the workbook has no visible sheet")
    note = f"of the {len(shown)} sheets, only {{!r}} is read" * (len(shown) > 1)
    return [
        Sheet(partial(_sheet_records, source, sheet), "", note.format(sheet.title))
        for sheet in shown
    ]


def _sheet_records(source: Source, sheet: Any) -> Iterator[Record]:
    with _explaining_failure("an .xlsx workbook"):
        rows = ((line, list(map(_as_text, row))) for line, row in sheet.rows())
        last_line = 0
        for record in _records(source, rows):
            if any(record.cells):
                if record.line > last_line + 1:
                    yield Record(record.line - 1, [])
                last_line = record.line
                yield record


def _parquet_records(source: Source) -> Iterator[Record]:
    try:
        from pyarrow import parquet
        from pyarrow.types import is_nested
    except ImportError:
        raise InputError(missing_extra("Parquet", "parquet")) from None

    def rows(data: Any) -> Iterator[list[str]]:
        whole = parquet.ParquetFile(data)
        groups = list(map(whole.metadata.row_group, range(whole.num_row_groups)))
        _check_size(source, unpacked := sum(group.total_byte_size for group in groups))
        names = [field.name for field in whole.schema_arrow if not is_nested(field.type)]
        yield list(map(cells.tidy, names))
        repeating = set(names) - _columns_of_many_values(groups)
        # Read as dictionaries, or a long text would be copied for each row that has it.
        file = parquet.ParquetFile(
            data, read_dictionary=repeating, buffer_size=1 << 20, pre_buffer=False
        )
        by_bytes = _BYTES_AT_ONCE * whole.metadata.num_rows // max(unpacked, 1)
        size = min(_CELLS_AT_ONCE // max(len(names), 1), by_bytes) + 1
        for batch in file.iter_batches(size, columns=names, use_threads=False):
            yield from map(list, zip(*map(_column_texts, batch.columns), strict=True))

    with _explaining_failure("a Parquet file"), source.open() as data:
        yield from _records(source, enumerate(rows(data), 1))


def _columns_of_many_values(groups: list[Any]) -> set[str]:
    """Columns not to read as dictionaries, which would hold them whole or fail on their coding."""
    chunks = (group.column(at) for group in groups for at in range(group.num_columns))
    return {
        chunk.path_in_schema
        for chunk in chunks
        if chunk.total_uncompressed_size > _BYTES_AT_ONCE or not chunk.has_dictionary_page
    }


def _column_texts(column: Any) -> list[str]:
    if not hasattr(column, "dictionary"):
        if getattr(column.type, "unit", None) == "ns" or str(column.type) == "float":
            column = column.cast("string")  # Python has neither nanoseconds nor float32
            return [_unambiguous(text or "") for text in column.to_pylist()]
        return list(map(_as_text, column.to_pylist()))
    used = column.indices.unique().drop_null()
    texts = map(_as_text, column.dictionary.take(used).to_pylist())
    by_index = dict(zip(used.to_pylist(), texts, strict=True))
    return [by_index.get(index, "") for index in column.indices.to_pylist()]


def _records(source: Source, rows: Iterable[tuple[int, list[str]]]) -> Iterator[Record]:
    size = 0
    for line, row in rows:
        source.check()
        _check_size(source, size := size + 16 + 4 * len(row) + sum(map(len, row)))
        yield Record(line, row)


def _as_text(value: object) -> str:
    if isinstance(value, float | Decimal):
        return _unambiguous(str(value).removesuffix(".0"))
    if isinstance(value, datetime) and value.time() == time() and not value.tzinfo:
        value = value.date()
    if isinstance(value, bytes):
        value = value.decode(errors="replace")
    return "" if value is None else cells.tidy(str(value))


def _unambiguous(number: str) -> str:
    return f"{number}0" if number[-4:-3] == "." and cells.is_ambiguous(number) else number


def _check_size(source: Source, size: int) -> None:
    if size > source.most_bytes:
        raise InputTooLargeError(
            f"the table unpacks to more than the limit of {source.most_bytes:,.0f} bytes"
        )


@contextlib.contextmanager
def _explaining_failure(kind: str) -> Iterator[None]:
    try:
        yield
    except (InputError, CancelledError, MemoryError):
        raise
    except Exception as error:  # a damaged file fails in many ways
        if _hides_lack_of_memory(error):
            raise MemoryError from None
        cause = cells.tidy(str(error))[:200]
        raise InputError(f"the file is not text, and cannot be read as {kind}: {cause}") from None


def _hides_lack_of_memory(error: BaseException) -> bool:
    """The XML parser reports a lack of memory as a syntax error, which openpyxl may wrap."""
    no_memory = expat_errors.codes[expat_errors.XML_ERROR_NO_MEMORY]
    if isinstance(error, MemoryError) or getattr(error, "code", None) == no_memory:
        return True
    return error.__context__ is not None and _hides_lack_of_memory(error.__context__)
