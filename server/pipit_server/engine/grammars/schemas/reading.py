"""Reads a JSON schema of any draft, with its references resolved and its keywords checked.

`oneOf`, `if` and the dependencies become combinations of "all of", "any of" and "none of".
"""

import json
import math
import re
import reprlib
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from decimal import Decimal
from typing import Any, NamedTuple

from referencing import Registry
from referencing import jsonschema as drafts

KINDS = ("null", "boolean", "number", "string", "array", "object")
_KIND_OF = {type(None): "null", bool: "boolean", int: "number", float: "number", str: "string"}
_SIZES = {"string": "Length", "array": "Items", "object": "Properties"}
_ENDLESS = 2**31 - 1  # Java's way to say that a size has no limit
_SINCE_2019 = {
    *("dependentRequired", "dependentSchemas", "minContains", "maxContains", "prefixItems"),
    *("unevaluatedItems", "unevaluatedProperties"),
}
_SINCE_6 = {"const", "contains", "propertyNames"}
# The keywords that each of the older drafts lacks. These drafts also ignore all beside a `$ref`.
_LACKED = {
    "draft-07": _SINCE_2019,
    "draft-06": _SINCE_2019 | {"if"},
    "draft-04": _SINCE_2019 | {"if"} | _SINCE_6,
}
_NAMES_OF_TYPES: dict[Any, str] = {
    str: "a string",
    list: "a list",
    dict: "an object",
    bool: "true or false",
    (int, float): "a number",
}


class SchemaError(ValueError):
    """The message is for whoever wrote the schema."""


class UnenforceableError(SchemaError):
    """The schema is sound, but has a rule that no grammar can hold."""

    def __init__(self, rule: str, advice: str = "leave it out") -> None:
        super().__init__(f"{rule} cannot be enforced while a reply is written: {advice}")
        self.rule = rule


class Bound(NamedTuple):
    value: Decimal
    is_exclusive: bool = False


@dataclass(eq=False)
class Schema:
    """A rule about one kind of value says nothing about values of other kinds."""

    place: str = ""  # where the user wrote it; empty if it was made up here
    kinds: tuple[str, ...] = KINDS
    values: dict[str, dict[Any, None]] | None = None  # ordered sets of scalars, by kind
    sizes: dict[str, tuple[int, float]] = field(default_factory=dict)  # least and most, by kind

    all_of: list["Schema"] = field(default_factory=list)
    any_of: list[list["Schema"]] = field(default_factory=list)  # one from each list must fit
    none_of: list["Schema"] = field(default_factory=list)
    origin: str = ""  # the keyword that `any_of` or `none_of` stands for, for messages
    negation: "Schema | None" = None  # made when it is first needed

    is_integer: bool = False
    lows: list[Bound] = field(default_factory=list)
    highs: list[Bound] = field(default_factory=list)
    multiple_of: float | None = None

    pattern: str | None = None
    unmatched: str | None = None  # a pattern that it must not match
    format: str | None = None

    prefix_items: list["Schema"] = field(default_factory=list)
    items: "Schema | None" = None
    contains: list["Schema"] = field(default_factory=list)  # once for each item that must fit
    is_unique: bool = False
    unheld: str = ""  # a rule about arrays that no grammar holds

    properties: dict[str, "Schema"] = field(default_factory=dict)
    pattern_properties: dict[str, "Schema"] = field(default_factory=dict)
    additional: "Schema | None" = None
    unevaluated: "Schema | None" = None
    property_names: "Schema | None" = None
    required: list[str] = field(default_factory=list)
    lists_keys: bool = False  # whether the user gave `properties` or `patternProperties`
    keys_come_last: bool = False  # whether `properties` stands after `allOf` and its like


ANYTHING, NOTHING = Schema(), Schema(kinds=())


def read(source: Any, *, strict: bool) -> Schema:
    return _Reader(source, strict).root


def exact(number: float) -> Decimal:
    """As the schema's author wrote it, and not as the nearest float."""
    return Decimal(repr(number))


def one_of_values(values: Iterable[Any]) -> Schema:
    scalars: dict[str, dict[Any, None]] = {}
    containers = []
    for value in values:
        if isinstance(value, list):
            items = [one_of_values([item]) for item in value]
            sizes: dict[str, tuple[int, float]] = {"array": (len(value), len(value))}
            containers.append(Schema(kinds=("array",), prefix_items=items, sizes=sizes))
        elif isinstance(value, dict):
            members = {name: one_of_values([member]) for name, member in value.items()}
            containers.append(
                Schema(kinds=("object",), properties=members, required=[*value], additional=NOTHING)
            )
        else:
            scalars.setdefault(_KIND_OF[type(value)], {})[value] = None
    listed = Schema(kinds=tuple(scalars), values=scalars)
    return Schema(any_of=[[listed, *containers]]) if containers else listed


class _Node:
    """One object of the schema's JSON, whose keywords are checked as they are fetched."""

    def __init__(self, keywords: dict[str, Any], place: str, resolver: Any) -> None:
        self.keywords, self.place, self.resolver = keywords, place, resolver

    def get(self, keyword: str, expected: Any, default: Any = None) -> Any:
        value = self.keywords.get(keyword, default)
        is_flag = isinstance(value, bool) and expected is not bool
        if keyword in self.keywords and (is_flag or not isinstance(value, expected)):
            raise self.malformed(keyword, _NAMES_OF_TYPES[expected])
        return value

    def count(self, keyword: str, default: float) -> Any:
        value = self.get(keyword, (int, float), default)
        if keyword in self.keywords and (value < 0 or value % 1):
            raise self.malformed(keyword, "a whole number, 0 or more")
        if value < _ENDLESS:
            return int(value)
        if default < math.inf:
            raise self.malformed(keyword, f"less than {_ENDLESS:,}")
        return math.inf

    def names(self, keyword: str, value: Any) -> list[str]:
        if not (isinstance(value, list) and all(isinstance(name, str) for name in value)):
            raise self.malformed(keyword, "a list of names")
        return value

    def at(self, keyword: str) -> str:
        return f"`{keyword}` at {self.place}"

    def malformed(self, keyword: str, expected: str) -> SchemaError:
        given = reprlib.repr(self.keywords[keyword])
        return SchemaError(f"{self.at(keyword)} must be {expected}, but is {given}")


class _Reader:
    def __init__(self, source: Any, strict: bool) -> None:
        self._strict = strict
        self._read: dict[int, Schema] = {}
        declared = source.get("$schema") if isinstance(source, dict) else None
        self._draft = drafts.specification_with(str(declared), default=drafts.DRAFT202012)
        # Holding a keyword that the draft ignores does no harm, unless a value must fail a schema.
        negates = re.search('"(oneOf|not|if)":', json.dumps(source))
        self._ignored = _LACKED.get(self._draft.name, set()) if negates else set()
        resolver = Registry().with_resource("", self._draft.create_resource(source)).resolver()
        self.root = self._schema(source, "#", resolver)

    def _schema(self, source: Any, place: str, resolver: Any, is_entered: bool = False) -> Schema:
        if isinstance(source, bool):
            return ANYTHING if source else NOTHING
        if not isinstance(source, dict):
            raise SchemaError(f"{place} must be a schema, but is {reprlib.repr(source)}")
        if id(source) in self._read:
            return self._read[id(source)]
        schema = self._read[id(source)] = Schema(place)
        if not is_entered and isinstance(source.get("$id", source.get("id")), str):
            resolver = resolver.in_subresource(self._draft.create_resource(source))
        kept = {"$ref"} if self._ignored and "$ref" in source else source.keys() - self._ignored
        node = _Node({key: source[key] for key in source if key in kept}, place, resolver)
        self._read_kinds(schema, node)
        for kind in schema.kinds:
            if noun := _SIZES.get(kind):
                sizes = node.count(f"min{noun}", 0), node.count(f"max{noun}", math.inf)
                schema.sizes |= {} if sizes == (0, math.inf) else {kind: sizes}
        if "number" in schema.kinds:
            schema.lows, schema.highs = _bounds(node, "Minimum"), _bounds(node, "Maximum")
            schema.multiple_of = node.get("multipleOf", (int, float))
            if schema.multiple_of is not None and schema.multiple_of <= 0:
                raise node.malformed("multipleOf", "above 0")
        if "string" in schema.kinds:
            schema.pattern, schema.format = node.get("pattern", str), node.get("format", str)
        if "array" in schema.kinds:
            self._read_array(schema, node)
        if "object" in schema.kinds:
            self._read_object(schema, node)
        self._read_combinations(schema, node)
        if "$ref" in source and vars(schema) == vars(Schema(place, all_of=schema.all_of[:1])):
            self._read[id(source)] = schema.all_of[0]  # so that all its uses share one definition
        return self._read[id(source)]

    def _inner(self, node: _Node, keyword: str) -> Schema | None:
        if keyword not in node.keywords:
            return None
        return self._schema(node.keywords[keyword], f"{node.place}/{keyword}", node.resolver)

    def _list(self, node: _Node, keyword: str) -> list[Schema]:
        return [
            self._schema(source, f"{node.place}/{keyword}/{at}", node.resolver)
            for at, source in enumerate(node.get(keyword, list, []))
        ]

    def _map(self, node: _Node, keyword: str) -> dict[str, Schema]:
        return {
            name: self._schema(source, f"{node.place}/{keyword}/{name:.100}", node.resolver)
            for name, source in node.get(keyword, dict, {}).items()
        }

    def _read_kinds(self, schema: Schema, node: _Node) -> None:
        given = node.keywords.get("type", list(KINDS))
        types = given if isinstance(given, list) else [given]
        if not all(name in (*KINDS, "integer") for name in types):
            raise node.malformed("type", f"one or more of {', '.join(KINDS)} and integer")
        schema.is_integer = "integer" in types and "number" not in types
        schema.kinds = tuple(dict.fromkeys("number" if t == "integer" else t for t in types))
        if "enum" in node.keywords:
            schema.all_of.append(one_of_values(node.get("enum", list)))
        if "const" in node.keywords:
            schema.all_of.append(one_of_values([node.keywords["const"]]))

    def _read_array(self, schema: Schema, node: _Node) -> None:
        is_old_tuple = isinstance(node.keywords.get("items"), list)
        schema.prefix_items = self._list(node, "items" if is_old_tuple else "prefixItems")
        schema.items = self._inner(node, "additionalItems" if is_old_tuple else "items")
        schema.is_unique = node.get("uniqueItems", bool, False)
        if contains := self._inner(node, "contains"):
            schema.contains = [contains] * node.count("minContains", 1)
        for keyword in ("maxContains", "unevaluatedItems"):
            if node.keywords.get(keyword, True) is not True:
                schema.unheld = node.at(keyword)

    def _read_object(self, schema: Schema, node: _Node) -> None:
        schema.required = node.names("required", node.keywords.get("required", []))
        schema.properties = self._map(node, "properties")
        schema.pattern_properties = self._map(node, "patternProperties")
        schema.additional = self._inner(node, "additionalProperties")
        schema.unevaluated = self._inner(node, "unevaluatedProperties")
        schema.property_names = self._inner(node, "propertyNames")
        schema.lists_keys = "properties" in node.keywords or "patternProperties" in node.keywords
        ordering = ("properties", "$ref", "allOf", "anyOf", "oneOf")
        first = next((key for key in node.keywords if key in ordering), "")
        schema.keys_come_last = "properties" in node.keywords and first != "properties"

    def _read_combinations(self, schema: Schema, node: _Node) -> None:
        for keyword in node.keywords:  # in the user's order, which becomes that of the keys
            origin = node.at(keyword)
            if keyword == "$ref":
                schema.all_of.append(self._referent(node))
            elif keyword == "allOf":
                schema.all_of += self._list(node, keyword)
            elif keyword == "anyOf":
                schema.all_of.append(Schema(any_of=[self._list(node, keyword)]))
            elif keyword == "oneOf":
                schema.all_of.append(_exactly_one(self._list(node, keyword), origin))
            elif keyword in ("$dynamicRef", "$recursiveRef") and self._strict:
                raise UnenforceableError(origin, "use `$ref`")
        if excluded := self._inner(node, "not"):
            schema.none_of, schema.origin = [excluded], node.at("not")
        if condition := self._inner(node, "if"):
            then, otherwise = (self._inner(node, key) or ANYTHING for key in ("then", "else"))
            unmet = Schema(all_of=[otherwise], none_of=[condition], origin=node.at("if"))
            schema.any_of.append([Schema(all_of=[_as_test(condition), then]), unmet])
            schema.origin = schema.origin or node.at("if")
        for keyword in ("dependencies", "dependentRequired", "dependentSchemas"):
            for name, needed in node.get(keyword, dict, {}).items():
                if isinstance(needed, list):
                    needed = Schema(required=node.names(keyword, needed))
                else:
                    needed = self._schema(needed, f"{node.place}/{keyword}/{name}", node.resolver)
                present = Schema(kinds=("object",), required=[name], all_of=[needed])
                schema.any_of.append([Schema(properties={name: NOTHING}), present])
                schema.origin = schema.origin or node.at(keyword)

    def _referent(self, node: _Node) -> Schema:
        reference = node.get("$ref", str)
        try:
            found = node.resolver.lookup(reference)
        except (MemoryError, RecursionError):
            raise
        except Exception:  # a pointer into something that is no schema fails in many ways
            if not self._strict:
                return ANYTHING
            raise SchemaError(
                f"{node.at('$ref')} names {reference!r:.200}, which is not inside the schema"
            ) from None
        return self._schema(found.contents, f"{reference:.200}", found.resolver, is_entered=True)


def _bounds(node: _Node, side: str) -> list[Bound]:
    plain, flag = node.get(side.lower(), (int, float)), node.keywords.get(f"exclusive{side}")
    bounds = [] if plain is None else [Bound(exact(plain), flag is True)]  # a flag, as in draft 4
    if flag is not None and not isinstance(flag, bool):
        bounds.append(Bound(exact(node.get(f"exclusive{side}", (int, float))), True))
    return bounds


def _as_test(condition: Schema) -> Schema:
    """An `if` mentions a key or two, and does not mean that these are all that an object has."""
    return replace(condition, lists_keys=False)


def _exactly_one(options: list[Schema], origin: str) -> Schema:
    tagged = [(option, _tags(option)) for option in options]
    exclusive = []
    for at, (option, tags) in enumerate(tagged):
        rivals = [
            rival
            for rival, rival_tags in tagged[:at] + tagged[at + 1 :]
            if not any(tags[key].isdisjoint(rival_tags[key]) for key in tags if key in rival_tags)
        ]
        exclusive.append(Schema(all_of=[option], none_of=rivals, origin=origin))
    return Schema(any_of=[exclusive])


def _tags(schema: Schema, depth: int = 4) -> dict[str | None, set[Any]]:
    """The few values that it, or a required key of it, may have. They tell most options apart."""
    tags: dict[str | None, set[Any]] = {}
    if schema.values is not None:
        tags[None] = {value for values in schema.values.values() for value in values}
    if depth:
        for part in schema.all_of:
            tags |= _tags(part, depth - 1)
        for name in schema.required if schema.kinds == ("object",) else ():
            inner = _tags(schema.properties.get(name, ANYTHING), min(depth - 1, 2))
            tags |= {name: inner[None]} if None in inner else {}
    return tags
