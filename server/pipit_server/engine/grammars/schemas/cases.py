"""Splits a combination of schemas into the separate ways in which a value can fit it."""

import math
from collections.abc import Iterator, Sequence
from decimal import Decimal
from fractions import Fraction
from typing import Any, NamedTuple

import regex

from pipit_server.engine.grammars.schemas import patterns, scalars
from pipit_server.engine.grammars.schemas.reading import (
    ANYTHING,
    KINDS,
    NOTHING,
    Bound,
    Schema,
    SchemaError,
    UnenforceableError,
    exact,
)

Together = tuple[Schema, ...]  # schemas that one value must fit, all of them

OPPOSITE = "the opposite"  # the origin of a negation, until the keyword that needs it is named
MOST_CASES = 128  # that conditions may split one value into; each is a branch of the grammar
_MOST_LENIENT_STEPS = 100_000  # about a second, so that there is time left for a plainer grammar


class Case(NamedTuple):
    """Values of one kind that keep the plain rules of all `parts`, and fit none of `excluded`."""

    kind: str
    values: tuple[Any, ...] | None = None  # if it is these scalars, which have been checked in full
    parts: Together = ()
    excluded: tuple[tuple[Schema, str], ...] = ()  # each with the keyword that excludes it

    @property
    def sizes(self) -> tuple[int, float]:
        given = [part.sizes.get(self.kind, (0, math.inf)) for part in self.parts]
        least, most = zip((0, math.inf), *given, strict=True)
        return max(least), min(most)

    @property
    def required(self) -> dict[str, None]:
        return {name: None for part in self.parts for name in part.required}

    @property
    def names(self) -> dict[str, None]:
        """The keys in order. Those that the user listed come first."""
        parts = sorted(self.parts, key=lambda part: not part.lists_keys)
        return {name: None for part in parts for name in part.properties} | self.required

    def member(self, name: str) -> Together:
        return tuple(dict.fromkeys(each for part in self.parts for each in member(part, name)))

    def item(self, index: float) -> Together:
        return tuple(dict.fromkeys(filter(None, (item(part, index) for part in self.parts))))


_EVERY_CASE = [Case(k, {"null": (None,), "boolean": (True, False)}.get(k)) for k in KINDS]


class Splitter:
    """It leaves a case out only if it is sure that no value has that form."""

    def __init__(self, strict: bool, ignores_alternatives: bool) -> None:
        self._strict, self._ignores_alternatives, self._steps = strict, ignores_alternatives, 0
        self._is_possible: dict[Together, bool] = {(): True}

    def split(self, schemas: Together) -> list[Case]:
        cases = _EVERY_CASE
        for schema in schemas:
            cases = self.narrow(cases, schema)
        return cases

    def narrow(self, cases: Sequence[Case], schema: Schema) -> list[Case]:
        """What is left of the cases if the value must fit this schema too."""
        self._steps += len(cases)
        if not self._strict and self._steps > _MOST_LENIENT_STEPS:
            raise SchemaError("it combines too many alternatives")
        listed, others = [], []
        for case in cases:
            if case.kind not in schema.kinds:
                continue
            if case.values is None and schema.values is not None:
                values = tuple(
                    value
                    for value in schema.values[case.kind]
                    if all(_keeps_plain_rules(case.kind, value, part) for part in case.parts)
                )
                listed.append(excluding(Case(case.kind, values), case.excluded))
            elif case.values is not None:
                listed.append(_fitting(case, schema))
            else:
                others.append(case)
        listed = [case for case in listed if case.values]
        return listed + self._narrow_open(others, schema) if others else listed

    def _narrow_open(self, cases: list[Case], schema: Schema) -> list[Case]:
        if not schema.keys_come_last:
            cases = self._add_rules(cases, schema)
        for part in schema.all_of:
            cases = self.narrow(cases, part)
        if schema.keys_come_last:
            cases = self._add_rules(cases, schema)
        for options in [] if self._ignores_alternatives else schema.any_of:
            split = [case for option in options for case in self.narrow(cases, option)]
            if not schema.origin or len(split) <= max(MOST_CASES, len(cases)):
                cases = list(dict.fromkeys(split))
            elif self._strict:
                raise UnenforceableError(
                    schema.origin, "it makes too many combinations, so use fewer"
                )
        return cases

    def _add_rules(self, cases: list[Case], schema: Schema) -> list[Case]:
        excluded = tuple((each, schema.origin) for each in schema.none_of)
        added = (
            Case(case.kind, None, (*case.parts, schema), case.excluded + excluded)
            if case.values is None
            else _fitting(case, schema)
            for case in cases
        )
        return [case for case in added if self._may_exist(case, schema)]

    def _may_exist(self, case: Case, newest: Schema) -> bool:
        if case.values is not None:
            return bool(case.values)
        least, most = case.sizes if newest.sizes or case.kind == "array" else (0, math.inf)
        if least > most:
            return False
        if case.kind == "object" and (newest.required or newest.properties or newest.additional):
            return all(self.is_possible(case.member(name)) for name in case.required)
        if case.kind == "array":
            fixed = max(len(part.prefix_items) for part in case.parts)
            return all(self.is_possible(case.item(at)) for at in range(min(least, fixed + 1)))
        if case.kind == "string" and (newest.pattern or newest.unmatched or newest.sizes):
            return bool(scalars.strings(case.parts, *case.sizes, give_up=lambda _: None))
        return case.kind != "number" or bool(scalars.numbers(case.parts, give_up=lambda _: None))

    def is_possible(self, schemas: Together) -> bool:
        if schemas not in self._is_possible:
            self._is_possible[schemas] = True  # for a schema that holds itself
            self._is_possible[schemas] = bool(self.split(schemas))
        return self._is_possible[schemas]


def ways_to_fail(case: Case, schema: Schema) -> Iterator[Schema | None]:
    """Schemas whose values do not fit `schema`. None stands for a way that cannot be written."""
    if case.kind not in schema.kinds:
        yield Schema()
        return
    least, most = schema.sizes.get(case.kind, (0, math.inf))
    if least:
        yield Schema(sizes={case.kind: (0, least - 1)})
    if most < math.inf:
        yield Schema(sizes={case.kind: (int(most) + 1, math.inf)})
    if case.kind == "number":
        yield from (Schema(highs=[Bound(at, not is_open)]) for at, is_open in schema.lows)
        yield from (Schema(lows=[Bound(at, not is_open)]) for at, is_open in schema.highs)
        is_whole = any(part.is_integer for part in case.parts)
        if schema.multiple_of or (schema.is_integer and not is_whole):
            yield None
        if schema.values:
            ends = [[Bound(exact(value), True)] for value in sorted(schema.values["number"])]
            gaps = zip([[], *ends], [*ends, []], strict=True)
            yield from (Schema(lows=lows, highs=highs) for lows, highs in gaps)
    elif case.kind == "string":
        if schema.values:
            yield Schema(unmatched=patterns.one_of_texts(schema.values["string"]))
        if schema.pattern is not None and all(p.pattern != schema.pattern for p in case.parts):
            yield Schema(unmatched=schema.pattern) if scalars.is_taken(schema.pattern) else None
        if schema.format and all(part.format != schema.format for part in case.parts):
            yield None
    elif case.kind == "array":
        for at in range(len(schema.prefix_items) + 1):
            if (inner := item(schema, at)) and inner not in case.item(at):
                items = [*[ANYTHING] * at, negation(inner)]
                yield Schema(prefix_items=items, sizes={"array": (at + 1, math.inf)})
        if schema.contains:
            yield Schema(items=negation(schema.contains[0]))
    else:
        yield from _ways_for_an_object(case, schema)
    yield from (Schema(none_of=[part]) for part in schema.all_of)
    yield from (Schema(none_of=options) for options in schema.any_of)
    yield from schema.none_of


def _ways_for_an_object(case: Case, schema: Schema) -> Iterator[Schema | None]:
    names, required = case.names, case.required
    yield from (Schema(properties={n: NOTHING}) for n in schema.required if n not in required)
    for name in names:
        for inner in member(schema, name):
            if inner not in case.member(name):
                yield Schema(required=[name], properties={name: negation(inner)})
        if schema.property_names and not fits("string", name, schema.property_names):
            yield Schema(required=[name])
    # It could also fail by a key that its own schemas do not name, but nobody wants such a reply.
    if schema.properties.keys() - names or schema.pattern_properties or schema.additional:
        yield None


def negation(schema: Schema) -> Schema:
    """The same object each time, so that a schema that holds itself is seen to do so."""
    if schema.negation is None:
        schema.negation = Schema(none_of=[schema], origin=OPPOSITE)
    return schema.negation


def member(schema: Schema, name: str) -> list[Schema]:
    found = [
        inner for pattern, inner in schema.pattern_properties.items() if _matches(pattern, name)
    ]
    found = [schema.properties[name], *found] if name in schema.properties else found
    return found or ([schema.additional] if schema.additional else [])


def item(schema: Schema, index: float) -> Schema | None:
    return schema.prefix_items[int(index)] if index < len(schema.prefix_items) else schema.items


def fits(kind: str, value: Any, schema: Schema) -> bool:
    """Whether a scalar is valid."""
    return (
        _keeps_plain_rules(kind, value, schema)
        and all(fits(kind, value, part) for part in schema.all_of)
        and all(any(fits(kind, value, each) for each in options) for options in schema.any_of)
        and not any(fits(kind, value, part) for part in schema.none_of)
    )


def excluding(case: Case, excluded: tuple[tuple[Schema, str], ...]) -> Case:
    if case.values is None or not excluded:
        return case._replace(excluded=excluded)
    return _fitting(case, Schema(none_of=[schema for schema, _ in excluded]))


def _fitting(case: Case, schema: Schema) -> Case:
    return Case(case.kind, tuple(v for v in case.values or () if fits(case.kind, v, schema)))


def _keeps_plain_rules(kind: str, value: Any, schema: Schema) -> bool:
    return (
        kind in schema.kinds
        and (schema.values is None or value in schema.values[kind])
        and (kind != "string" or _string_fits(value, schema))
        and (kind != "number" or _number_fits(exact(value), schema))
    )


def _string_fits(text: str, schema: Schema) -> bool:
    least, most = schema.sizes.get("string", (0, math.inf))
    return (
        least <= len(text) <= most
        and (schema.pattern is None or _matches(schema.pattern, text))
        and (schema.unmatched is None or not _matches(schema.unmatched, text))
    )


def _number_fits(number: Decimal, schema: Schema) -> bool:
    step = schema.multiple_of
    return (
        not (schema.is_integer and Fraction(number) % 1)
        and not (step and Fraction(number) % Fraction(exact(step)))
        and all(number > at if is_open else number >= at for at, is_open in schema.lows)
        and all(number < at if is_open else number <= at for at, is_open in schema.highs)
    )


def _matches(pattern: str, text: str) -> bool:
    try:
        return bool(regex.search(pattern, text))
    except regex.error as error:
        raise SchemaError(f"the pattern {pattern!r:.200} is malformed: {error}") from None
