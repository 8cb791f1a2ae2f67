"""Terminals for the contents of a string: as they are, or with any of JSON's escapes."""

import re
import sys
from collections.abc import Iterator
from functools import cache
from typing import Any

import regex
from llguidance import regex_to_lark

from pipit_server.engine.grammars.notations.lark import (
    Span,
    digit_spans,
    literal,
    matching,
    numerals,
)
from pipit_server.engine.grammars.schemas.patterns import for_whole_text

_DATE = r"\d{4}-(0[1-9]|1[0-2])-(0[1-9]|[12]\d)|\d{4}-(0[13-9]|1[0-2])-30|\d{4}-(0[13578]|1[02])-31"
_TIME = r"([01]\d|2[0-3]):[0-5]\d:[0-5]\d(\.\d+)?(Z|[+-]([01]\d|2[0-3]):[0-5]\d)"
_PERIOD = r"T(\d+H(\d+M(\d+S)?)?|\d+M(\d+S)?|\d+S)"
_LABEL = "[A-Za-z0-9]([A-Za-z0-9-]{0,61}[A-Za-z0-9])?"
_BYTE = r"(25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)"
_HEX = "[0-9a-fA-F]{1,4}"
_ATOM = r"[\w!#$%&'*+/=?^`{|}~-]+"
_URI_LETTER = r"([\w.~!$&'()*+,;=:@/?-]|%[0-9a-fA-F]{2})"
# llguidance does not lend out its own. Each covers the usual ways to write its format.
_FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"({_DATE})T{_TIME}",
    "duration": rf"P(\d+W|(\d+Y(\d+M(\d+D)?)?|\d+M(\d+D)?|\d+D)({_PERIOD})?|{_PERIOD})",
    "email": rf"{_ATOM}(\.{_ATOM})*@{_LABEL}(\.{_LABEL})+",
    "hostname": rf"{_LABEL}(\.{_LABEL})*",
    "ipv4": rf"{_BYTE}(\.{_BYTE}){{3}}",
    "ipv6": f"({_HEX}:){{7}}{_HEX}|({_HEX}(:{_HEX}){{0,2}})?::({_HEX}(:{_HEX}){{0,3}})?",
    "uri": rf"[A-Za-z][A-Za-z0-9+.-]*:{_URI_LETTER}+(#{_URI_LETTER}*)?",
    "uuid": "[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}",
}

_SHORT_ESCAPES = dict(zip(b'"\\/\b\f\n\r\t', ['"', r"\\", "/", *"bfnrt"], strict=True))
_STRUCTURE = r"\((?:\?:|\?P?<\w+>|(?!\?))|[)|*+?]|\{\d+(?:,\d*)?\}"
_CHARACTER = (
    r"\[(?:\\.|[^\]\\[])+\]|\\[pP]\{[^}]*\}|\\u\w{4}|\\x\w{2}|\\[dDsSwWnrtfv\W_]|[^\\\[({^$]"
)
_PIECE = re.compile(f"({_STRUCTURE})|({_CHARACTER})|(.)", re.DOTALL)
_AFTER_LAST_SPACE = 0x3001


class UnreadPatternError(ValueError):
    """It has syntax that is rare in schemas, such as a flag, or an anchor in its middle."""


class BareText:
    def exactly(self, text: str) -> str:
        return literal(text)

    def matching(self, pattern: str) -> str:
        return matching(pattern)

    def containing(self, pattern: str) -> str:
        """A schema's pattern may match anywhere in a text, but a terminal must match all of it."""
        return self.matching(for_whole_text(pattern))

    def fitting(self, form: dict[str, Any]) -> str:
        """`form` is a schema of strings."""
        rules = [
            self.matching(_FORMATS[rule["format"]])
            if "format" in rule
            else self.containing(rule["pattern"])
            for rule in form.get("allOf", ())
        ]
        if not rules or form.keys() & {"minLength", "maxLength"}:
            lengths = f"{form.get('minLength', 0)},{form.get('maxLength', '')}"
            rules.insert(0, self.matching(rf"[\s\S]{{{lengths}}}"))
        return " & ".join(rules)


class EscapedText(BareText):
    def exactly(self, text: str) -> str:
        return matching("".join(_spellings(((code, code),)) for code in map(ord, text)) or "()")

    def matching(self, pattern: str) -> str:
        pieces = []
        for structure, character, other in _PIECE.findall(pattern):
            if other:
                raise UnreadPatternError(pattern)
            pieces.append(structure or _spellings(_code_points(character)))
        return matching("".join(pieces) or "()")


@cache
def _code_points(character: str) -> tuple[Span, ...]:
    """Those that match one character of a pattern, such as `a`, `.` or `[^0-9]`."""
    # To spare a search through a million: most patterns treat all past the last space alike.
    is_simple = character.isascii() and not re.search(r"\\[pPux]", character)
    last = _AFTER_LAST_SPACE if is_simple else sys.maxunicode
    try:
        runs = regex.finditer(f"{regex_to_lark(character, 'dw')}+", _up_to(last), regex.V1)
    except regex.error:
        raise UnreadPatternError(character) from None
    return tuple(
        (run.start(), sys.maxunicode if run.end() > last else run.end() - 1) for run in runs
    )


@cache
def _up_to(last: int) -> str:
    blocks = (range(at, min(at + 4096, last + 1)) for at in range(0, last + 1, 4096))
    return "".join("".join(map(chr, block)) for block in blocks)


@cache
def _spellings(spans: tuple[Span, ...]) -> str:
    """A regular expression for each way in which JSON writes one of these characters."""

    def within(*limits: Span) -> Iterator[Span]:
        cut = ((max(a, low), min(b, high)) for low, high in limits for a, b in spans)
        return ((first, last) for first, last in cut if first <= last)

    def unit(first: int, last: int) -> str:
        return rf"\\u(?:{'|'.join(numerals(first, last, 16, 4))})"

    bare = within((0x20, 0x21), (0x23, 0x5B), (0x5D, 0xD7FF), (0xE000, sys.maxunicode))
    members = "".join(rf"\x{{{first:x}}}-\x{{{last:x}}}" for first, last in bare)
    ways = [f"[{members}]"] if members else []
    ways += [rf"\\{short}" for code, short in _SHORT_ESCAPES.items() if any(within((code, code)))]
    ways += [unit(*span) for span in within((0, 0xD7FF), (0xE000, 0xFFFF))]
    for first, last in within((0x10000, sys.maxunicode)):
        for (a, b), (c, d) in digit_spans(first - 0x10000, last - 0x10000, 0x400, 2):
            ways.append(unit(0xD800 + a, 0xD800 + b) + unit(0xDC00 + c, 0xDC00 + d))
    return f"(?:{'|'.join(ways)})" if ways else r"[^\s\S]"
