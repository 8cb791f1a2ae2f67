"""Rules for a value in JSON, and for a call's arguments in Qwen3.5's or Gemma 4's notation."""

import hashlib
import json
import math
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from pipit_model.text.tools.arguments import ESCAPE_LETTERS, GemmaArguments, XmlArguments
from pipit_model.text.tools.parameter_types import non_text_pattern
from pipit_server.engine.grammars.lark import (
    NOTHING,
    either,
    literal,
    matching,
    plainly,
    repeated,
    spelled,
)
from pipit_server.engine.grammars.notations import numbers
from pipit_server.engine.grammars.notations.strings import UnreadPatternError, escaped
from pipit_server.engine.grammars.protocol import CallGrammar
from pipit_server.engine.grammars.schemas.forms import (
    MOST_UNORDERED,
    Array,
    Multiples,
    Object,
    Range,
    Set,
    Text,
    Value,
)

_ANY_TEXT = "(?s:.*)"
_NEEDS_NO_ESCAPE = matching(r'[^"\\\x00-\x1f]*')
# As in `\d`. A model that is denied it writes other code, but by `\'`, `\_` or `\x41` it means no
# backslash, and does better without.
_STRAY_BACKSLASH = matching(rf"\\[^{re.escape(ESCAPE_LETTERS)}'_x\x00-\x1f]")
_UNNAMED = "\n"  # stands for any key that the schema does not name
_MOST_RESPELT = 10**20  # a larger constant has more digits than an exponent's arithmetic keeps


def rules_for_answer(name: str, held: Value, schema: Any, is_mended: bool = False) -> list[str]:
    """The rule `name` and those that it uses. `held` is the enforceable form of `schema`."""
    return _JsonNotation(name, schema, keeps_order=True, is_mended=is_mended).rules(held)


def rules_for_arguments(name: str, held: Value, schema: Any, calls: CallGrammar) -> list[str]:
    if calls.notation == XmlArguments.notation:
        return _XmlNotation(name, schema).rules(held)
    if calls.notation == GemmaArguments.notation:
        return _GemmaNotation(name, schema, calls.quote).rules(held)
    return _JsonNotation(name, schema).rules(held)


class _JsonNotation:
    """The rules for one schema. The outermost is named `prefix`."""

    _comma = literal(", ")

    def __init__(
        self, prefix: str, schema: Any, *, keeps_order: bool = False, is_mended: bool = True
    ) -> None:
        """If it `keeps_order`, required keys come as the schema lists them.

        If the text `is_mended` by its reader, a free string may have stray backslashes.
        """
        self._is_mended = is_mended
        self._prefix, self._schema, self._keeps_order = prefix, schema, keeps_order
        # Until draft 6, 2.0 was no integer.
        draft = schema.get("$schema") if isinstance(schema, dict) else None
        self._has_plain_integers = bool(re.search("draft-0[34]", str(draft)))
        self._names: dict[Value, str] = {}
        self._rules: dict[str, str] = {}  # by name
        self._unwritten: list[Value] = []

    def rules(self, held: Value) -> list[str]:
        self._rules[self._prefix] = self._outermost(held)
        while self._unwritten:
            value = self._unwritten.pop()
            ways = either([*self._strings(value), *self._non_strings(value)])
            self._rules[self._names[value]] = ways or NOTHING
        return [f"{name}: {definition}" for name, definition in self._rules.items()]

    def _outermost(self, held: Value) -> str:
        return self._value(held)

    def _value(self, value: Value) -> str:
        """Named before it is written, since it may hold itself."""
        if value not in self._names:
            self._names[value] = f"{self._prefix}_{len(self._names)}"
            self._unwritten.append(value)
        return self._names[value]

    def _rule(self, definition: str) -> str:
        self._rules[name := _name_for(definition)] = definition
        return name

    def _terminal(self, definition: str) -> str:
        self._rules[name := _name_for(definition).upper()] = definition
        return name

    def _quoted(self, text: str) -> str:
        return self._terminal(f'"\\"" ({text}) "\\""')

    def _exactly(self, text: str) -> str:
        """Each character's spellings are one terminal, or a long text would take much memory."""
        for character in set(text):
            if (name := f"U{ord(character)}") not in self._rules:
                self._rules[name] = escaped(re.escape(character))
        return " ".join(f"U{ord(character)}" for character in text) or '""'

    def _string(self, text: Text) -> str:
        if self._is_mended and text == Text(text.least):
            character = either([escaped(r"[\s\S]"), _STRAY_BACKSLASH])
            return self._quoted(repeated(character, text.least, text.most))
        try:
            return self._quoted(text.terminal(lambda each: self._terminal(escaped(each))))
        except UnreadPatternError:
            if text.unmatched:
                return self._quoted(f"{text.terminal()} & {_NEEDS_NO_ESCAPE}")
            rules: list[dict[str, Any]] = [{"pattern": pattern} for pattern in text.patterns]
            rules += [{"maxLength": text.most}] if text.most < math.inf else []
            return self._rule(plainly({"type": "string", "minLength": text.least, "allOf": rules}))

    def _strings(self, value: Value) -> Iterator[str]:
        if listed := either(map(self._exactly, _listed_texts(value))):
            yield self._quoted(listed)
        yield from (self._string(form) for form in value.forms if isinstance(form, Text))

    def _non_strings(self, value: Value) -> Iterator[str]:
        if scalars := either(self._constant(text) for text in value.listed if text[0] != '"'):
            yield self._terminal(scalars)
        for form in value.forms:
            if isinstance(form, Object):
                yield f'"{{" {self._object(form)} "}}"'
            elif isinstance(form, Array):
                prefix = list(map(self._value, form.prefix))
                item = self._value(form.item) if form.item else ""
                yield f'"[" {self._sequence(prefix, item, form.least, form.most, self._comma)} "]"'
            elif isinstance(form, Set):
                items = list(map(self._value, form.items))
                yield f'"[" {self._in_any_order([], items, "", form, self._comma)} "]"'
            elif isinstance(form, Range):
                digits = " & /-?[0-9]+/" * (form.is_integer and self._has_plain_integers)
                yield self._terminal((numbers.in_range(form, self._terminal) or NOTHING) + digits)
            elif isinstance(form, Multiples):
                may_have_zeros = form.is_integer and not self._has_plain_integers
                yield self._rule(form.rule) + f" /{numbers.ZEROS}/?" * may_have_zeros

    def _constant(self, text: str) -> str:
        scalar = json.loads(text)
        is_integer = type(scalar) is int and abs(scalar) < _MOST_RESPELT
        if type(scalar) is float or (is_integer and not self._has_plain_integers):
            return numbers.equal_to(scalar)
        return literal(text)

    def _sequence(self, prefix: list[str], item: str, least: int, most: float, comma: str) -> str:
        """From `least` to `most` values between commas: those of `prefix`, and then `item`s."""
        prefix = prefix or ([item] if item and most else [])
        sizes = max(least - len(prefix), 0), most - len(prefix)
        rest = repeated(f"{comma} {item}", *sizes) if item else '""'
        for at, value in reversed(list(enumerate(prefix))):
            rest = self._rule(f"({comma if at else ''} {value} {rest}){'?' if at >= least else ''}")
        return rest

    def _object(self, form: Object) -> str:
        named = {
            key: f'{self._quoted(self._exactly(key))} ": " {self._value(value)}'
            for key, value in form.named
        }
        others = (f'{self._string(key)} ": " {self._value(value)}' for key, value in form.unnamed)
        return self._members(form, named, either(others), self._comma)

    def _members(self, form: Object, named: dict[str, str], other: str, comma: str) -> str:
        """The rules of the `named` keys, each at most once, and any number that fit `other`."""
        required = [member for key, member in named.items() if key in form.required]
        optional = [member for key, member in named.items() if key not in form.required]
        counts_others = not optional and (form.least or form.most < math.inf)
        if 0 < len(named) <= MOST_UNORDERED and not counts_others:
            return self._in_any_order(required, optional, other, form, comma)
        # `first` is for the members from here on if none came before, and `rest` if some did.
        first = self._sequence([], other, form.least, form.most, comma)
        rest = repeated(f"{comma} {other}", form.least, form.most) if other else '""'
        for key, member in reversed(named.items()):
            is_required = key in form.required
            first = self._rule(f"{member} {rest}" + ("" if is_required else f" | {first}"))
            rest = self._rule(f"({comma} {member}){'' if is_required else '?'} {rest}")
        return first

    def _in_any_order(
        self, required: list[str], optional: list[str], other: str, form: Object | Set, comma: str
    ) -> str:
        """The rules' parameter has a bit for each member written. `form` counts the optional ones.

        Other keys wait for the required ones, or a model might invent keys and never get to those.
        """
        least, most = form.least, min(form.most, len(optional))
        name = _name_for(repr((required, optional, other, least, most, comma, self._keeps_order)))
        bits = f"[{len(required)}:{len(required) + len(optional)}]"  # of the optional members
        has_required = f"is_ones([0:{len(required)}])" if required else "true"
        has_room = f"bit_count_lt({bits}, {most})" if optional else "not(true)"
        is_whole = f"and({has_required}, bit_count_ge({bits}, {least}))" if least else has_required
        ways = []
        for at, member in enumerate(required + optional):
            is_due = f"bit_clear({at})"
            if at >= len(required):
                is_due = f"and({is_due}, {has_room})"
            elif self._keeps_order and at:
                is_due = f"and({is_due}, bit_set({at - 1}))"
            ways.append(f"{self._rule(member)} {name}_rest::set_bit({at}) %if {is_due}")
        next_one = f"{comma} {name}_next::_ %if or(not({has_required}), {has_room})"
        ends = [next_one, f'"" %if {is_whole}']
        may_be_empty = not (required or least)
        starts = [f"{name}_next::0"] + ['""'] * may_be_empty
        if other:
            # One rule takes a whole run of other keys, since recursion would be slow on many.
            run = self._rule(f"{other} ({comma} {other})*")
            self._rules[f"{name}_after::_"] = " | ".join(ends)
            ends.append(f"{comma} {run} {name}_after::_ %if {is_whole}")
            starts += [f"{run} {name}_after::0"] * may_be_empty
        self._rules[f"{name}_next::_"] = " | ".join(ways)
        self._rules[f"{name}_rest::_"] = " | ".join(ends)
        return self._rule(" | ".join(starts))


class _XmlNotation(_JsonNotation):
    """Only the outermost object and its strings differ from JSON."""

    def _outermost(self, held: Value) -> str:
        return f"{_objects(held, self._parameters)} {literal(XmlArguments.END)}"

    def _parameters(self, form: Object) -> str:
        def member(key: str, value: Value, name: str) -> str:
            ends = literal(XmlArguments.BEFORE_KEY), literal(XmlArguments.AFTER_KEY)
            # The reader goes by the schema as it was given.
            rule = self._parameter(value, non_text_pattern(self._schema, name))
            return f"{self._terminal(f'{ends[0]} ({key}) {ends[1]}')} {rule}"

        named = {key: member(literal(key), value, key) for key, value in form.named}
        any_key = matching(r"[^\n>]+")
        others = (
            member(f"{any_key} & {key.terminal()}", value, _UNNAMED) for key, value in form.unnamed
        )
        return self._members(form, named, either(others), comma="")

    def _parameter(self, value: Value, non_text: str | None) -> str:
        closing, listed = literal(XmlArguments.AFTER_VALUE), value.listed
        words = [word for word, meaning in XmlArguments.PYTHON_WORDS.items() if meaning in listed]
        ways = [f"{way} {closing}" for way in (*map(literal, words), *self._non_strings(value))]
        if text := _bare_text(value):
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

    def __init__(self, prefix: str, schema: Any, quote: Sequence[str | int]) -> None:
        super().__init__(prefix, schema)
        self._quote = quote

    def _outermost(self, held: Value) -> str:
        return f'{_objects(held, self._object)} "}}"'

    def _strings(self, value: Value) -> Iterator[str]:
        if text := _bare_text(value):
            yield self._quoted(text)

    def _quoted(self, text: str) -> str:
        text += _not_beginning(f"{matching(_ANY_TEXT)} {literal(GemmaArguments.QUOTE)}")
        quote = spelled(self._quote)
        if isinstance(self._quote[0], str):  # ordinary text, at which the lexer would not stop
            return self._terminal(f"{quote} ({text}) {quote}")
        return f"{quote} {self._terminal(text)} {quote}"

    def _object(self, form: Object) -> str:
        def key_of(name: str) -> str:
            is_bare = GemmaArguments.can_be_bare(name)
            return literal(f"{name}:") if is_bare else f'{self._quoted(literal(name))} ":"'

        # Gemma's template sorts the keys of every declaration and call that the model has seen.
        in_order = sorted(form.named, key=lambda member: member[0].lower())
        named = {name: f"{key_of(name)} {self._value(value)}" for name, value in in_order}
        any_key = matching(r"[^\s:,{}<][^\n:{}]*")
        others = (
            self._terminal(f'({any_key} & {key.terminal()}) ":"') + f" {self._value(value)}"
            for key, value in form.unnamed
        )
        return self._members(form, named, either(others), self._comma)


def _name_for(definition: str) -> str:
    """Equal rules get equal names, so that all of a chat's tools can share one."""
    return f"r{hashlib.sha256(definition.encode()).hexdigest()[:16]}"


def _objects(value: Value, write: Callable[[Object], str]) -> str:
    return either(write(form) for form in value.forms if isinstance(form, Object))


def _listed_texts(value: Value) -> list[str]:
    return [json.loads(text) for text in value.listed if text[0] == '"']


def _bare_text(value: Value) -> str:
    """A terminal for the contents of the value's strings; empty if there are none."""
    texts = [form.terminal() for form in value.forms if isinstance(form, Text)]
    return either([*map(literal, _listed_texts(value)), *texts])


def _not_beginning(start: str) -> str:
    """Narrows a terminal to the texts that do not begin with `start`.

    The rest is written as "not nothing", which covers invalid UTF-8 too. llguidance then sees at
    once that no text is left, where it would otherwise try every length that the string may have.
    """
    return f" & ~({start} (~{NOTHING}))"
