"""Rewrites a JSON schema for generation. What fits the result also fits the original.

A malformed keyword is passed over, for llguidance to name.
"""

import json
import re
from collections.abc import Callable, Iterable
from typing import Any
from urllib.parse import unquote

Node = dict[str, Any]

# llguidance refuses any other, although a format is only an annotation.
ENFORCED_FORMATS = (
    *("date", "time", "date-time", "duration"),
    *("email", "hostname", "ipv4", "ipv6", "uri", "uuid"),
)
_UUID_FORMAT = re.compile("uuid([1-8])")  # pydantic names the version
_ANNOTATIONS = {"title", "description", "default", "examples", "$comment", "deprecated"}
_ALTERNATIVES = ("anyOf", "oneOf")
_INNER_MAPS = ("properties", "patternProperties")
_INNER = ("additionalProperties", "items", "prefixItems", "additionalItems")
_SHAPING = {*_INNER_MAPS, *_INNER, "required", "minProperties", "const", "enum"}
_OPENING = {"additionalProperties", "unevaluatedProperties", "minProperties", "const", "enum"}


def enforceable(source: str) -> tuple[str, str]:
    """The schema in keywords that llguidance has; and that with its objects closed."""
    schema = _Schema(json.loads(source))
    for node in schema.nodes():
        schema.spell_out_keys(node)
    for node in schema.nodes():
        _settle_format(node)
    as_given = json.dumps(schema.root)
    schema.close_objects()
    return as_given, json.dumps(schema.root)


class _Schema:
    def __init__(self, root: Node) -> None:
        self.root = root

    def nodes(self) -> list[Node]:
        definitions = [*_values(self.root, "$defs"), *_values(self.root, "definitions")]
        return _reach([self.root, *definitions], self._below)

    def spell_out_keys(self, node: Node) -> None:
        """Says `propertyNames` with the keywords for properties, where they can say it."""
        rule = node.get("propertyNames")
        if isinstance(rule, dict) and rule.keys() - _ANNOTATIONS == {"$ref"}:
            rule = target(self.root, rule)
        if rule is True:
            rule = {}
        if not isinstance(rule, dict) or rule.get("type", "string") != "string":
            return
        rule = {key: rule[key] for key in rule.keys() - _ANNOTATIONS - {"type"}}
        if rule.get("format") == "uuid" and "pattern" not in rule:
            del rule["format"]
            rule["pattern"] = _uuid_pattern("[1-8]")
        _settle_format(rule)
        if rule:
            keys = _keys_for(rule, node.get("additionalProperties", True))
            if keys is None or any(node.get(keyword) for keyword in _INNER_MAPS):
                return
            node |= keys | {"additionalProperties": False}
        del node["propertyNames"]

    def close_objects(self) -> None:
        """A small model invents keys wherever it may, so allow only those that the schema names.

        Schemas that describe one value together are closed as a whole, over all their names.
        """
        nodes = self.nodes()
        wholes = {id(node): _reach([node], self._beside) for node in nodes if _combines(node)}
        stay_open: list[Node] = []
        for whole, *parts in wholes.values():
            if any("$ref" in part and target(self.root, part) is None for part in (whole, *parts)):
                return  # it names an anchor, so what it combines is not known
            stay_open += parts + _reach(_contested([whole, *parts]), self._below)
        open_ids = set(map(id, stay_open))
        for node in nodes:
            if id(node) not in open_ids:
                _close(node, wholes.get(id(node), [node]))

    def _beside(self, node: Node) -> list[Any]:
        """The schemas that apply to the same value."""
        members = [part for key in ("allOf", *_ALTERNATIVES) for part in listed(node, key)]
        return [target(self.root, node), *members]

    def _below(self, node: Node) -> list[Any]:
        return self._beside(node) + [inner for _, inner in _inside(node)]


def target(root: Node, node: Node) -> Any:
    """What the node's `$ref` points to, if that is inside the schema."""
    reference = node.get("$ref")
    if not isinstance(reference, str) or reference.partition("/")[0] != "#":
        return None
    found: Any = root
    for step in unquote(reference).split("/")[1:]:
        key = step.replace("~1", "/").replace("~0", "~")
        try:
            found = found[int(key) if isinstance(found, list) else key]
        except (LookupError, TypeError, ValueError):
            return None
    return found


def _settle_format(node: Node) -> None:
    name = node.get("format")
    if isinstance(name, str) and name not in ENFORCED_FORMATS:
        del node["format"]
        if versioned := _UUID_FORMAT.fullmatch(name):
            node.setdefault("pattern", _uuid_pattern(versioned[1]))


def _uuid_pattern(version: str) -> str:
    x = "[0-9a-f]"
    return f"^{x}{{8}}-{x}{{4}}-{version}{x}{{3}}-[89ab]{x}{{3}}-{x}{{12}}$"


def _keys_for(rule: Node, value: Any) -> Node | None:
    if rule.keys() in ({"enum"}, {"const"}):
        names = listed(rule, "enum") + listed(rule, "const")
        return {"properties": {name: value for name in names if isinstance(name, str)}}
    if rule.keys() == {"pattern"} and isinstance(rule["pattern"], str):
        return {"patternProperties": {rule["pattern"]: value}}
    if rule.keys() <= {"minLength", "maxLength"} and all(type(n) is int for n in rule.values()):
        lengths = f"{rule.get('minLength', 0)},{rule.get('maxLength', '')}"
        return {"patternProperties": {f"^.{{{lengths}}}$": value}}
    return None


def _combines(node: Node) -> bool:
    """Whether a value must fit several schemas here, rather than one of several."""
    has_shape = not _SHAPING.isdisjoint(node)
    others = sum(key in node for key in ("$ref", *_ALTERNATIVES)) + len(listed(node, "allOf"))
    return has_shape + others > 1


def _contested(parts: list[Node]) -> list[Node]:
    """The schemas of members that more than one part describes, so that none has all the names."""
    by_name: dict[str | None, list[tuple[int, Node]]] = {}
    for number, part in enumerate(parts):
        for name, inner in _inside(part):
            by_name.setdefault(name, []).append((number, inner))
    unnamed = {number for number, _ in by_name.get(None, [])}
    contested = []
    for name, claims in by_name.items():
        rivals = claims if name is not None else [c for each in by_name.values() for c in each]
        if len(unnamed | {number for number, _ in rivals}) > 1:
            contested += [inner for _, inner in claims]
    return contested


def _close(node: Node, parts: list[Node]) -> None:
    if (
        any(key in part for part in parts for key in _INNER_MAPS)
        and all(_OPENING.isdisjoint(part) for part in parts)
        and not any("patternProperties" in part for part in parts[1:])
        and isinstance(named := node.setdefault("properties", {}), dict)
    ):
        names = [name for part in parts for name in mapped(part, "properties")]
        names += [name for part in parts for name in listed(part, "required")]
        named |= {name: True for name in names if isinstance(name, str) and name not in named}
        node["additionalProperties"] = False


def _inside(node: Node) -> list[tuple[str | None, Node]]:
    """The schemas of a value's members, each with the member's name if it has one."""
    unnamed = _values(node, "patternProperties") + [s for key in _INNER for s in listed(node, key)]
    members = [*mapped(node, "properties").items(), *((None, inner) for inner in unnamed)]
    return [(name, inner) for name, inner in members if isinstance(inner, dict)]


def _reach(starts: Iterable[Any], neighbours: Callable[[Node], list[Any]]) -> list[Node]:
    """Each once, in the order of first mention. References may form long chains and cycles."""
    found: dict[int, Node] = {}
    stack = list(starts)[::-1]
    while stack:
        if isinstance(node := stack.pop(), dict) and id(node) not in found:
            found[id(node)] = node
            stack += neighbours(node)[::-1]
    return list(found.values())


def listed(node: Node, keyword: str) -> list[Any]:
    value = node.get(keyword, [])
    return value if isinstance(value, list) else [value]


def mapped(node: Node, keyword: str) -> Node:
    value = node.get(keyword)
    return value if isinstance(value, dict) else {}


def _values(node: Node, keyword: str) -> list[Any]:
    return list(mapped(node, keyword).values())
