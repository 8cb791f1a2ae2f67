"""Dates in a table's cells, as days since 1970."""

import re
from collections.abc import Callable, Iterable
from datetime import UTC, date, datetime, timedelta
from functools import cache

_ZONE = r"(?: ?(?:Z|UTC|GMT|[+-]\d\d(?::?\d\d)?))?"
_TIME = rf"(?:(?:T|,? )\d\d?:\d\d(?::\d\d(?:[.,]\d{{1,9}})?)?(?: ?[AP]M)?{_ZONE})?"
_MONTH = r"(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]{0,6}\.?"
_DAY, _YEAR = r"\d{1,2}(?:st|nd|rd|th)?", r"(?:\d{4}|\d\d)"
# dateutil finds a date in almost anything, so it is given only these shapes.
_YEAR_FIRST = re.compile(rf"[12]\d{{3}}(?:([-/.])\d\d?\1\d\d?{_TIME}|-\d\d)", re.IGNORECASE)
_YEAR_LAST = re.compile(rf"(\d\d?)([-/.])(\d\d?)\2{_YEAR}{_TIME}", re.IGNORECASE)
_NAMED = re.compile(
    rf"(?:[a-z]{{3,9}},? )?(?:{_DAY}[ -]{_MONTH},?[ -]{_YEAR}|{_MONTH} {_DAY},? {_YEAR}){_TIME}"
    rf"|{_MONTH}[ -]\d{{4}}",
    re.IGNORECASE,
)
_EPOCH = datetime(1970, 1, 1)


@cache
def _parser() -> Callable[..., datetime]:
    from dateutil import parser  # here, since the worker reads no table

    class Centuries(parser.parserinfo):
        def convertyear(self, year: int, century_specified: bool = False) -> int:
            """As Excel does. dateutil's own rule changes with the clock."""
            return year if year >= 100 else year + (2000 if year < 30 else 1900)

    return parser.parser(Centuries()).parse


def parse_date(text: str, day_first: bool = False) -> float | None:
    """The date that the text spells, if any. `day_first` matters only where it is ambiguous."""
    year_last = _YEAR_LAST.fullmatch(text)
    if not (year_last or _YEAR_FIRST.fullmatch(text) or _NAMED.fullmatch(text)):
        return None
    try:
        moment = datetime.fromisoformat(text)
    except ValueError:
        day_first = year_last is not None and (day_first or year_last[2] == ".")
        try:
            moment = _parser()(text, _EPOCH, dayfirst=day_first)
        except (ValueError, OverflowError):
            return None
    try:
        return (moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()) / 86400
    except ValueError:  # an offset of a day or more
        return None


def is_ambiguous(text: str) -> bool:
    """Whether this is like 01/02/2024, which is in January in some countries."""
    low, high = sorted(_day_and_month(text))
    return 0 < low < high <= 12 and "." not in text[:3]  # with points, the day always comes first


def orders(texts: Iterable[str]) -> set[bool]:
    """The values of `day_first` that the unambiguous dates among these texts show."""
    return {a > 12 for a, b in map(_day_and_month, texts) if (a > 12) != (b > 12)}


def _day_and_month(text: str) -> tuple[int, int]:
    """In the order in which a date that ends in its year has them. Zeros for any other text."""
    parts = _YEAR_LAST.fullmatch(text)
    return (int(parts[1]), int(parts[3])) if parts else (0, 0)


def settle(text: str, day_first: bool) -> str:
    """A date that `is_ambiguous`, written so that it is not."""
    days = parse_date(text, day_first)
    return text if days is None else (_EPOCH + timedelta(days)).isoformat()


def spell(days: float) -> str:
    within = min(max(_EPOCH.toordinal() + days, 1), date.max.toordinal())
    return date.fromordinal(int(within)).isoformat()
