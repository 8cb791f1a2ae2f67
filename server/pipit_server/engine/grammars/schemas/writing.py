"""Writes each case as a schema in plain keywords, with no reference beside another keyword."""

import math
from collections.abc import Iterator
from itertools import combinations, islice, permutations
from typing import Any

from pipit_server.engine.grammars.schemas import scalars
from pipit_server.engine.grammars.schemas.cases import (
    MOST_CASES,
    OPPOSITE,
    Case,
    Splitter,
    Together,
    excluding,
    fits,
    ways_to_fail,
)
from pipit_server.engine.grammars.schemas.patterns import opposite
from pipit_server.engine.grammars.schemas.reading import (
    ANYTHING,
    KINDS,
    NOTHING,
    Schema,
    SchemaError,
    UnenforceableError,
)

Node = dict[str, Any]

_MOST_ORDERS = 326  # of the items of a set: all those of five values
_FREE = [{"enum": [None]}, {"enum": [True, False]}, *({"type": kind} for kind in KINDS[2:])]


class Writer:
    def __init__(self, *, strict: bool, is_shallow: bool = False) -> None:
        """If `is_shallow`, only the plain rules of the outermost value and its scalars are kept."""
        self._strict, self._is_shallow = strict, is_shallow
        self._splitter, self._depth = Splitter(strict, ignores_alternatives=is_shallow), 0
        self._written: dict[Together, Node | bool | UnenforceableError] = {(): True}
        self._definitions: dict[str, Node | bool] = {}

    def document(self, schema: Schema) -> Node:
        written = self._value((schema,))
        if written is False:
            raise SchemaError(f"no value fits it{self._contradiction(schema)}")
        return ({} if written is True else written) | {"$defs": self._definitions}

    def _contradiction(self, schema: Schema) -> str:
        for name in schema.required:
            if (inner := schema.properties.get(name)) and self._value((inner,)) is False:
                return self._contradiction(inner)
        rules = "such as its type, minimum, maximum and required keys"
        return f": the rules at {schema.place or 'a required key'}, {rules}, contradict each other"

    def _value(self, schemas: Together) -> Node | bool:
        """Arrays and objects become definitions, since they may be shared or hold themselves."""
        if schemas not in self._written:
            name = str(len(self._written))
            self._written[schemas] = {"$ref": f"#/$defs/{name}"}
            self._definitions[name] = False
            self._depth += 1
            try:
                cases = self._splitter.split(schemas)
                forms = [form for case in cases for form in self._of(case)]
                if not (forms or self._strict):  # a `oneOf` whose author meant `anyOf`
                    forms = [form for case in cases for form in self._of(excluding(case, ()))]
                is_free = len(forms) == len(_FREE) and all(form in forms for form in _FREE)
                written = self._definitions[name] = is_free or _either(forms)
                if is_free or not any(form.get("type") in ("array", "object") for form in forms):
                    self._written[schemas] = written
            except UnenforceableError as error:
                self._written[schemas] = error
            finally:
                self._depth -= 1
        if isinstance(known := self._written[schemas], UnenforceableError):
            raise known
        return known

    def _give_up(self, error: UnenforceableError) -> None:
        """The caller goes on without the rule, unless the schema is strict."""
        if self._strict:
            raise error

    def _of(self, case: Case) -> list[Node]:
        if case.values is not None:
            return scalars.listed(case.values, self._give_up)
        if case.excluded and not self._is_shallow:
            return self._excluding(case)
        if case.kind == "number":
            return scalars.numbers(case.parts, self._give_up)
        if case.kind == "string":
            return scalars.strings(case.parts, *case.sizes, self._give_up)
        if self._is_shallow and self._depth > 1:
            return [{"type": case.kind}]
        return self._arrays(case) if case.kind == "array" else self._objects(case)

    def _excluding(self, case: Case) -> list[Node]:
        (schema, origin), rest = case.excluded[0], case._replace(excluded=case.excluded[1:])
        # Keys that the reply will not have often set it apart already.
        overlap = self._splitter.narrow([Case(case.kind, None, case.parts)], schema)
        if case.kind == "object" and _is_closed(case):
            names = case.names
            absent = [next((n for n in each.required if n not in names), None) for each in overlap]
            if None not in absent:
                forbidden = Schema(
                    properties={name: NOTHING for name in absent if name is not None}
                )
                return self._of(rest._replace(parts=(*rest.parts, forbidden)))
        if not overlap:
            return self._of(rest)
        advice = "its alternatives overlap, so use `anyOf`" if "`oneOf`" in origin else None
        unheld = UnenforceableError(origin, advice or "say what is allowed instead")
        forms: list[Node] = []
        failure = None
        for way in ways_to_fail(rest, schema):
            failure = failure or (None if way else unheld)
            for narrowed in self._splitter.narrow([rest._replace(excluded=())], way or NOTHING):
                waiting = (*((each, origin) for each, _ in narrowed.excluded), *rest.excluded)
                try:
                    found = self._of(excluding(narrowed, waiting))
                except UnenforceableError as error:
                    failure = failure or (unheld if error.rule == OPPOSITE else error)
                    continue
                forms += [form for form in found if form not in forms]
            if len(forms) > MOST_CASES:
                forms, failure = [], unheld
                break
        if failure and not forms:
            self._give_up(failure)
            return self._of(rest)
        return forms

    def _arrays(self, case: Case) -> list[Node]:
        least, most = case.sizes
        for rule in filter(None, (part.unheld for part in case.parts)):
            self._give_up(UnenforceableError(rule))
        # The items that `contains` asks for come first after those that have a place of their own.
        fixed = max((len(part.prefix_items) for part in case.parts), default=0)
        contained = [inner for part in case.parts for inner in part.contains]
        prefix = [self._value(case.item(at)) for at in range(int(min(most, fixed)))]
        demanded = [self._value((*case.item(math.inf), inner)) for inner in contained]
        if demanded and (fixed + len(demanded) > most or False in (*prefix, *demanded)):
            place = next(part.place for part in case.parts if part.contains)
            self._give_up(UnenforceableError(f"`contains` at {place}"))
        elif demanded:
            prefix, least = prefix + demanded, max(least, fixed + len(demanded))
        items = most > len(prefix) and self._value(case.item(math.inf))
        if False in (every := [*prefix, items]):
            most = min(most, every.index(False))
            prefix, items = prefix[: int(most)], items if most > len(prefix) else True
        if least > most:
            return []
        if most > 1 and (unique := next((part for part in case.parts if part.is_unique), None)):
            if not prefix and (sets := _sets(items, least, most)) is not None:
                return sets
            advice = "leave it out, or give the items an `enum` of at most five values"
            self._give_up(UnenforceableError(f"`uniqueItems` at {unique.place}", advice))
        rules = {"prefixItems": prefix, "items": items, "minItems": least, "maxItems": most}
        usual = {"prefixItems": [], "items": True, "minItems": 0, "maxItems": math.inf}
        rules = {keyword: rule for keyword, rule in rules.items() if rule != usual[keyword]}
        return [{"type": "array"} | rules]

    def _objects(self, case: Case) -> list[Node]:
        case = case._replace(parts=(*case.parts, *_unevaluated(case)))
        key_rules = tuple(part.property_names for part in case.parts if part.property_names)
        names, required = case.names, case.required
        by_pattern, others = self._unnamed_members(case)
        if key_rules and (by_pattern or others is not False):
            listed, by_pattern, others = self._spell_keys(key_rules, by_pattern, others)
            names |= dict.fromkeys(listed)
        members = {
            name: all(fits("string", name, rule) for rule in key_rules)
            and self._value(case.member(name))
            for name in names
        }
        if any(members[name] is False for name in required):
            return []
        if len(by_pattern) == 1 and others is False and members:
            # llguidance would merge the pattern's schema into each key's again, which fails if
            # either holds itself. So say which keys are forbidden instead.
            [(pattern, value)] = by_pattern.items()
            if isinstance(value, dict) and "$ref" in value and (rest := opposite(pattern)):
                by_pattern, others = {rest: False}, value
        form: Node = {"type": "object", "properties": members, "required": list(required)}
        form |= {"patternProperties": by_pattern, "additionalProperties": others}
        return [_without_defaults(each) for each in self._counted(form, case)]

    def _unnamed_members(self, case: Case) -> tuple[Node, Node | bool]:
        """The values of keys that match each pattern, and those of all other keys."""
        parts = case.parts
        others = not _is_closed(case) and self._value(
            tuple(dict.fromkeys(part.additional for part in parts if part.additional))
        )
        patterns = list(dict.fromkeys(each for part in parts for each in part.pattern_properties))
        if patterns and not scalars.are_distinct_keys(patterns):
            place = next(part.place for part in parts if part.pattern_properties)
            advice = "use patterns without look-around, of which no key can match two"
            self._give_up(UnenforceableError(f"`patternProperties` at {place}", advice))
            return {}, True
        written = {}
        for pattern in patterns:
            inner = (part.pattern_properties.get(pattern, part.additional) for part in parts)
            written[pattern] = self._value(tuple(dict.fromkeys(filter(None, inner))))
        return written, others

    def _spell_keys(
        self, rules: Together, patterns: Node, others: Node | bool
    ) -> tuple[list[str], Node, Node | bool]:
        """Says `propertyNames` with names or a pattern."""
        keys = self._value((*rules, _STRING))
        forms = [] if isinstance(keys, bool) else keys.get("anyOf", [keys])
        if {"type": "string"} in forms:
            return [], patterns, others
        listed = [name for form in forms for name in form.get("enum", [])]
        spelled = [scalars.as_one_pattern(form) for form in forms if "enum" not in form]
        if not spelled:
            return listed, {}, False
        if not patterns and None not in spelled:
            return listed, {"|".join(filter(None, spelled)): others}, False
        advice = "give it only an `enum`, a `pattern` or lengths, with no `patternProperties`"
        self._give_up(
            UnenforceableError(f"`propertyNames` at {rules[0].place.rpartition('/')[0]}", advice)
        )
        return [], patterns, others

    def _counted(self, form: Node, case: Case) -> list[Node]:
        """Holds `minProperties` and `maxProperties`, as llguidance does only for free keys."""
        members, required = form["properties"], form["required"]
        least, most = (size - len(required) for size in case.sizes)
        if most < 0:
            return []
        if least <= 0 and most == math.inf:
            return [form]
        place = next(part.place for part in case.parts if "object" in part.sizes)
        optional = [name for name in members if members[name] is not False and name not in required]
        unnamed = [form["additionalProperties"], *form["patternProperties"].values()]
        is_open = any(value is not False for value in unnamed)
        if is_open and len(optional) < max(least, 1):
            form = form | {"required": required + optional}
            if least - len(optional) > 1:  # nothing keeps the model from writing one key twice
                self._give_up(UnenforceableError(f"`minProperties` at {place}", "name the keys"))
            fewest, at_most = case.sizes
            limit = {"maxProperties": int(at_most)} if at_most < math.inf else {}
            return [form | {"minProperties": fewest} | limit]
        limit_of_forms = max(MOST_CASES, len(optional) + 1)
        choices = list(islice(_choices(optional, max(int(least), 0), most), limit_of_forms + 1))
        if len(choices) > limit_of_forms:
            advice = "its optional keys make too many combinations"
            self._give_up(UnenforceableError(f"the number of properties at {place}", advice))
            return [form]
        if most < math.inf:
            form = form | {"patternProperties": {}, "additionalProperties": False}
        return [
            form
            | {"properties": members | dict.fromkeys(absent, False)}
            | {"required": [*required, *present]}
            for present, absent in choices
        ]


_STRING = Schema(kinds=("string",))


def _is_closed(case: Case) -> bool:
    """A small model invents keys wherever it may, so allow only those that the schemas name."""
    if any(part.additional is NOTHING for part in case.parts):
        return True
    return (
        any(part.lists_keys for part in case.parts)
        and not any(part.additional or part.unevaluated for part in case.parts)
        and (case.sizes[0] <= len(case.names) or any(p.pattern_properties for p in case.parts))
    )


def _unevaluated(case: Case) -> Iterator[Schema]:
    """Says `unevaluatedProperties` as `additionalProperties` beside all keys that are evaluated."""
    for part in case.parts:
        if part.unevaluated:
            within = [part]
            for schema in within:
                inner = [*schema.all_of, *(each for any_of in schema.any_of for each in any_of)]
                within += [each for each in inner if each in case.parts and each not in within]
            if not any(schema.additional for schema in within):
                names = {
                    name: ANYTHING for each in within if each.place for name in each.properties
                }
                patterns = {p: ANYTHING for each in within for p in each.pattern_properties}
                yield Schema(
                    properties=names, pattern_properties=patterns, additional=part.unevaluated
                )


def _choices(names: list[str], least: int, most: float) -> Iterator[tuple[list[str], list[str]]]:
    """The keys that are present and those that are absent, for each way to have so many."""
    if most >= len(names):  # once the first few are chosen, the later ones are free
        for present in combinations(names, least):
            passed = names[: names.index(present[-1])] if present else []
            yield list(present), [name for name in passed if name not in present]
        return
    for count in range(least, int(most) + 1):
        for present in combinations(names, count):
            yield list(present), [name for name in names if name not in present]


def _sets(items: Node | bool, least: int, most: float) -> list[Node] | None:
    """Every list of distinct items, if there are few enough."""
    forms = [{}] if isinstance(items, bool) else items.get("anyOf", [items])
    if not all("enum" in form for form in forms):
        return None
    values = {(type(value) is bool, value): value for form in forms for value in form["enum"]}
    counts = range(least, int(min(most, len(values))) + 1)
    if sum(math.perm(len(values), count) for count in counts) > _MOST_ORDERS:
        return None
    orders = [list(order) for count in counts for order in permutations(values.values(), count)]
    return [{"type": "array", "enum": orders}] if orders else []


def _without_defaults(form: Node) -> Node:
    return {key: rule for key, rule in form.items() if rule is not True and rule not in ({}, [])}


def _either(forms: list[Node]) -> Node | bool:
    return {"anyOf": forms} if len(forms) > 1 else bool(forms) and forms[0]
