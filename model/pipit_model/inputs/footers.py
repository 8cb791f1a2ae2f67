"""Tells the totals and remarks at the end of a table from its rows."""

import re
from collections import deque
from collections.abc import Callable, Iterable, Iterator

from pipit_model.inputs import cells
from pipit_model.inputs.sheets import Record

TOTAL = re.compile(
    r"(grand |sub-?)?(totals?|totale|totaal|sum|summe|summa|gesamt|razem|celkem"
    r"|итого|всего|合计|总计|合計)\b.{0,30}",
    re.IGNORECASE,
)
_STATISTIC = re.compile(r"(average|mean|median|count|min|max)\w{0,4}:?", re.IGNORECASE)
_LONGEST_FOOTER = 20
_ROWS_SUMMED = 50


def without_footer(
    records: Iterable[Record], width: int, note: Callable[[str], None]
) -> Iterator[Record]:
    """`width` is the header's. Rows that may be a footer are held until a real one follows."""
    held: list[Record] = []
    recent = deque[list[str]](maxlen=_ROWS_SUMMED)
    last_line = 0
    for record in records:
        is_apart, last_line = bool(held) or record.line > last_line + 1, record.line
        if recent and len(held) < _LONGEST_FOOTER and width > 1:
            row, first = record.cells, next(filter(None, record.cells), "")
            if (
                (TOTAL.fullmatch(first) and _sums_up(row, recent))
                or (held and _STATISTIC.fullmatch(first))
                or _is_remark(row, width, is_apart, recent)
            ):
                held.append(record)
                continue
        for kept in (*held, record):
            recent.append(kept.cells)
            yield kept
        held.clear()
    for line, row, *_ in held:
        note(f"line {line} is left out as a total or a footer: {next(filter(None, row))!r:.40}")


def _is_remark(row: list[str], width: int, is_apart: bool, recent: Iterable[list[str]]) -> bool:
    if (len(row) >= width and any(row[1:])) or cells.parse_number(row[0]) is not None:
        return False
    is_prose = ":" in row[0] or row[0].count(" ") > 1 or row[0].startswith(("*", "#", "("))
    if any(row[1:]):  # a sentence that its commas have split
        return is_apart and is_prose
    is_usual = any(not any(earlier[1:]) for earlier in recent)
    return not is_usual and ((is_apart or is_prose) if len(row) < width else is_prose and width > 2)


def _sums_up(row: list[str], recent: Iterable[list[str]]) -> bool:
    """Whether one of its numbers is as large as those above it together."""
    for total, *above in zip(row, *recent, strict=False):
        known = [number for number in map(cells.parse_amount, above) if number]
        if len(known) > 1 and abs(cells.parse_amount(total) or 0) >= 0.99 * abs(sum(known)) > 0:
            return True
    return False
