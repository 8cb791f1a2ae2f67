"""Strings and numbers, in the forms for which llguidance allows only what is valid."""

import math
import re
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from pipit_server.engine.grammars.schemas import patterns
from pipit_server.engine.grammars.schemas.reading import Bound, Schema, UnenforceableError

Node = dict[str, Any]
GiveUp = Callable[[UnenforceableError], None]  # raises, or lets the caller go on without the rule

# llguidance refuses any other, although a format is only an annotation.
ENFORCED_FORMATS = (
    *("date", "time", "date-time", "duration"),
    *("email", "hostname", "ipv4", "ipv6", "uri", "uuid"),
)
_LEAP_YEAR = r"\d\d(0[48]|[2468][048]|[13579][26])|([02468][048]|[13579][26])00"
_DAY = rf"^(\d{{4}}-(0[13-9]|1|02-([01]|2[0-8]))|({_LEAP_YEAR})-02-29)"
_YEAR = "^0{0,3}[1-9]"
# llguidance allows the year 0, a 29th of February in any year and a 60th second. Parsers do not.
_CALENDAR = {
    "date": [_YEAR, _DAY],
    "time": ["^.{6}[0-5]"],
    "date-time": [_YEAR, _DAY, "^.{17}[0-5]"],
}
_UUID_FORMAT = re.compile("uuid([1-8])")  # pydantic names the version
# llguidance reads a bound as a float, and spells it out through a 64-bit integer.
_EXACT, _LARGEST = 2**53, 9.223372036854e18
_LIMITS = LLParserLimits(verbose_errors=False)
_BYTES = LLTokenizer("byte")


def fault_of(schema: Node) -> str:
    """Why llguidance cannot compile it; empty if it can. Only a matcher meets all its limits."""
    try:
        grammar = LLMatcher.grammar_from_json_schema(schema)
    except ValueError as error:  # a lone surrogate, or a number that no float holds
        return str(error)
    return LLMatcher(_BYTES, grammar, log_level=0, limits=_LIMITS).get_error()


def _is_unsatisfiable(schema: Node) -> bool:
    return fault_of(schema).startswith("Unsatisfiable")


def listed(values: Sequence[Any], give_up: GiveUp) -> list[Node]:
    for value in values:
        if type(value) is int and abs(value) > _EXACT:
            give_up(
                UnenforceableError(f"the constant {value!s:.40}", "give one so large as a string")
            )
            return [{"type": "integer"}]
    return [{"enum": list(values)}] if values else []


def numbers(parts: Sequence[Schema], give_up: GiveUp) -> list[Node]:
    is_integer = any(part.is_integer for part in parts)
    low, high = _range(parts)
    if low and high and not is_integer:
        low, high = _off_whole_ends(low, high)
    form: Node = {"type": "integer" if is_integer else "number"}
    for bound, side, inward in ((low, "Minimum", 1), (high, "Maximum", -1)):
        if bound and bound.value * inward >= _LARGEST / 10:
            give_up(
                UnenforceableError(f"the {side.lower()} at {parts[0].place}", "it is too large")
            )
        elif bound and abs(bound.value) >= _EXACT:  # past its rounding error, on the safe side
            within = min(max(bound.value, -_LARGEST), _LARGEST)
            form[side.lower()] = within + inward * 2 * math.ulp(within)
            form[f"x-exact{side}"] = [repr(bound.value), bound.is_exclusive]  # for our own rules
        elif bound:
            form[f"exclusive{side}" if bound.is_exclusive else side.lower()] = bound.value
    for part in parts:
        if part.multiple_of and fault_of({"type": "number", "multipleOf": part.multiple_of}):
            give_up(UnenforceableError(f"`multipleOf` at {part.place}", "it has too many digits"))
        elif part.multiple_of:
            form.setdefault("allOf", []).append({"multipleOf": part.multiple_of})
    return [] if len(form) > 1 and _is_unsatisfiable(form) else [form]


def is_empty_range(parts: Sequence[Schema]) -> bool:
    low, high = _range(parts)
    if not (low and high):
        return False
    is_open = low.is_exclusive or high.is_exclusive
    return low.value >= high.value if is_open else low.value > high.value


def _range(parts: Sequence[Schema]) -> tuple[Bound | None, Bound | None]:
    highs = (bound for part in parts for bound in part.highs)
    high = min(highs, key=lambda bound: (bound.value, not bound.is_exclusive), default=None)
    return max((bound for part in parts for bound in part.lows), default=None), high


def _off_whole_ends(low: Bound, high: Bound) -> tuple[Bound, Bound]:
    """In a range narrower than 1, llguidance allows a whole number even as an exclusive end."""
    if 0 < high.value - low.value < 1:
        digits = 6 - math.floor(math.log10(high.value - low.value))
        if low.is_exclusive and low.value % 1 == 0:
            low = Bound(round(low.value + 10**-digits, digits), True)
        if high.is_exclusive and high.value % 1 == 0:
            high = Bound(round(high.value - 10**-digits, digits), True)
    return low, high


def strings(parts: Sequence[Schema], least: int, most: float, give_up: GiveUp) -> list[Node]:
    rules, formats = [], []
    for part in parts:
        if part.pattern is not None:
            held, is_whole = _held(part.pattern)
            rules += held
            if not is_whole:
                advice = "write it without look-around, word boundaries and back-references"
                give_up(UnenforceableError(f"`pattern` at {part.place}", advice))
        if part.format in ENFORCED_FORMATS:
            formats += [{"format": part.format}]
            formats += [{"pattern": pattern} for pattern in _CALENDAR.get(part.format, [])]
        elif versioned := _UUID_FORMAT.fullmatch(part.format or ""):
            formats += [{"pattern": _uuid_pattern(versioned[1])}]
    form = _string(rules + formats, least, most)
    if formats and fault_of(form):  # a pattern says more than a format, which is an annotation
        form = _string(rules, least, most)
    if len(form) == 1 or not fault_of(form):
        return [form]
    if _is_unsatisfiable(form):
        return []
    give_up(UnenforceableError(f"the string at {parts[0].place}", "give it fewer or plainer rules"))
    return [_string([], least, most)]


def is_empty_string(parts: Sequence[Schema], least: int, most: float) -> bool:
    rules = [rule for part in parts if part.pattern for rule in _held(part.pattern)[0]]
    return bool(rules) and _is_unsatisfiable(_string(rules, least, most))


def _string(rules: list[Node], least: int, most: float) -> Node:
    form: Node = {"type": "string"} | ({"minLength": least} if least else {})
    form |= {"maxLength": int(most)} if most < 2**31 - 1 else {}  # Java's way to say "no limit"
    return form | ({"allOf": rules} if rules else {})


@lru_cache(1024)
def _held(pattern: str) -> tuple[list[Node], bool]:
    """Rules that llguidance takes, and whether together they say all that the pattern does."""

    def is_taken(each: str) -> bool:
        form = {"type": "string", "pattern": each}
        return not fault_of(form) or _is_unsatisfiable(form)

    if is_taken(pattern):
        return [{"pattern": pattern}], True
    plain, is_whole = patterns.without_look_around(pattern)
    held = list(filter(is_taken, plain))
    return [{"pattern": each} for each in held], is_whole and held == plain


def are_distinct_keys(key_patterns: list[str]) -> bool:
    return not fault_of({"type": "object", "patternProperties": dict.fromkeys(key_patterns, True)})


def as_one_pattern(form: Node) -> str | None:
    """For the keys of an object, which can be given nothing else."""
    rules, has_lengths = form.get("allOf", []), bool(form.keys() & {"minLength", "maxLength"})
    if not rules:
        return rf"^[\s\S]{{{form.get('minLength', 0)},{form.get('maxLength', '')}}}$"
    if has_lengths or len(rules) > 1:
        return None
    pattern: str | None = rules[0].get("pattern")
    return _uuid_pattern("[1-8]") if rules[0].get("format") == "uuid" else pattern


def _uuid_pattern(version: str) -> str:
    x = "[0-9a-f]"
    return f"^{x}{{8}}-{x}{{4}}-{version}{x}{{3}}-[89ab]{x}{{3}}-{x}{{12}}$"
