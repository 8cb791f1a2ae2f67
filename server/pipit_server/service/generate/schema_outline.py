"""A JSON schema as the list of fields that a chat model is shown.

Given the schema itself, a small model copies its titles and keywords into the values.
A malformed keyword is skipped here, since compiling the grammar reports it.
"""

import json
from typing import Any, NamedTuple

from pipit_model.text.tools.parameter_types import listed, referent

Node = dict[str, Any]

_DEEPEST = 40  # counting references and alternatives
_MOST_CHOICES = 100  # of an enum, which the grammar holds whole
_RULES = (
    *("format", "pattern", "minLength", "maxLength", "minItems", "maxItems", "multipleOf"),
    *("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "default", "examples"),
)


class _Value(NamedTuple):
    facts: list[str]  # its type and rules
    descriptions: list[str]
    fields: list[str]  # lines


def outline(schema: Node, *, beside_tools: bool) -> str:
    facts, descriptions, fields = _Outliner(schema).read(schema, "the whole reply", 0)
    order = "Give your final answer in JSON" if beside_tools else "Reply in JSON"
    order += "" if facts in ([], ["object"]) else f" ({', '.join(facts)})"
    order += ", with these fields:" if fields else "."
    return "\n".join([*descriptions, order, *fields])


class _Outliner:
    def __init__(self, root: Node) -> None:
        self._root = root
        self._first_names: dict[int, str] = {}  # so that each definition is spelled out once

    def read(self, node: Any, name: str, depth: int) -> _Value:
        if not isinstance(node, dict) or depth > _DEEPEST:
            return _Value([], [], [])
        if id(node) in self._first_names:
            return _Value([f"like {self._first_names[id(node)]:.60}"], [], [])
        self._first_names[id(node)] = name

        def inner(*keywords: str) -> list[_Value]:
            parts = (part for keyword in keywords for part in listed(node, keyword))
            return [self.read(part, name, depth + 1) for part in parts]

        fields, required = [], {key for key in listed(node, "required") if isinstance(key, str)}
        for key, part in _mapped(node, "properties").items():
            value = self.read(part, key, depth + 1)
            value.facts.extend([] if key in required else ["optional"])
            fields += _entry(key, value)
        for part in (
            *_mapped(node, "patternProperties").values(),
            node.get("additionalProperties"),
        ):
            if isinstance(part, dict):
                fields += _entry("any key", self.read(part, name, depth + 1))
        items = _one_of(inner("prefixItems", "items"))
        facts = [_type_of(node, ", ".join(items.facts))]
        facts += (f"{rule} {_json(node[rule])}" for rule in _RULES if node.get(rule) is not None)
        description = node.get("description")
        parts = [
            _Value(facts, [description] if isinstance(description, str) else [], fields),
            items._replace(facts=[]),
            self.read(referent(self._root, node), name, depth + 1),
            *inner("allOf"),
            _one_of(inner("anyOf", "oneOf")),
        ]
        return _Value(
            list(dict.fromkeys(fact for part in parts for fact in part.facts if fact)),
            [text for part in parts for text in part.descriptions],
            [line for part in parts for line in part.fields],
        )


def _type_of(node: Node, of_items: str) -> str:
    if choices := listed(node, "enum") + ([node["const"]] if "const" in node else []):
        shown = " or ".join(map(_json, choices[:_MOST_CHOICES]))
        return shown + (" or others" if len(choices) > _MOST_CHOICES else "")
    as_list = f"list of {of_items}" if of_items else "list"
    kinds = dict.fromkeys(kind for kind in listed(node, "type") if isinstance(kind, str))
    return " or ".join(as_list if kind == "array" else kind for kind in kinds)


def _one_of(values: list[_Value]) -> _Value:
    kinds = dict.fromkeys(", ".join(value.facts) for value in values if value.facts)
    facts = [" or ".join(kinds)] if kinds else []
    if sum(bool(value.fields) for value in values) > 1:
        return _Value(facts, [], [line for value in values for line in _entry("one form", value)])
    descriptions = [text for value in values for text in value.descriptions]
    return _Value(facts, descriptions, [line for value in values for line in value.fields])


def _entry(name: str, value: _Value) -> list[str]:
    facts = f" ({', '.join(value.facts)})" if value.facts else ""
    description = f": {' '.join(value.descriptions)}" if value.descriptions else ""
    return [f"- {name}{facts}{description}", *(f"  {line}" for line in value.fields)]


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def _mapped(node: Node, keyword: str) -> Node:
    value = node.get(keyword)
    return value if isinstance(value, dict) else {}
