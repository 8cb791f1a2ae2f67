"""Terminals for the contents of a string, with any of JSON's escapes."""

import re
import sys
from collections.abc import Iterator
from functools import cache

import regex
from llguidance import regex_to_lark

from pipit_server.engine.grammars.lark import Span, digit_spans, matching, numerals

_SHORT_ESCAPES = dict(zip(b'"\\/\b\f\n\r\t', ['"', r"\\", "/", *"bfnrt"], strict=True))
_STRUCTURE = r"\((?:\?:|\?P?<\w+>|(?!\?))|[)|*+?]|\{\d+(?:,\d*)?\}"
_CHARACTER = (
    r"\[(?:\\.|[^\]\\[])+\]|\\[pP]\{[^}]*\}|\\u\w{4}|\\x\w{2}|\\[dDsSwWnrtfv\W_]|[^\\\[({^$]"
)
_PIECE = re.compile(f"({_STRUCTURE})|({_CHARACTER})|(.)", re.DOTALL)
_AFTER_LAST_SPACE = 0x3001


class UnreadPatternError(ValueError):
    """It has syntax that is rare in schemas, such as a flag or a nested class."""


@cache
def escaped(pattern: str) -> str:
    pieces = []
    for structure, character, other in _PIECE.findall(pattern):
        if other:
            raise UnreadPatternError(pattern)
        pieces.append(structure or _spellings(_code_points(character)))
    return matching("".join(pieces))


@cache
def _code_points(character: str) -> tuple[Span, ...]:
    """Those that match one character of a pattern, such as `a`, `.` or `[^0-9]`."""
    if len(character) == 1 and character != ".":
        return ((ord(character), ord(character)),)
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
