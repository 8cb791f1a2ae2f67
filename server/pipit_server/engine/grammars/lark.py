"""Small pieces of Lark, and of the regular expressions in it."""

import json
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from llguidance import regex_to_lark

NOTHING = r"/[^\s\S]/"

Span = tuple[int, int]  # both ends count


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")


def spelled(parts: Sequence[str | int]) -> str:
    return " ".join(f"<[{part}]>" if isinstance(part, int) else literal(part) for part in parts)


def matching(pattern: str) -> str:
    return f"/{regex_to_lark(pattern, 'dw')}/"


def either(ways: Iterable[str]) -> str:
    joined = " | ".join(ways)
    return joined and f"({joined})"


def times(least: int, most: float) -> str:
    return f"{{{least},{int(most) if most < math.inf else ''}}}"


def repeated(part: str, least: int, most: float) -> str:
    return f"({part}){times(least, most)}" if most else '""'


def plainly(schema: dict[str, Any]) -> str:
    """llguidance's own rule for a scalar, which has every value but only its plainest spelling."""
    options = {"whitespace_flexible": False, "json_allow_general_unicode_escapes": True}
    return f"%json {json.dumps(schema | {'x-guidance': options})}"


def numerals(low: int, high: int, base: int, width: int) -> list[str]:
    """Regular expressions for the numbers from `low` to `high`, padded with zeros to `width`."""

    def one_of(first: int, last: int) -> str:
        digits = "0123456789abcdef"[first : last + 1]
        letters = digits.lstrip("0123456789").upper()
        return f"[{digits}{letters}]" if first < last or letters else digits

    ways = digit_spans(low, high, base, width)
    return ["".join(one_of(*span) for span in spans) for spans in ways]


def digit_spans(low: int, high: int, base: int, width: int) -> Iterator[tuple[Span, ...]]:
    """Splits a range into blocks in which each digit has a span of its own."""
    if width == 0:
        yield ()
        return
    unit = base ** (width - 1)
    while low <= high:
        first, rest = divmod(low, unit)
        last = first if rest else max((high + 1) // unit - 1, first)
        for tail in digit_spans(rest, min(high - last * unit, unit - 1), base, width - 1):
            yield (first, last), *tail
        low = (last + 1) * unit
