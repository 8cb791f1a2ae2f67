"""Writes each case as the plain forms that its values may take."""

import json
import math
from collections.abc import Iterator
from dataclasses import replace
from itertools import combinations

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
from pipit_server.engine.grammars.schemas.forms import (
    MOST_UNORDERED,
    Array,
    Form,
    Listed,
    Object,
    Set,
    Text,
    Value,
)
from pipit_server.engine.grammars.schemas.patterns import one_of_texts
from pipit_server.engine.grammars.schemas.reading import (
    ANYTHING,
    NOTHING,
    Schema,
    SchemaError,
    UnenforceableError,
)

_STRING = Schema(kinds=("string",))
_MOST_LENIENT_KEYS = 20_000  # in all forms together; more would take too much memory to compile


class Writer:
    def __init__(self, *, strict: bool, is_shallow: bool = False) -> None:
        """If `is_shallow`, only the plain rules of the outermost value and its scalars are kept."""
        self._strict, self._is_shallow = strict, is_shallow
        self._splitter, self._depth = Splitter(strict, ignores_alternatives=is_shallow), 0
        self._keys = 0
        self._written: dict[Together, Value | UnenforceableError | None] = {}
        self._by_forms: dict[tuple[Form, ...], Value | None] = {
            (): None
        }  # so that rules are shared

    def document(self, schema: Schema) -> Value:
        if value := self._value((schema,)):
            return value
        raise SchemaError(f"no value fits it{self._contradiction(schema)}")

    def _contradiction(self, schema: Schema) -> str:
        for name in schema.required:
            if (inner := schema.properties.get(name)) and not self._value((inner,)):
                return self._contradiction(inner)
        rules = "such as its type, minimum, maximum and required keys"
        return f": the rules at {schema.place or 'a required key'}, {rules}, contradict each other"

    def _value(self, schemas: Together) -> Value | None:
        """None if nothing fits them all."""
        if schemas not in self._written:
            self._written[schemas] = value = Value()
            self._depth += 1
            try:
                cases = self._splitter.split(schemas)
                forms = [form for case in cases for form in self._of(case)]
                if not (forms or self._strict):  # a `oneOf` whose author meant `anyOf`
                    forms = [form for case in cases for form in self._of(excluding(case, ()))]
                value.forms = forms
                self._written[schemas] = self._by_forms.setdefault(tuple(forms), value)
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

    def _of(self, case: Case) -> list[Form]:
        if case.values is not None:
            return [Listed(tuple(map(json.dumps, case.values)))] if case.values else []
        if case.excluded and not self._is_shallow:
            return self._excluding(case)
        if case.kind == "number":
            return scalars.numbers(case.parts, self._give_up)
        if case.kind == "string":
            return scalars.strings(case.parts, *case.sizes, self._give_up)
        if self._is_shallow and self._depth > 1:
            case = Case(case.kind)
        return self._arrays(case) if case.kind == "array" else self._objects(case)

    def _excluding(self, case: Case) -> list[Form]:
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
        forms: list[Form] = []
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

    def _arrays(self, case: Case) -> list[Form]:
        least, most = case.sizes
        for rule in filter(None, (part.unheld for part in case.parts)):
            self._give_up(UnenforceableError(rule))
        # The items that `contains` asks for come first after those that have a place of their own.
        fixed = max((len(part.prefix_items) for part in case.parts), default=0)
        contained = [inner for part in case.parts for inner in part.contains]
        prefix = [self._value(case.item(at)) for at in range(int(min(most, fixed)))]
        demanded = [self._value((*case.item(math.inf), inner)) for inner in contained]
        if demanded and (fixed + len(demanded) > most or None in (*prefix, *demanded)):
            place = next(part.place for part in case.parts if part.contains)
            self._give_up(UnenforceableError(f"`contains` at {place}"))
        elif demanded:
            prefix, least = prefix + demanded, max(least, fixed + len(demanded))
        item = self._value(case.item(math.inf)) if most > len(prefix) else None
        if None in (every := [*prefix, item]):
            most = min(most, every.index(None))
            prefix, item = prefix[: int(most)], None
        if least > most:
            return []
        if most > 1 and (unique := next((part for part in case.parts if part.is_unique), None)):
            if item and not prefix and (items := _few_values(item)):
                return [Set(items, least, most)] if least <= len(items) else []
            advice = f"leave it out, or give the items an `enum` of at most {MOST_UNORDERED} values"
            self._give_up(UnenforceableError(f"`uniqueItems` at {unique.place}", advice))
        return [Array(tuple(filter(None, prefix)), item, least, most)]

    def _objects(self, case: Case) -> list[Form]:
        case = case._replace(parts=(*case.parts, *_unevaluated(case)))
        key_rules = tuple(part.property_names for part in case.parts if part.property_names)
        names, members = case.names, list(self._unnamed_members(case))
        if key_rules and members and (keys := self._value((*key_rules, _STRING))):
            names |= dict.fromkeys(json.loads(key) for key in keys.listed)
        named = {
            name: value
            for name in names
            if all(fits("string", name, rule) for rule in key_rules)
            and (value := self._value(case.member(name)))
        }
        self._keys += len(named)
        if not self._strict and self._keys > _MOST_LENIENT_KEYS:
            raise SchemaError("it combines too many alternatives")
        if case.required.keys() - named:
            return []
        key_rules += (Schema(unmatched=one_of_texts(names)),) if names else ()
        unnamed = tuple(
            (form, value)
            for rules, value in members
            if (keys := self._value((_STRING, *key_rules, *rules)))
            for form in keys.forms
            if isinstance(form, Text)
        )
        return self._counted(Object(tuple(named.items()), frozenset(case.required), unnamed), case)

    def _unnamed_members(self, case: Case) -> Iterator[tuple[Together, Value]]:
        """The rules for each kind of key that the schemas allow but do not name, and its value."""
        parts = case.parts
        patterns = list(dict.fromkeys(each for part in parts for each in part.pattern_properties))
        if not self._are_distinct(patterns):
            place = next(part.place for part in parts if part.pattern_properties)
            advice = "use patterns without look-around, of which no key can match two"
            self._give_up(UnenforceableError(f"`patternProperties` at {place}", advice))
            patterns, parts, case = [], (), Case(case.kind)
        for pattern in patterns:
            inner = (part.pattern_properties.get(pattern, part.additional) for part in parts)
            if value := self._value(tuple(dict.fromkeys(filter(None, inner)))):
                yield (Schema(pattern=pattern),), value
        others = tuple(dict.fromkeys(part.additional for part in parts if part.additional))
        if not _is_closed(case) and (value := self._value(others)):
            yield tuple(Schema(unmatched=pattern) for pattern in patterns), value

    def _are_distinct(self, patterns: list[str]) -> bool:
        pairs = combinations([Schema(pattern=pattern) for pattern in patterns], 2)
        overlaps = (self._splitter.is_possible((_STRING, *pair)) for pair in pairs)
        return all(map(scalars.is_taken, patterns)) and not any(overlaps)

    def _counted(self, form: Object, case: Case) -> list[Form]:
        """Holds `minProperties` and `maxProperties`."""
        optional = [name for name, _ in form.named if name not in form.required]
        least, most = (size - len(form.required) for size in case.sizes)
        least = max(int(least), 0)
        if most < 0 or (least > len(optional) and not form.unnamed):
            return []
        if not least and most >= (math.inf if form.unnamed else len(optional)):
            return [form]
        place = next(part.place for part in case.parts if "object" in part.sizes)
        if len(optional) < max(least, 1):
            least, most = least - len(optional), most - len(optional)
            if least > 1:  # nothing keeps the model from writing one key twice
                self._give_up(UnenforceableError(f"`minProperties` at {place}", "name the keys"))
            return [replace(form, required=form.required.union(optional), least=least, most=most)]
        counted = replace(form, unnamed=()) if most < math.inf else form
        if most and len(form.named) <= MOST_UNORDERED:
            return [replace(counted, least=least, most=most)]
        if least > 1 or 1 < most < len(optional):
            advice = f"it works with at most {MOST_UNORDERED} named keys"
            self._give_up(UnenforceableError(f"the number of properties at {place}", advice))
            return [form]
        # One form has no optional key, and each of the others has its own first one.
        forms = [] if least else [_without(counted, optional)]
        for at, name in enumerate(optional if most else []):
            absent = optional[:at] + (optional[at + 1 :] if most == 1 else [])
            forms.append(_without(replace(counted, required=form.required | {name}), absent))
        return forms


def _without(form: Object, names: list[str]) -> Form:
    absent = set(names)
    return replace(form, named=tuple(each for each in form.named if each[0] not in absent))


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


def _few_values(item: Value) -> tuple[Value, ...]:
    """Each that the item can be, if it is a short list of scalars."""
    if not all(isinstance(form, Listed) for form in item.forms):
        return ()
    distinct = {(text in ("true", "false"), json.loads(text)): text for text in item.listed}
    values = tuple(Value([Listed((text,))]) for text in distinct.values())
    return values if len(values) <= MOST_UNORDERED else ()
