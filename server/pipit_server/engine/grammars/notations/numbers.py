"""Terminals for the numbers in a range, with an exponent or trailing zeros.

Such a number is 0.DIGITS times ten to its magnitude, which is the sum of its exponent and the place
of its point. Only at the magnitude of a bound do the digits matter.
"""

import re
from collections.abc import Iterator
from decimal import Decimal
from functools import cache
from typing import Any, NamedTuple

from pipit_server.engine.grammars.notations.lark import either, numerals

ANY_NUMBER = r"/-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?/"
ZEROS = r"/\.0{1,20}/"

_ZERO = r"/-?0(\.0{1,20})?([eE][+-]?[0-9]{1,3})?/"
_PLACES = range(-6, 21)  # of the point, counted from just before the first digit that is not 0


class _End(NamedTuple):
    value: Decimal
    is_exclusive: bool = False

    @property
    def magnitude(self) -> int:
        return self.value.adjusted() + 1

    def digits_above(self, *, or_equal: bool) -> str:
        """For the numbers whose digits come after these in a dictionary."""
        rest = "[0-9.]*" if or_equal else "[0-9.]*[1-9][0-9.]*"
        digits = "".join(map(str, self.value.as_tuple().digits)).rstrip("0")
        for digit in map(int, reversed(digits)):
            greater = f"[{digit + 1}-9][0-9.]*|" if digit < 9 else ""
            rest = rf"\.?({greater}{digit}{rest})"
        return f"/[0.]*{rest}/"


# A parser would read anything beyond these as zero or as infinity.
_SMALLEST, _LARGEST = _End(Decimal("1e-307")), _End(Decimal("1e308"))


def in_range(form: dict[str, Any]) -> str:
    """`form` is a schema of numbers or integers, with at most one bound on each side."""
    low, high = _end(form, "Minimum", -_LARGEST.value), _end(form, "Maximum", _LARGEST.value)
    is_integer, ways = form["type"] == "integer", []
    mirrored = [end._replace(value=end.value.copy_negate()) for end in (high, low)]
    for sign, (least, most) in (("", (low, high)), ('"-" ', mirrored)):
        if unsigned := either(_positive(least, most, is_integer)):
            ways.append(sign + unsigned)
    if low.value <= 0 <= high.value and _End(Decimal(0), is_exclusive=True) not in (low, high):
        ways.append(_ZERO)
    return either(ways)


def equal_to(number: float) -> str:
    if number == 0:
        return _ZERO
    value, ways = abs(Decimal(repr(number))).normalize(), []
    is_whole = value == value.to_integral_value()
    for exponent in {0, *(value.adjusted() + 1 - place for place in _PLACES)}:
        mantissa = f"{value.scaleb(-exponent):f}"
        if not (is_whole and (exponent < 0 or "." in mantissa)):
            zeros = "/0{0,20}/" if "." in mantissa else f"{ZEROS}?"
            ways.append(f"/{re.escape(mantissa)}/ {zeros} {_exponents(exponent, exponent)}")
    return '"-" ' * (number < 0) + either(ways)


def _end(form: dict[str, Any], side: str, default: Decimal) -> _End:
    if exact := form.get(f"x-exact{side}"):
        return _End(Decimal(exact[0]), exact[1])
    if (bound := form.get(f"exclusive{side}")) is not None:
        return _End(Decimal(repr(bound)), is_exclusive=True)
    return _End(Decimal(repr(form[side.lower()])) if side.lower() in form else default)


def _positive(low: _End, high: _End, is_integer: bool) -> Iterator[str]:
    low, high = max(low, _SMALLEST), min(high, _LARGEST)
    if high.value < low.value:
        return
    above = low.digits_above(or_equal=not low.is_exclusive)
    below = f"~{high.digits_above(or_equal=high.is_exclusive)}"
    least, most = low.magnitude, high.magnitude
    bands = [(least, least, f" & {above} & {below}")]
    if least < most:
        bands = [(least, least, f" & {above}"), (most, most, f" & {below}")]
    if least + 1 < most:
        bands.append((least + 1, most - 1, ""))
    for first, last, digits in bands:
        for place in _PLACES:
            lowest = max(first - place, 0) if is_integer else first - place
            if lowest <= last - place and (place > 0 or not is_integer):
                yield f"({_mantissa(place, is_integer)}{digits}) {_exponents(lowest, last - place)}"


def _mantissa(place: int, is_integer: bool) -> str:
    if is_integer:  # a model that wants 2.5 of something would be driven on to 2.5e1
        return f"/[1-9][0-9]{{{place - 1}}}/ {ZEROS}?"
    if place > 0:
        return rf"/[1-9][0-9]{{{place - 1}}}(\.[0-9]+)?/"
    return rf"/0\.0{{{-place}}}[1-9][0-9]*/"


@cache
def _exponents(least: int, most: int) -> str:
    ways = [
        sign + digits
        for sign, low, high in ((r"\+?", least, most), ("-", -most, -least))
        for width in (1, 2, 3)
        for digits in numerals(max(low, 0), min(high, 10**width - 1), 10, width)
    ]
    return f"/[eE]({'|'.join(ways)})/" + "?" * (least <= 0 <= most)
