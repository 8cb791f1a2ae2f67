"""Rules for a value in JSON, and for a call's arguments in Qwen3.5's or Gemma 4's notation.

They are written from the plain keywords that `enforceable` gives, and hold all that those say.
"""

import hashlib
import json
import re
from collections.abc import Iterator, Sequence
from typing import Any

from pipit_model.text.tools.arguments import GemmaArguments, XmlArguments
from pipit_model.text.tools.parameter_types import non_text_pattern
from pipit_server.engine.grammars.notations import numbers
from pipit_server.engine.grammars.notations.lark import (
    NOTHING,
    either,
    literal,
    matching,
    repeated,
    spelled,
)
from pipit_server.engine.grammars.notations.strings import BareText, EscapedText, UnreadPatternError
from pipit_server.engine.grammars.protocol import CallGrammar

Form = dict[str, Any]  # a schema of one type, or an `enum`

# JSON allows endless whitespace, and a small model will happily fill its reply with it.
_LAYOUT = {"item_separator": ", ", "key_separator": ": ", "whitespace_flexible": False}
_MOST_UNORDERED = 64  # keys of one object: a rule's parameter has a bit for each
_BARE, _ESCAPED = BareText(), EscapedText()
_ANY_TEXT = "(?s:.*)"
_UNNAMED = "\n"  # stands for any key that the schema does not name
_EVERY_FORM: list[Form] = [
    {"enum": [None, True, False]},
    *({"type": kind} for kind in ("number", "string", "array", "object")),
]


def rules_for_answer(name: str, held: Form, schema: Any) -> list[str]:
    """The rule `name` and those that it uses. `held` is the enforceable form of `schema`."""
    notation = _JsonNotation(name, held, schema, keeps_order=True)
    return notation.rules(notation.value(held))


def rules_for_arguments(name: str, held: Form, schema: Form, calls: CallGrammar) -> list[str]:
    if calls.notation == XmlArguments.notation:
        xml = _XmlNotation(name, held, schema)
        return xml.rules(xml.arguments())
    if calls.notation == GemmaArguments.notation:
        gemma = _GemmaNotation(name, held, schema, calls.quote)
        return gemma.rules(gemma.arguments())
    notation = _JsonNotation(name, held, schema)
    return notation.rules(notation.value(held))


class _JsonNotation:
    """The rules for one schema. The outermost is named `prefix`, and some may be repeated."""

    _comma = literal(", ")

    def __init__(self, prefix: str, held: Form, schema: Any, *, keeps_order: bool = False) -> None:
        """If it `keeps_order`, required keys come as the schema lists them."""
        self._prefix, self._held, self._schema = prefix, held, schema
        self._keeps_order = keeps_order
        # Until draft 6, 2.0 was no integer.
        draft = schema.get("$schema") if isinstance(schema, dict) else None
        self._has_plain_integers = bool(re.search("draft-0[34]", str(draft)))
        self._values: dict[str, str] = {}  # the rule's name, by the JSON of its schema
        self._rules: list[str] = []
        self._unwritten: list[tuple[str, Form | bool]] = []

    def rules(self, start: str) -> list[str]:
        while self._unwritten:
            name, node = self._unwritten.pop()
            forms = self._forms(node)
            ways = either([*self._strings(forms), *self._non_strings(forms)])
            self._rules.append(f"{name}: {ways or NOTHING}")
        return [f"{self._prefix}: {start}", *self._rules]

    def value(self, node: Form | bool) -> str:
        """Named before it is written, since a schema may hold itself."""
        if (known := json.dumps(node)) not in self._values:
            self._values[known] = f"{self._prefix}_{len(self._values)}"
            self._unwritten.append((self._values[known], node))
        return self._values[known]

    def _rule(self, definition: str) -> str:
        self._rules.append(f"{(name := _name_for(definition))}: {definition}")
        return name

    def _terminal(self, definition: str) -> str:
        self._rules.append(f"{(name := _name_for(definition).upper())}: {definition}")
        return name

    def _forms(self, node: Form | bool) -> list[Form]:
        if isinstance(node, dict) and "$ref" in node:
            return self._forms(self._held["$defs"][node["$ref"].rpartition("/")[2]])
        if isinstance(node, dict) and node.keys() & {"anyOf", "enum", "type"}:
            forms = node.get("anyOf", [node])
            return [{key: form[key] for key in form if key != "$defs"} for form in forms]
        return [] if node is False else _EVERY_FORM

    def _plainly(self, form: Form) -> str:
        """llguidance's own rule, which has every value but only its plainest spelling."""
        shared: Form = {"x-guidance": _LAYOUT | {"json_allow_general_unicode_escapes": True}}
        if '"$ref"' in json.dumps(form):
            shared["$defs"] = self._held["$defs"]
        return self._rule(f"%json {json.dumps(form | shared)}")

    def _quoted(self, text: str) -> str:
        return self._terminal(f'"\\"" ({text}) "\\""')

    def _strings(self, forms: list[Form]) -> Iterator[str]:
        if listed := _text([form for form in forms if "enum" in form], _ESCAPED):
            yield self._quoted(listed)
        for form in (form for form in forms if form.get("type") == "string"):
            try:
                yield self._quoted(_ESCAPED.fitting(form))
            except UnreadPatternError:
                yield self._plainly(form)
            if any("format" in rule for rule in form.get("allOf", ())):
                yield self._plainly(form)  # which knows a format's rarer forms too

    def _non_strings(self, forms: list[Form]) -> Iterator[str]:
        scalars = []
        for value in _listed(forms):
            if isinstance(value, list):  # the items of a set, which are scalars
                items = (self.value({"enum": [item]}) for item in value)
                yield '"[" ' + f" {self._comma} ".join(items) + ' "]"'
            elif type(value) is float or (type(value) is int and not self._has_plain_integers):
                scalars.append(numbers.equal_to(value))
            elif not isinstance(value, str):
                scalars.append(literal(json.dumps(value)))
        if scalars:
            yield self._terminal(either(scalars))
        for form in (form for form in forms if "enum" not in form):
            if form["type"] == "object":
                try:
                    yield f'"{{" {self._object(form)} "}}"'
                except UnreadPatternError:
                    yield self._plainly(form)
            elif form["type"] == "array":
                yield f'"[" {self._items(form)} "]"'
            elif form["type"] != "string":
                yield self._number(form)

    def _number(self, form: Form) -> str:
        if form == {"type": "number"}:
            return self._terminal(numbers.ANY_NUMBER)
        plain, is_integer = self._plainly(form), form["type"] == "integer"
        if is_integer and self._has_plain_integers:
            return plain
        if "allOf" in form:  # of `multipleOf`
            return f"{plain} {numbers.ZEROS}?" if is_integer else plain
        return either([plain, self._terminal(numbers.in_range(form) or NOTHING)])

    def _items(self, form: Form) -> str:
        item = "" if form.get("items") is False else self.value(form.get("items", True))
        prefix = list(map(self.value, form.get("prefixItems", ())))
        sizes = form.get("minItems", 0), form.get("maxItems")
        return self._sequence(prefix, item, *sizes, self._comma)

    def _sequence(
        self, prefix: list[str], item: str, least: int, most: int | None, comma: str
    ) -> str:
        """From `least` to `most` values between commas: those of `prefix`, and then `item`s."""
        prefix = (prefix or [item] if item else prefix)[:most]
        left = None if most is None else most - len(prefix)
        rest = repeated(f"{comma} {item}", max(least - len(prefix), 0), left) if item else '""'
        for at, value in reversed(list(enumerate(prefix))):
            rest = self._rule(f"({comma if at else ''} {value} {rest}){'?' if at >= least else ''}")
        return rest

    def _object(self, form: Form) -> str:
        def member(key: str, node: Form | bool) -> str:
            return f'{self._quoted(key)} ": " {self.value(node)}'

        named = {key: member(_ESCAPED.exactly(key), node) for key, node in _named(form)}
        others = [member(key, node) for key, node in _unnamed(form, r"[\s\S]*", _ESCAPED)]
        return self._members(form, named, either(others), self._comma)

    def _members(self, form: Form, named: dict[str, str], other: str, comma: str) -> str:
        """The rules of the `named` keys, each at most once, and any number that fit `other`."""
        required = set(form.get("required", ()))
        least = max(form.get("minProperties", 0) - len(required), 0)
        most = form["maxProperties"] - len(required) if "maxProperties" in form else None
        if 0 < len(named) <= _MOST_UNORDERED and (least, most) == (0, None):
            members = [named[key] for key in sorted(named, key=lambda key: key not in required)]
            return self._in_any_order(members, len(required), other, comma)
        # `first` is for the members from here on if none came before, and `rest` if some did.
        first = self._sequence([], other, least, most, comma)
        rest = repeated(f"{comma} {other}", least, most) if other else '""'
        for key, member in reversed(named.items()):
            is_required = key in required
            first = self._rule(f"{member} {rest}" + ("" if is_required else f" | {first}"))
            rest = self._rule(f"({comma} {member}){'' if is_required else '?'} {rest}")
        return first

    def _in_any_order(self, members: list[str], required: int, other: str, comma: str) -> str:
        """The first so many are `required`. The rules' parameter has a bit for each one written.

        Other keys wait for the required ones, or a model might invent keys and never get to those.
        """
        name = _name_for(repr((members, required, other, comma, self._keeps_order)))
        is_whole = f"is_ones([0:{required}])" if required else "true"
        others = f"({comma} {other})*" if other else '""'
        ways = []
        for at, member in enumerate(members):
            is_due = f"bit_clear({at})"
            if self._keeps_order and 0 < at < required:
                is_due = f"and({is_due}, bit_set({at - 1}))"
            ways.append(f"{self._rule(member)} {name}_rest::set_bit({at}) %if {is_due}")
        next_one = f"{comma} {name}_next::_"
        ends = [f"{next_one} %if not(is_ones([0:{len(members)}]))", f'"" %if {is_whole}']
        starts = [f"{name}_next::0"] + ['""'] * (not required)
        if other:
            # One rule takes a whole run of other keys, since recursion would be slow on many.
            run = self._rule(f"{other} {others}")
            self._rules.append(f"{name}_after::_: {' | '.join(ends)}")
            ends.append(f"{comma} {run} {name}_after::_ %if {is_whole}")
            starts += [f"{run} {name}_after::0"] * (not required)
        self._rules.append(f"{name}_next::_: {' | '.join(ways)}")
        self._rules.append(f"{name}_rest::_: {' | '.join(ends)}")
        return self._rule(" | ".join(starts))

    def _outermost_objects(self) -> list[Form]:
        return [form for form in self._forms(self._held) if form.get("type") == "object"]


class _XmlNotation(_JsonNotation):
    """Only the outermost object and its strings differ from JSON."""

    def arguments(self) -> str:
        ways = map(self._parameters, self._outermost_objects())
        return f"{either(ways)} {literal(XmlArguments.END)}"

    def _parameters(self, form: Form) -> str:
        def member(key: str, node: Form | bool, name: str) -> str:
            ends = literal(XmlArguments.BEFORE_KEY), literal(XmlArguments.AFTER_KEY)
            # The reader goes by the schema as it was given.
            value = self._parameter(node, non_text_pattern(self._schema, name))
            return f"{self._terminal(f'{ends[0]} ({key}) {ends[1]}')} {value}"

        named = {key: member(literal(key), node, key) for key, node in _named(form)}
        others = (member(key, node, _UNNAMED) for key, node in _unnamed(form, r"[^\n>]+", _BARE))
        return self._members(form, named, either(others), comma="")

    def _parameter(self, node: Form | bool, non_text: str | None) -> str:
        forms, closing = self._forms(node), literal(XmlArguments.AFTER_VALUE)
        listed = list(map(json.dumps, _listed(forms)))
        words = [word for word, meaning in XmlArguments.PYTHON_WORDS.items() if meaning in listed]
        ways = [f"{way} {closing}" for way in (*map(literal, words), *self._non_strings(forms))]
        if text := _text(forms, _BARE):
            text += _not_beginning(matching(rf"({_ANY_TEXT}\n)?</parameter>"))
            if non_text:
                # The lexer never goes back, so it must rule out a string when its first line ends.
                text += f" & ~{matching(non_text)}" + _not_beginning(matching(rf"({non_text})\n"))
                brackets = (bracket for bracket in "[{" if re.fullmatch(non_text, bracket))
                text += "".join(_not_beginning(literal(bracket)) for bracket in brackets)
            ways.append(self._terminal(f"({text}) {closing}"))
        return self._rule(either(ways))


class _GemmaNotation(_JsonNotation):
    _comma = literal(",")

    def __init__(self, prefix: str, held: Form, schema: Form, quote: Sequence[str | int]) -> None:
        super().__init__(prefix, held, schema)
        self._quote = quote

    def arguments(self) -> str:
        return f'{either(map(self._object, self._outermost_objects()))} "}}"'

    def _strings(self, forms: list[Form]) -> Iterator[str]:
        if text := _text(forms, _BARE):
            yield self._quoted(text)

    def _quoted(self, text: str) -> str:
        text += _not_beginning(f"{matching(_ANY_TEXT)} {literal(GemmaArguments.QUOTE)}")
        quote = spelled(self._quote)
        if isinstance(self._quote[0], str):  # ordinary text, at which the lexer would not stop
            return self._terminal(f"{quote} ({text}) {quote}")
        return f"{quote} {self._terminal(text)} {quote}"

    def _object(self, form: Form) -> str:
        def key_of(name: str) -> str:
            is_bare = GemmaArguments.can_be_bare(name)
            return literal(f"{name}:") if is_bare else f'{self._quoted(literal(name))} ":"'

        # Gemma's template sorts the keys of every declaration and call that the model has seen.
        in_order = sorted(_named(form), key=lambda member: member[0].lower())
        named = {name: f"{key_of(name)} {self.value(node)}" for name, node in in_order}
        others = (
            self._terminal(f'({key}) ":"') + f" {self.value(node)}"
            for key, node in _unnamed(form, r"[^\s:,{}<][^\n:{}]*", _BARE)
        )
        return self._members(form, named, either(others), self._comma)


def _name_for(definition: str) -> str:
    """Equal rules get equal names, so that all of a chat's tools can share one."""
    return f"r{hashlib.sha256(definition.encode()).hexdigest()[:16]}"


def _named(form: Form) -> list[tuple[str, Form | bool]]:
    return [(key, node) for key, node in form.get("properties", {}).items() if node is not False]


def _unnamed(form: Form, any_key: str, text: BareText) -> Iterator[tuple[str, Form | bool]]:
    """A terminal for each kind of key that the schema allows but does not name, with its value."""
    keys = text.matching(any_key)
    if named := either(map(text.exactly, form.get("properties", ()))):
        keys += f" & ~{named}"
    for pattern, node in form.get("patternProperties", {}).items():
        if node is not False:
            yield f"{keys} & {text.containing(pattern)}", node
        keys += f" & ~{text.containing(pattern)}"
    if (node := form.get("additionalProperties", True)) is not False:
        yield keys, node


def _listed(forms: list[Form]) -> list[Any]:
    return [value for form in forms for value in form.get("enum", ())]


def _text(forms: list[Form], text: BareText) -> str:
    """A terminal for the contents of the strings among the forms; empty if there are none."""
    ways = [text.exactly(value) for value in _listed(forms) if isinstance(value, str)]
    return either(ways + [text.fitting(form) for form in forms if form.get("type") == "string"])


def _not_beginning(start: str) -> str:
    """Narrows a terminal to the texts that do not begin with `start`.

    The rest is written as "not nothing", which covers invalid UTF-8 too. llguidance then sees at
    once that no text is left, where it would otherwise try every length that the string may have.
    """
    return f" & ~({start} (~{NOTHING}))"
