"""Rewrites a schema's patterns for llguidance, which matches whole texts and has no look-around."""

import re
from collections.abc import Iterable
from typing import NamedTuple

_PIECE = re.compile(r"\(\?(?:<?[=!]|P?<\w+>|[a-zA-Z-]*:)|\[(?:\\.|[^\]\\])*\]|\\.|.", re.DOTALL)
_LOOK_AROUND = ("(?=", "(?!", "(?<=", "(?<!")
_ANCHORS = {"^": "^", "$": "$", r"\A": "^", r"\z": "$"}
_REST = r"[\s\S]*"


class Conditions(NamedTuple):
    patterns: list[str]  # a text must match all of these
    unmatched: list[str]  # and none of these
    are_enough: bool  # for it to match the pattern that they came from


def without_look_around(pattern: str) -> Conditions:
    pieces = _PIECE.findall(pattern)
    kept: list[str] = []
    ahead: dict[str, list[str]] = {"(?=": [], "(?!": []}
    are_enough = True
    while pieces:
        if (piece := pieces.pop(0)) not in _LOOK_AROUND:
            kept.append(piece)
            continue
        inside = "".join(_take_group(pieces))
        if kept == ["^"] and piece in ahead:
            ahead[piece].append(f"^(?:{inside})")
        else:
            are_enough = False
    if len(_alternatives(kept)) > 1:  # the look-aheads belong to the first alternative alone
        return Conditions(["".join(kept)], [], False)
    return Conditions(["".join(kept), *ahead["(?="]], ahead["(?!"], are_enough)


def for_whole_text(pattern: str) -> str:
    """For all of each text in which `pattern` is found. Its anchors must be at its ends."""
    ways = []
    for pieces in _alternatives([_ANCHORS.get(each, each) for each in _PIECE.findall(pattern)]):
        for way in _by_anchors(pieces):
            start, end = ("" if anchor in way else _REST for anchor in "^$")
            ways.append(start + "".join(piece for piece in way if piece not in _ANCHORS) + end)
    return "|".join(ways) or "()"


def one_of_texts(texts: Iterable[str]) -> str:
    return f"^(?:{'|'.join(map(re.escape, texts))})$"


def _by_anchors(pieces: list[str]) -> list[list[str]]:
    """Splits the groups that have anchors: `(^|,)a` gives `(^)a` and `(,)a`."""
    ways: list[list[str]] = [[]]
    while pieces:
        options = [[piece := pieces.pop(0)]]
        if piece.startswith("("):
            inners = [inside := _take_group(pieces)]
            if _ANCHORS.keys() & inside:
                inners = [way for each in _alternatives(inside) for way in _by_anchors(each)]
            options = [["(?:" if "<" in piece else piece, *inner, ")"] for inner in inners]
        ways = [way + option for way in ways for option in options]
    return ways


def _take_group(pieces: list[str]) -> list[str]:
    """Removes the rest of a group that has been opened, and returns what is inside it."""
    inside, depth = [], 1
    while pieces and (depth := depth + pieces[0].startswith("(") - (pieces[0] == ")")):
        inside.append(pieces.pop(0))
    del pieces[:1]
    return inside


def _alternatives(pieces: list[str]) -> list[list[str]]:
    found: list[list[str]] = [[]]
    depth = 0
    for piece in pieces:
        depth += piece.startswith("(") - (piece == ")")
        if piece == "|" and not depth:
            found.append([])
        else:
            found[-1].append(piece)
    return found
