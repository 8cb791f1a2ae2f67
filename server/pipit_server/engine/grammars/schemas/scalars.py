"""The forms of strings and numbers. Each function gives none if no value keeps all the rules."""

import math
import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from decimal import Decimal
from fractions import Fraction
from functools import lru_cache
from typing import Any

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from pipit_server.engine.grammars import lark
from pipit_server.engine.grammars.schemas.forms import Form, Multiples, Range, Text
from pipit_server.engine.grammars.schemas.patterns import Conditions, without_look_around
from pipit_server.engine.grammars.schemas.reading import Bound, Schema, UnenforceableError, exact

GiveUp = Callable[[UnenforceableError], None]  # raises, or lets the caller go on without the rule

# Parsers take no year 0, no 29th of February outside a leap year and no 60th second.
_YEAR = r"(\d{3}[1-9]|\d\d[1-9]0|\d[1-9]00|[1-9]000)"
_FOURTH = "(0[48]|[2468][048]|[13579][26])"
_DAY = r"((0[1-9]|1[0-2])-(0[1-9]|1\d|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"
_DATE = rf"({_YEAR}-{_DAY}|(\d\d{_FOURTH}|{_FOURTH}00)-02-29)"
_TIME = r"([01]\d|2[0-3]):[0-5]\d:[0-5]\d(\.\d+)?([Zz]|[+-]([01]\d|2[0-3]):[0-5]\d)"
_PERIOD = r"T(\d+H(\d+M(\d+S)?)?|\d+M(\d+S)?|\d+S)"
_LABEL = "[A-Za-z0-9]([A-Za-z0-9-]{0,61}[A-Za-z0-9])?"
_BYTE = r"(25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)"
_IPV4 = rf"{_BYTE}(\.{_BYTE}){{3}}"
_HEX = "[0-9a-fA-F]"
_GROUP = _HEX + "{1,4}"
_IPV6 = f"({_GROUP}:){{7}}{_GROUP}|({_GROUP}:){{1,7}}:|::({_GROUP}(:{_GROUP}){{0,6}})?|" + "|".join(
    f"({_GROUP}:){{{before}}}(:{_GROUP}){{1,{7 - before}}}" for before in range(1, 7)
)
_ATOM = r"[\w!#$%&'*+/=?^`{|}~-]+"
_URI_TEXT = rf"([\w.~!$&'()*+,;=:@/?-]|%{_HEX}{{2}})*"
# Any other format is only an annotation.
ENFORCED_FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}[Tt]{_TIME}",
    "duration": rf"P(\d+W|(\d+Y(\d+M(\d+D)?)?|\d+M(\d+D)?|\d+D)({_PERIOD})?|{_PERIOD})",
    "email": rf"{_ATOM}(\.{_ATOM})*@({_LABEL}(\.{_LABEL})*|\[{_IPV4}\])",
    "hostname": rf"{_LABEL}(\.{_LABEL})*",
    "ipv4": _IPV4,
    "ipv6": _IPV6,
    "uri": rf"[A-Za-z][A-Za-z0-9+.-]*:(//\[({_IPV6})\])?{_URI_TEXT}(#{_URI_TEXT})?",
    "uuid": f"{_HEX}{{8}}(-{_HEX}{{4}}){{3}}-{_HEX}{{12}}",
}
_UUID_FORMAT = re.compile("uuid([1-8])")  # pydantic names the version
_UUID = "[0-9a-f]{8}-[0-9a-f]{4}-%s[0-9a-f]{3}-[89ab][0-9a-f]{3}-[0-9a-f]{12}"

LARGEST = Decimal("1e308")  # a parser would read anything beyond it as infinity
# llguidance reads a bound as a float, and spells it out through a 64-bit integer.
_EXACT, _LARGEST_MULTIPLE = 2**53, 9.223372036854e18
_LIMITS = LLParserLimits(verbose_errors=False)
_BYTES = LLTokenizer("byte")
_NO_TEXT = "NoExtension"  # how llguidance's error begins if a rule matches nothing


@lru_cache(1024)
def _fault_of(rule: str) -> str:
    """Why llguidance cannot use it; empty if it can. Only a matcher meets all its limits."""
    grammar = LLMatcher.grammar_from_lark(f"start: {rule}")
    matcher = LLMatcher(_BYTES, grammar, log_level=0, limits=_LIMITS)
    matcher.compute_bitmask()
    return matcher.get_error()


def _fault_of_terminal(terminal: str) -> str:
    return _fault_of(f"TEXT\nTEXT: {terminal}")


def numbers(parts: Sequence[Schema], give_up: GiveUp) -> list[Form]:
    is_integer = any(part.is_integer for part in parts)
    low = max([Bound(-LARGEST), *(bound for part in parts for bound in part.lows)])
    highs = [Bound(LARGEST), *(bound for part in parts for bound in part.highs)]
    high = min(highs, key=lambda bound: (bound.value, not bound.is_exclusive))
    is_open = low.is_exclusive or high.is_exclusive
    if low.value > high.value or (low.value == high.value and is_open):
        return []
    steps = [Fraction(exact(part.multiple_of)) for part in parts if part.multiple_of]
    if not (every := steps + [Fraction(1)] * is_integer):
        return [Range(is_integer, low, high)]
    numerators, denominators = zip(*(each.as_integer_ratio() for each in every), strict=True)
    step = Fraction(math.lcm(*numerators), math.gcd(*denominators))
    first, last = _nearest_multiple(low, step), _nearest_multiple(high, -step)
    if first > last:
        return []
    if steps:
        rule = _multiples(is_integer, step, first, last)
        if max(first, -last) < _LARGEST_MULTIPLE / 10 and not _fault_of(rule):
            return [Multiples(is_integer, rule)]
        place = next(part.place for part in parts if part.multiple_of)
        give_up(UnenforceableError(f"`multipleOf` at {place}", "it or a bound has too many digits"))
    return [Range(is_integer, low, high)]


def _nearest_multiple(bound: Bound, step: Fraction) -> Fraction:
    """The first that lies within the bound, in the direction of the step's sign."""
    count = Fraction(bound.value) / step
    return step * (math.floor(count) + 1 if bound.is_exclusive else math.ceil(count))


def _multiples(is_integer: bool, step: Fraction, first: Fraction, last: Fraction) -> str:
    schema: dict[str, Any] = {"type": "integer" if is_integer else "number"}
    schema["multipleOf"] = float(min(step, Fraction(LARGEST)))
    largest = Fraction(_LARGEST_MULTIPLE)
    for side, bound, inward in (("minimum", first, 1), ("maximum", last, -1)):
        value = float(min(max(bound, -largest), largest))
        if abs(value) >= _EXACT:  # past its rounding error, on the safe side
            value += inward * 2 * math.ulp(value)
        if abs(bound) + step < LARGEST:  # or else this side has no bound
            schema[side] = value
    return lark.plainly(schema)


def strings(parts: Sequence[Schema], least: int, most: float, give_up: GiveUp) -> list[Form]:
    patterns, formats = [], []
    unmatched = [part.unmatched for part in parts if part.unmatched is not None]
    for part in parts:
        if part.pattern is not None:
            held = _held(part.pattern)
            patterns += held.patterns
            unmatched += held.unmatched
            if not held.are_enough:
                advice = "write it without look-around, word boundaries and back-references"
                give_up(UnenforceableError(f"`pattern` at {part.place}", advice))
        if part.format in ENFORCED_FORMATS:
            formats.append(f"^({ENFORCED_FORMATS[part.format]})$")
        elif versioned := _UUID_FORMAT.fullmatch(part.format or ""):
            formats.append(f"^{_UUID % versioned[1]}$")
    if not (patterns or formats or unmatched):
        return [Text(least, most)]
    text = Text(least, most, (*patterns, *formats), tuple(unmatched))
    if formats and _fault_of_terminal(text.terminal()):
        text = replace(text, patterns=tuple(patterns))  # the other rules say more than a format
    if not (fault := _fault_of_terminal(text.terminal())):
        return [text]
    if fault.startswith(_NO_TEXT):
        return []
    place = next((part.place for part in parts if part.place), "a key")
    give_up(UnenforceableError(f"the string at {place}", "give it fewer or plainer rules"))
    return [Text(least, most)]


def is_taken(pattern: str) -> bool:
    """Whether llguidance reads the pattern as it is."""
    fault = _fault_of_terminal(lark.matching(pattern or "()"))
    return not fault or fault.startswith(_NO_TEXT)


@lru_cache(1024)
def _held(pattern: str) -> Conditions:
    if is_taken(pattern):
        return Conditions([pattern], [], True)
    found = without_look_around(pattern)
    patterns, unmatched = (list(filter(is_taken, each)) for each in found[:2])
    return Conditions(patterns, unmatched, found == (patterns, unmatched, True))
