"""Which values of a parameter are not strings, for a notation in which strings have no quotes.

The grammar and the reader both ask here. The grammar lets no string match the answer, so the reader
is never in doubt. The answer may allow for types that the schema forbids, but never the reverse.
"""

from collections.abc import Mapping
from typing import Any
from urllib.parse import unquote

_NUMBER = r"-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?"
_PATTERNS = {
    "null": "null|None",
    "boolean": "true|false|True|False",
    "integer": _NUMBER,
    "number": _NUMBER,
    "array": r"\[(?s:.*)",
    "object": r"\{(?s:.*)",
}
_TYPES = {
    type(None): "null",
    bool: "boolean",
    int: "number",
    float: "number",
    list: "array",
    dict: "object",
}
_ANY = frozenset(_PATTERNS.values())
_MOST_STEPS = 300  # this runs on the event loop


def non_text_pattern(schema: Mapping[str, Any], key: str) -> str | None:
    """A regular expression for the values of `key` that are not strings, if it can have any."""
    return "|".join(sorted(_Search(schema).patterns(schema, key))) or None


class _Search:
    def __init__(self, root: Mapping[str, Any]) -> None:
        self._root, self._steps = root, 0

    def patterns(self, node: Any, key: str | None = None) -> frozenset[str]:
        """For the value that `node` describes, or else for that value's member `key`."""
        if not isinstance(node, dict) or self._steps > _MOST_STEPS:
            return frozenset() if node is False else _ANY
        self._steps += 1
        found = _stated(node) if key is None else self.patterns(_member(node, key))
        for part in [*listed(node, "allOf")[:_MOST_STEPS], referent(self._root, node)]:
            found &= self.patterns(part, key)
        for keyword in ("anyOf", "oneOf"):
            if 0 < len(options := listed(node, keyword)) < _MOST_STEPS:
                found &= frozenset().union(*(self.patterns(option, key) for option in options))
        return found


def referent(root: Mapping[str, Any], node: Mapping[str, Any]) -> Any:
    """What the node's `$ref` points to; None unless that is a path inside the schema."""
    start, *steps = unquote(str(node.get("$ref"))).split("/")
    found: Any = root
    try:
        for step in steps:
            name = step.replace("~1", "/").replace("~0", "~")
            found = found[int(name) if isinstance(found, list) else name]
    except (LookupError, TypeError, ValueError):
        return None
    return found if start == "#" else None


def type_of(value: Any) -> str:
    return _TYPES.get(type(value), "string")


def _stated(node: dict[str, Any]) -> frozenset[str]:
    if "type" in node:
        names = set(map(str, listed(node, "type")))
    elif "const" in node or "enum" in node:
        values = [node["const"]] if "const" in node else listed(node, "enum")
        names = set(map(type_of, values))
    else:
        return _ANY
    return frozenset(_PATTERNS[name] for name in names & _PATTERNS.keys())


def _member(node: dict[str, Any], key: str) -> Any:
    if isinstance(named := node.get("properties"), dict) and key in named:
        return named[key]
    return "patternProperties" in node or node.get("additionalProperties", True)


def listed(node: dict[str, Any], keyword: str) -> list[Any]:
    value = node.get(keyword, [])
    return value if isinstance(value, list) else [value]
