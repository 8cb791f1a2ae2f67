"""Restates tools' schemas for Gemma 4's template, which shows a parameter only through its `type`.

Otherwise the model would learn nothing about an optional parameter or a nested model, as pydantic
and zod write them. This changes only the prompt: the grammar still follows the schema as given.
"""

from collections.abc import Sequence
from typing import Any

from pipit_model.text.tools.arguments import as_json
from pipit_model.text.tools.parameter_types import referent, type_of
from pipit_model.text.tools.turns import Fields

_MOST_INLINED = 100_000  # characters, in all; definitions that use each other multiply
_DEEPEST = 12


def with_plain_types(tools: Sequence[Fields]) -> list[Fields]:
    room = _MOST_INLINED

    def plain(node: Any, root: Fields, inside: tuple[str, ...]) -> Any:
        """`inside` has the references that led here, and an empty text for each other step."""
        nonlocal room
        if not isinstance(node, dict) or len(inside) > _DEEPEST:
            return node
        node, deeper = dict(node), (*inside, "")
        target, reference = referent(root, node), str(node.pop("$ref", ""))
        if isinstance(target, dict) and reference not in inside and room > 0:
            room -= len(as_json(target))
            return plain(target | node, root, (*inside, reference))
        options = node.get("anyOf") or node.get("oneOf") or node.get("allOf")
        if isinstance(options, list) and "type" not in node:
            others = [option for option in options if option != {"type": "null"}]
            rest = {key: node[key] for key in node if key not in ("anyOf", "oneOf", "allOf")}
            if others and isinstance(others[0], dict):  # the template has no way to show a choice
                return plain(others[0] | rest | {"nullable": others != options}, root, deeper)
        if "const" in node:
            node["enum"] = [node["const"]]
        if isinstance(values := node.get("enum"), list):
            node.setdefault("type", list(dict.fromkeys(map(type_of, values))))
        if isinstance(types := node.get("type"), list):
            node["type"] = next((name for name in types if name != "null"), "null")
            node["nullable"] = "null" in types
        if isinstance(members := node.get("properties"), dict):
            node["properties"] = {key: plain(each, root, deeper) for key, each in members.items()}
        if "items" in node:
            node["items"] = plain(node["items"], root, deeper)
        return {key: rule for key, rule in node.items() if (key, rule) != ("nullable", False)}

    def restated(function: Fields) -> Fields:
        schema = function.get("parameters", {})
        return function | {"parameters": plain(schema, schema, ())}

    return [tool | {"function": restated(tool["function"])} for tool in tools]
