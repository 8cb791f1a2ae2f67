"""Workbooks, Parquet files and pictures that cost their libraries far more than their size."""

import io
import zipfile

import numpy as np
import openpyxl
import pyarrow
from PIL import Image
from pyarrow import parquet

COLUMNS = [f"pixel_{row}_{column}" for row in range(8) for column in range(8)]
_SHEET, _STYLES = "xl/worksheets/sheet1.xml", "xl/styles.xml"


def _pixels(rows: int) -> np.ndarray:
    return np.random.default_rng(0).integers(0, 17, (rows, len(COLUMNS)))


def _workbook_with(part: str = _SHEET, before: bytes = b"", added: bytes = b"") -> bytes:
    """A header and one row for `digits`, with XML added to one part of the file."""
    book = openpyxl.Workbook()
    book.active.append(COLUMNS)
    book.active.append([1] * len(COLUMNS))
    book.save(plain := io.BytesIO())
    with (
        zipfile.ZipFile(plain) as source,
        zipfile.ZipFile(file := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as target,
    ):
        for name in source.namelist():
            xml = source.read(name)
            if name == part:
                assert before in xml
                xml = xml.replace(before, added + before, 1)
            target.writestr(name, xml)
    return file.getvalue()


def _with_rows(xml: bytes) -> bytes:
    return _workbook_with(_SHEET, b"</sheetData>", xml)


def workbook(rows: int) -> bytes:
    row = b"<row>%b</row>" % (b"<c><v>%d</v></c>" * len(COLUMNS))
    return _with_rows(b"".join(row % tuple(cells) for cells in _pixels(rows - 1).tolist()))


def empty_cells(count: int) -> bytes:
    return _with_rows(b"<row>%b</row>" % (b"<c/>" * count))


def empty_rows(count: int) -> bytes:
    return _with_rows(b'<row ht="9"/>' * count)


def many_styles(count: int) -> bytes:
    return _workbook_with(_STYLES, b"</cellXfs>", b"<xf/>" * count)


def parquet_file(rows: int, **more_columns: pyarrow.Array) -> bytes:
    table = pyarrow.table(dict(zip(COLUMNS, _pixels(rows).T, strict=True)) | more_columns)
    parquet.write_table(table, file := io.BytesIO(), compression="zstd", store_schema=False)
    return file.getvalue()


def wide_values(width: int) -> bytes:
    """The file stores the value once, and its reader copies it for each row."""
    rows, value = 800, pyarrow.array([b"x" * width], pyarrow.binary(width))
    repeated = pyarrow.DictionaryArray.from_arrays(np.zeros(rows, np.int32), value)
    return parquet_file(rows, note=repeated)


def repeated_scans(count: int, side: int = 2000) -> bytes:
    """A progressive JPEG, each of whose scans makes its decoder pass over the whole picture."""
    Image.new("L", (side, side)).save(file := io.BytesIO(), "JPEG", progressive=True)
    data = file.getvalue()
    return data[:-2] + data[data.rindex(b"\xff\xda") : -2] * count + data[-2:]
