"""Reads the rows of CSV and TSV files."""

import codecs
import csv
import io
import re
from collections.abc import Iterator
from functools import cache, partial
from typing import Literal

from pipit_model.inputs import cells
from pipit_model.inputs.errors import EncodingError, Fault, InputError
from pipit_model.inputs.sheets import Record, Sheet, Source

MAX_ROW_CHARACTERS = 2_000_000

# The comma comes last and so loses ties, because it also turns up inside numbers.
_DELIMITERS = "\t;|,"
# No Latin code page is here. chardet cannot tell them apart in a table, and it is sure of cp1252
# for English in UTF-8 that has one stray byte.
_ENCODINGS = (
    *("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"),
    *("cp1251", "gb18030", "cp932", "cp949", "big5"),
)
_SAMPLE_BYTES = 32 << 20
# Python's codecs that are no file's encoding. Some are very slow, or yield lone surrogates.
_NOT_FOR_FILES = ("idna", "punycode", "undefined", "utf-7", "unicode-escape", "raw-unicode-escape")
_WIDE = 5  # columns, which no text has on each of its lines
_AMBIGUOUS = (
    'opens a quote (") that line {} closes, and each of these lines has all the columns. If they '
    "are rows, remove the two quotes. If they are one cell, put the row's other cells in quotes "
    "too, or save the file as .xlsx"
)


def text_sheets(source: Source) -> list[Sheet]:
    name = _codec_name(source.encoding or _find_encoding(source))
    name = name.replace("ascii", "utf-8")  # the rest of the file may go beyond ASCII
    is_guess = not (source.encoding or name.startswith("utf"))
    note = f"the file is not in Unicode, and was read as {name}" * is_guess
    # R's write.table quotes all names, and puts spaces between cells unless it is told otherwise.
    start = source.start(MAX_ROW_CHARACTERS // 10).decode(name, "ignore").lstrip("\ufeff")
    is_quoted = bool(re.match(r'".*\r?\n"', start))
    return [
        # Without quotes, a comma in each row's number would look like a row's name.
        Sheet(partial(_records, source, name, mark), mark, note, is_quoted or mark == "\t")
        for mark in _DELIMITERS + " " * bool(re.match(r'"[^"\n]*" "', start))
    ]


def _find_encoding(source: Source) -> str:
    """UTF-8 unless chardet is sure of another. What is not valid in it is refused as it is read."""
    import chardet  # here, since the worker reads no table

    found = chardet.detect(
        sample := source.start(_SAMPLE_BYTES),
        max_bytes=_SAMPLE_BYTES,
        include_encodings=_ENCODINGS,
        no_match_encoding="utf-8",
    )
    if found["encoding"] is None:  # which chardet also says of text with a terminal's colour codes
        if b"\0" in sample:
            raise InputError("the file is not text, nor .xlsx or Parquet: save it as CSV in UTF-8")
        return "utf-8"
    return found["encoding"] if found["confidence"] > chardet.MINIMUM_THRESHOLD else "utf-8"


def _codec_name(encoding: str) -> str:
    try:
        "".encode(encoding)  # refuses the codecs that are not for text
        if (name := codecs.lookup(encoding).name) not in _NOT_FOR_FILES:
            return name
    except (LookupError, ValueError):
        pass
    raise InputError(f"{encoding!r:.60} is not the name of an encoding, as utf-8 and cp1252 are")


class _Lines:
    """Feeds csv's reader, and keeps the lines of the row that it is reading."""

    def __init__(self, source: Source, text: io.TextIOWrapper) -> None:
        self._source, self._text = source, text
        self.number = 0  # of the last line that was read
        self.again = ""  # a line that has been put back, to be read once more
        self.of_row: list[str] = []
        self._characters = 0

    def __iter__(self) -> "_Lines":
        return self

    def __next__(self) -> str:
        self._source.check()
        try:
            line, self.again = self.again or self._text.readline(MAX_ROW_CHARACTERS + 1), ""
        except UnicodeError as error:
            raise self._undecodable(error) from None
        if not (line := line.rstrip("\x1a")):  # the mark with which DOS ends a file
            raise StopIteration
        if "\0" in line:
            raise InputError(
                f"line {self.number + 1} holds a NUL character, so the file is not text: remove "
                "it, or save the file as CSV in UTF-8"
            )
        self.number += 1
        self._characters = len(line) + self._characters * bool(self.of_row)
        if self._characters > MAX_ROW_CHARACTERS:
            limit = f"the limit of {MAX_ROW_CHARACTERS:,} characters"
            raise InputError(f"line {self.number}: the row has more than {limit}")
        self.of_row.append(line.removeprefix("\ufeff"))
        return self.of_row[-1]

    def _undecodable(self, error: UnicodeError) -> InputError:
        line, context = self.number + 1, ""
        if isinstance(error, UnicodeDecodeError):  # its position is within a block of many lines
            before, after = error.object[: error.start], error.object[error.start :]
            line += max(before.count(b"\n"), before.count(b"\r"))
            start = re.split(rb"[\r\n]", before[-12:])[-1]
            context = f", at {repr(start + after[:1])[1:]}"
        return EncodingError(
            f"line {line} is not in {self._text.encoding}{context}. Remove that byte if it is a "
            "stray one. Otherwise save the file as CSV in UTF-8, or name its encoding with "
            "--encoding (`?encoding=` over HTTP, `encoding=` in Python). Excel's plain CSV is "
            "cp1252 in western Europe and the Americas, and cp1250 in central Europe"
        )


def _records(source: Source, encoding: str, delimiter: str) -> Iterator[Record]:
    with io.TextIOWrapper(source.open(), encoding, newline="") as text:
        lines = _Lines(source, text)
        reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
        inner_breaks, has_long_cells = 0, False
        while True:
            lines.of_row = []
            try:
                row: list[str] | None = next(reader)
            except StopIteration:
                return
            except csv.Error:  # a cell is too long, or has quotes as no CSV writer puts them
                row = None
            first, breaks = lines.number - len(lines.of_row) + 1, len(lines.of_row) - 1
            verdict = breaks and row and _judge(lines.of_row, row, delimiter, has_long_cells)
            if row is not None and verdict != "rows":
                is_ambiguous = verdict == "either"
                fault = Fault(_AMBIGUOUS.format(lines.number), line=first) if is_ambiguous else None
                inner_breaks += breaks
                has_long_cells |= verdict == "one cell"
                if any(tidied := list(map(cells.tidy, row))):
                    yield Record(lines.number, tidied, fault, inner_breaks)
                elif row:
                    yield Record(lines.number, [], None, inner_breaks)
                continue
            # A quote that was left open may have swallowed rows. The last may begin a sound one.
            if breaks:
                lines.again, lines.number = lines.of_row.pop(), lines.number - 1
            for number, line in enumerate(lines.of_row, first):
                if any((record := _alone(line, number, delimiter)).cells):
                    yield record._replace(inner_breaks=inner_breaks)


def _judge(
    lines: list[str], row: list[str], delimiter: str, has_long_cells: bool
) -> Literal["one cell", "rows", "either"]:
    """Two stray quotes also parse as one cell of several lines. But then each line is a row."""
    split = [[piece.strip() for piece in line.split(delimiter)] for line in lines if line.strip()]
    if len(split) < 2 or len(row) < 2 or not len(split[0]) == len(split[-1]) == len(row):
        return "one cell"
    text, long_cells = "".join(lines), "".join(x for x in row if "\n" in x or "\r" in x)
    is_from_a_program = has_long_cells or text.count('"') > 2
    if delimiter == "\t":  # a text has tabs to indent its lines
        is_text = is_from_a_program or not re.search(r"\S\t|\t\s*$", long_cells)
    else:  # a text has a space after its commas, as a file has only after all of them
        is_spaced = f'{delimiter} "' in text or f'"{delimiter} ' in text
        is_text = not (is_spaced or re.search(rf"{re.escape(delimiter)}(?!\s)", long_cells))
    if is_text:
        return "one cell"
    whole = [pieces for pieces in split if len(pieces) == len(row)]
    for cell, column in zip(row, zip(*whole, strict=True), strict=True):
        # Rows repeat their labels. A text may repeat a number too, in a list.
        if column.count(cell) > 1 and any(map(str.isalpha, cell)):
            return "rows"
    if whole == split and len(row) >= _WIDE:
        return "rows"
    return "either" if whole == split and not is_from_a_program else "one cell"


def _alone(line: str, number: int, delimiter: str) -> Record:
    """The line as a whole row, with a fault if it is not one.

    A cell loses its quotes only if they enclose all of it. Any others are part of its text.
    """
    row, fault = [], None
    is_tsv = delimiter == "\t" and delimiter in line
    for cell in _cell_pattern(delimiter, is_tsv).finditer(line.rstrip("\r\n")):
        if cell["quoted"] is not None:
            text = re.sub(r'["\\]"', '"', cell["quoted"])
        else:
            text = cell["typed"]
            if not is_tsv and text.startswith('"') and text.count('"') == 1:
                cause = 'opens a quote (") and does not close it: close it, or remove it'
                fault = Fault(cause, line=number)
        if len(text) > cells.MAX_CELL_CHARACTERS:
            limit = f"the limit of {cells.MAX_CELL_CHARACTERS:,} characters"
            return Record(number, ["..."], Fault(f"has a cell of more than {limit}", line=number))
        row.append(cells.tidy(text))
        if not cell["delimiter"]:
            break
    return Record(number, row, fault)


@cache
def _cell_pattern(delimiter: str, is_tsv: bool) -> re.Pattern[str]:
    mark = re.escape(delimiter)
    quoted = r'"(?P<quoted>(?:\\"|""|[^"])*+)" *'  # R and Spark put a backslash before a quote
    quotation = "" if is_tsv else '(?:"[^"]*+")?'  # its commas are the text's own
    typed = f"(?P<typed>{quotation}[^{mark}]*+)"
    return re.compile(f" *+(?:{quoted}|{typed})(?:(?P<delimiter>{mark})|$)")
