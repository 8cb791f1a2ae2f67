"""Says look-aheads and opposites as plain patterns, in the simple forms that schemas use."""

import re
from collections.abc import Iterable, Sequence
from typing import Any

_CLASS = r"\[(?:\\.|[^\]\\])*\]"
_PIECE = re.compile(rf"\(\?<?[=!]|{_CLASS}|\\.|.", re.DOTALL)
_ONE_CHARACTER = re.compile(rf"{_CLASS}|\\[dDsSwWnrt\W]|[^\\.^$*+?()\[\]{{}}|]")
_LITERAL = re.compile(r"\\\W|[^\\\[]")
_REST, _NO_TEXT = r"[\s\S]*", r"[^\s\S]"

Tree = dict[str, Any]  # by the next character. The key "" says that a text ends here


def without_look_around(pattern: str) -> tuple[list[str], bool]:
    """Patterns that a text must all match, and whether that is enough to match this one."""
    pieces = _PIECE.findall(pattern)
    kept: list[str] = []
    conditions, is_whole = [], True
    while pieces:
        if not re.fullmatch(r"\(\?<?[=!]", piece := pieces.pop(0)):
            kept.append(piece)
            continue
        inside = "".join(_take_group(pieces))
        condition = None
        if kept == ["^"] and piece == "(?=":
            condition = f"^(?:{inside})"
        elif kept == ["^"] and piece == "(?!" and len(_alternatives(_PIECE.findall(inside))) > 1:
            condition = opposite(f"^(?:{inside})")
        elif kept == ["^"] and piece == "(?!":
            condition = opposite(inside[2:] if inside.startswith(".*") else f"^{inside}")
        conditions += [condition] if condition else []
        is_whole = is_whole and condition is not None
    if len(_alternatives(kept)) > 1:  # the look-aheads belong to the first alternative alone
        return ["".join(kept)], False
    return ["".join(kept), *conditions], is_whole


def opposite(pattern: str) -> str | None:
    """A pattern for the texts that this one does not match; None if it is too involved."""
    pieces = _PIECE.findall(pattern)
    at_start, at_end = pieces[:1] == ["^"], pieces[-1:] == ["$"]
    pieces = pieces[at_start : len(pieces) - at_end]
    if len(pieces) == 2 and pieces[1] in "*+" and not (at_start and at_end):
        return (
            _NO_TEXT if pieces[1] == "*" else opposite(pattern.replace("".join(pieces), pieces[0]))
        )
    if len(pieces) == 2 and pieces[1] in "*+" and _ONE_CHARACTER.fullmatch(pieces[0]):
        return f"^({_REST}{_other_than(pieces[:1])}{_REST}){'?' * (pieces[1] == '+')}$"
    if pieces[:1] == ["("] and pieces[-1:] == [")"]:
        pieces = pieces[3 if pieces[1:3] == ["?", ":"] else 1 : -1]
    elif "|" in pieces:
        return None
    texts = _alternatives(pieces)
    is_plain = all(_LITERAL.fullmatch(piece) for text in texts for piece in text)
    if not all(_ONE_CHARACTER.fullmatch(piece) for text in texts for piece in text):
        return None
    if at_start and (is_plain or len(texts) == 1):
        return _outside(texts, is_whole_text=at_end)
    if at_start or len(texts) > 1 or not pieces:
        return None
    other = _other_than(pieces[:1])
    if len(pieces) == 1:
        return f"^({_REST}{other})?$" if at_end else f"^{other}*$"
    if len(pieces) == 2 and pieces[0] == pieces[1] and not at_end:
        return f"^({pieces[0]}?{other})*{pieces[0]}?$"
    return None


def for_whole_text(pattern: str) -> str:
    """For all of each text in which `pattern` is found. Only anchors in its middle are left."""
    ways = []
    for pieces in _alternatives(_PIECE.findall(pattern)):
        if pieces[:1] == ["("] and (pieces[1:2] != ["?"] or pieces[2:3] == [":"]):
            after = pieces[3 if pieces[1:2] == ["?"] else 1 :]
            inside = _take_group(after)
            if not after:
                ways.append(for_whole_text("".join(inside)))
                continue
        start, end = ("" if anchor in pieces else _REST for anchor in "^$")
        middle = pieces[pieces[:1] == ["^"] : len(pieces) - (pieces[-1:] == ["$"])]
        ways.append(start + "".join(middle) + end)
    return "|".join(ways) or "()"


def none_of_texts(texts: Iterable[str]) -> str:
    return _outside([list(map(_escaped, text)) for text in texts], is_whole_text=True)


def _escaped(character: str) -> str:
    return f"\\{character}" if character in r"\.^$*+?()[]{}|&~-" else character


def _outside(texts: Sequence[list[str]], *, is_whole_text: bool) -> str:
    """For what is none of the texts, or what begins with none. Each is a list of pieces."""
    root: Tree = {}
    for text in texts:
        tree = root
        for piece in text:
            tree = tree.setdefault(_escaped(piece[-1]) if _LITERAL.fullmatch(piece) else piece, {})
        tree[""] = {}

    def leaving(tree: Tree) -> str:
        pieces = [piece for piece in tree if piece]
        onward = (piece for piece in pieces if is_whole_text or "" not in tree[piece])
        ways = [_other_than(pieces) + _REST, *(piece + leaving(tree[piece]) for piece in onward)]
        return f"({'|'.join(ways)})" + "?" * ("" not in tree)

    return _NO_TEXT if "" in root and not is_whole_text else f"^{leaving(root)}$"


def _other_than(pieces: list[str]) -> str:
    if not pieces:
        return r"[\s\S]"
    if not pieces[0].startswith("["):
        return f"[^{''.join(pieces)}]"
    return f"[{pieces[0][2:]}" if pieces[0].startswith("[^") else f"[^{pieces[0][1:]}"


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
