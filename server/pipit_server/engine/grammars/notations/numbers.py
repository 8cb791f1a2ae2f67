"""Terminals for the numbers in a range, with an exponent or trailing zeros.

Such a number is 0.DIGITS times ten to its magnitude, which is the sum of its exponent and the place
of its point. Only at the magnitude of a bound do the digits matter.
"""

import re
from collections.abc import Callable, Iterator
from decimal import Decimal
from functools import cache

from pipit_server.engine.grammars.lark import either, numerals
from pipit_server.engine.grammars.schemas.forms import Range
from pipit_server.engine.grammars.schemas.reading import Bound, exact
from pipit_server.engine.grammars.schemas.scalars import LARGEST

ZEROS = r"(\.0{1,20})"

_ANY_NUMBER = r"/-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?/"
_ANY_INTEGER = rf"/-?(0|[1-9][0-9]*){ZEROS}?([eE]\+?0?[0-9]{{1,2}})?/"
_ZERO = rf"/-?0{ZEROS}?([eE][+-]?[0-9]{{1,3}})?/"
_PLACES = range(-6, 21)  # of the point, counted from just before the first digit that is not 0
_SMALLEST = Bound(Decimal("1e-307"))  # a parser would read anything less as zero


def in_range(form: Range, name: Callable[[str], str]) -> str:
    """`name` defines a terminal. The long ones here are the same for many ranges."""
    low, high = form.low, form.high
    if (low.value, high.value) == (-LARGEST, LARGEST):
        return _ANY_INTEGER if form.is_integer else _ANY_NUMBER
    ways: list[str] = []
    mirrored = [end._replace(value=end.value.copy_negate()) for end in (high, low)]
    for sign, (least, most) in (("", (low, high)), ('"-" ', mirrored)):
        bands = _bands(max(least, Bound(Decimal(1)) if form.is_integer else _SMALLEST), most)
        ways += (
            f"{sign}({name(_magnitudes(first, last, form.is_integer))}{digits})"
            for first, last, digits in bands
        )
    if low.value <= 0 <= high.value and Bound(Decimal(0), is_exclusive=True) not in (low, high):
        ways.append(_ZERO)
    return either(ways)


def equal_to(number: float) -> str:
    if number == 0:
        return _ZERO
    value, ways = abs(exact(number)).normalize(), []
    is_whole = value == value.to_integral_value()
    for exponent in {0, *(value.adjusted() + 1 - place for place in _PLACES)}:
        mantissa = f"{value.scaleb(-exponent):f}"
        if not (is_whole and (exponent < 0 or "." in mantissa)):
            zeros = "0{0,20}" if "." in mantissa else f"{ZEROS}?"
            ways.append(re.escape(mantissa) + zeros + _exponents(exponent, exponent))
    return f"/{'-' * (number < 0)}({'|'.join(ways)})/"


def _bands(low: Bound, high: Bound) -> Iterator[tuple[int, int, str]]:
    """Spans of the magnitudes of positive numbers, each with the conditions on their digits."""
    if high.value < low.value:
        return
    above = f" & {_digits_above(low.value, or_equal=not low.is_exclusive)}"
    below = f" & ~{_digits_above(high.value, or_equal=high.is_exclusive)}"
    least, most = low.value.adjusted() + 1, high.value.adjusted() + 1
    if least == most:
        yield least, most, above + below
    else:
        yield from [(least, least, above), (most, most, below)]
    if least + 1 < most:
        yield least + 1, most - 1, ""


def _digits_above(bound: Decimal, *, or_equal: bool) -> str:
    """For the numbers whose digits come after the bound's in a dictionary."""
    rest = "[0-9.]*" if or_equal else "[0-9.]*[1-9][0-9.]*"
    digits = "".join(map(str, bound.as_tuple().digits)).rstrip("0")
    for digit in map(int, reversed(digits)):
        greater = f"[{digit + 1}-9][0-9.]*|" if digit < 9 else ""
        rest = rf"\.?({greater}{digit}{rest})"
    return f"/[0.]*{rest}([eE].*)?/"


@cache
def _magnitudes(first: int, last: int, is_integer: bool) -> str:
    ways = _mantissas(first, last, is_integer)
    for place in _PLACES:
        lowest = max(first - place, 0) if is_integer else first - place
        if lowest <= last - place:
            exponents = _exponents(lowest, last - place)
            ways += (mantissa + exponents for mantissa in _mantissas(place, place, is_integer))
    return f"/{'|'.join(ways)}/"


def _mantissas(first: int, last: int, is_integer: bool) -> list[str]:
    """An integer has no fraction, or a model that wants 2.5 would be driven on to 2.5e1."""
    fraction, ways = f"{ZEROS}?" if is_integer else r"(\.[0-9]+)?", []
    if last > 0:
        ways.append(f"[1-9][0-9]{{{max(first, 1) - 1},{last - 1}}}{fraction}")
    if first <= 0 and not is_integer:
        ways.append(rf"0\.0{{{max(-last, 0)},{-first}}}[1-9][0-9]*")
    return ways


@cache
def _exponents(least: int, most: int) -> str:
    ways = [
        sign + digits
        for sign, low, high in ((r"\+?", least, most), ("-", -most, -least))
        for width in (1, 2, 3)
        for digits in numerals(max(low, 0), min(high, 10**width - 1), 10, width)
    ]
    return f"([eE]({'|'.join(ways)}))" + "?" * (least <= 0 <= most)
