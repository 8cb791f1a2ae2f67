"""Reads the rows of Excel's workbooks and of Parquet files, as the text that a CSV file has."""

import contextlib
import io
import warnings
import zipfile
from collections.abc import Iterable, Iterator
from concurrent.futures import CancelledError
from dataclasses import replace
from datetime import datetime, time
from decimal import Decimal
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any
from urllib.parse import unquote
from xml.parsers.expat import errors as expat_errors

from pipit_model.extras import missing_extra
from pipit_model.inputs import cells
from pipit_model.inputs.errors import InputError, InputTooLargeError, listed
from pipit_model.inputs.folders import files_below
from pipit_model.inputs.sheets import Record, Sheet, Source

_ZIP, _PARQUET = b"PK\x03\x04", b"PAR1\x15"
_NULL_PARTITION = "__HIVE_DEFAULT_PARTITION__"
_MOST_SHEETS = 50
_CELLS_AT_ONCE, _BYTES_AT_ONCE = 50_000, 2 << 20

warnings.filterwarnings("ignore", module="openpyxl")  # about styles, which we do not read


def is_binary(start: bytes) -> bool:
    return start.startswith((_ZIP, _PARQUET))


def binary_sheets(source: Source) -> list[Sheet]:
    """The list is empty if the file is neither a workbook nor Parquet."""
    if isinstance(source.data, Path) and source.data.is_dir():
        return [_parquet_folder(source, source.data)]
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


def parquet_parts(folder: Path) -> list[Path]:
    """Spark and Hive keep their own records under names like `_SUCCESS` and `_temporary`."""

    def is_part(path: Path) -> bool:
        names = path.relative_to(folder).parts
        if any(name.startswith("_") and "=" not in name for name in names):
            return False
        return path.suffix == ".parquet" or (path.is_file() and Source(path).start(5) == _PARQUET)

    return list(filter(is_part, files_below(folder)))


def _parquet_folder(source: Source, folder: Path) -> Sheet:
    if not (parts := parquet_parts(folder)):
        raise InputError("the folder holds no Parquet files")
    if (folder / "_delta_log").exists():
        raise InputError(
            "the folder is a Delta table, whose files also hold the rows that were changed or "
            "deleted: write it out as plain Parquet"
        )
    note = f"the {len(parts)} Parquet files are read as one table" * (len(parts) > 1)
    return Sheet(partial(_folder_records, source, folder, parts), note=note)


def _folder_records(source: Source, folder: Path, parts: list[Path]) -> Iterator[Record]:
    header: list[str] = []
    lines = count(1)
    for path in parts:
        part = path.relative_to(folder)
        records = _parquet_records(replace(source, data=path))
        try:
            names = next(records).cells
            partition = {key: value for key, value in _partition(part) if key not in names}
            names += partition
            if not header:
                yield Record(next(lines), list(header := names))
            if differing := sorted(set(names) ^ set(header)):
                raise InputError(f"of it and {parts[0].name}, only one has {listed(differing)}")
            order = [names.index(name) for name in header]
            for record in records:
                row = [*record.cells, *partition.values()]
                yield Record(next(lines), [row[at] for at in order])
        except InputError as error:
            raise type(error)(f"{part}: {error}") from None


def _partition(part: Path) -> Iterator[tuple[str, str]]:
    """A folder named `year=2024` stands for a column, which the files in it leave out."""
    for folder in part.parent.parts:
        if "=" in folder:
            name, value = (cells.tidy(unquote(text)) for text in folder.split("=", 1))
            yield name, "" if value == _NULL_PARTITION else value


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
        limit = f"{source.most_bytes / 2**20:.3g} MiB"
        raise InputTooLargeError(f"the table unpacks to more than the limit of {limit}")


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
        if isinstance(error, KeyError):  # which names a file that the archive lacks
            cause = "it holds something else, or is damaged. Save the table as .xlsx or CSV"
        raise InputError(f"the file is not text, and cannot be read as {kind}: {cause}") from None


def _hides_lack_of_memory(error: BaseException) -> bool:
    """The XML parser reports a lack of memory as a syntax error, which openpyxl may wrap."""
    no_memory = expat_errors.codes[expat_errors.XML_ERROR_NO_MEMORY]
    if isinstance(error, MemoryError) or getattr(error, "code", None) == no_memory:
        return True
    return error.__context__ is not None and _hides_lack_of_memory(error.__context__)
