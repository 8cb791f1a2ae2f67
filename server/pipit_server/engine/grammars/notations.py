"""Lark rules for a call's arguments: in JSON, in Qwen3.5's notation, or in Gemma 4's.

They are written from the plain keywords that `enforceable` gives, and hold all that those say.
"""

import json
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from llguidance import regex_to_lark

from pipit_model.text.tools.arguments import GemmaArguments, XmlArguments
from pipit_model.text.tools.parameter_types import non_text_pattern
from pipit_server.engine.grammars.protocol import CallGrammar

Form = dict[str, Any]  # a schema of one type, or an `enum`

_ANY_TEXT = "(?s:.*)"
_UNNAMED = "\n"  # stands for any key that the schema does not name
_EVERY_FORM: list[Form] = [
    {"enum": [None, True, False]},
    *({"type": kind} for kind in ("number", "string", "array", "object")),
]
_DATE = r"\d{4}-(0[1-9]|1[0-2])-(0[1-9]|[12]\d)|\d{4}-(0[13-9]|1[0-2])-30|\d{4}-(0[13578]|1[02])-31"
_TIME = r"([01]\d|2[0-3]):[0-5]\d:[0-5]\d(\.\d+)?(Z|[+-]([01]\d|2[0-3]):[0-5]\d)"
_PERIOD = r"T(\d+H(\d+M(\d+S)?)?|\d+M(\d+S)?|\d+S)"
_LABEL = "[A-Za-z0-9]([A-Za-z0-9-]{0,61}[A-Za-z0-9])?"
_BYTE = r"(25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)"
_HEX = "[0-9a-fA-F]{1,4}"
_URI_LETTER = r"([\w.~!$&'()*+,;=:@/?-]|%[0-9a-fA-F]{2})"
# llguidance knows these only inside JSON strings. Each covers the usual ways to write its format.
_FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"({_DATE})T{_TIME}",
    "duration": rf"P(\d+W|(\d+Y(\d+M(\d+D)?)?|\d+M(\d+D)?|\d+D)({_PERIOD})?|{_PERIOD})",
    "email": rf"[\w%+-]+(\.[\w%+-]+)*@{_LABEL}(\.{_LABEL})+",
    "hostname": rf"{_LABEL}(\.{_LABEL})*",
    "ipv4": rf"{_BYTE}(\.{_BYTE}){{3}}",
    "ipv6": f"({_HEX}:){{7}}{_HEX}|({_HEX}(:{_HEX}){{0,2}})?::({_HEX}(:{_HEX}){{0,3}})?",
    "uri": rf"[A-Za-z][A-Za-z0-9+.-]*:{_URI_LETTER}+(#{_URI_LETTER}*)?",
    "uuid": "[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}",
}


def rules_for_arguments(name: str, held: str, schema: Form, calls: CallGrammar) -> list[str]:
    """The rule `name` and those that it uses. `held` is the JSON of the enforceable `schema`."""
    if calls.notation == XmlArguments.notation:
        xml = _XmlNotation(name, json.loads(held))
        return [f"{name}: {xml.arguments(schema)}", *xml.rules]
    if calls.notation == GemmaArguments.notation:
        gemma = _GemmaNotation(name, json.loads(held), calls.quote)
        return [f"{name}: {gemma.arguments()}", *gemma.rules]
    return [f"{name}: %json {held}"]


def spelled(parts: Sequence[str | int]) -> str:
    return " ".join(f"<[{part}]>" if isinstance(part, int) else _literal(part) for part in parts)


class _Notation:
    """The rules for one tool. Their names begin with `prefix`."""

    def __init__(self, prefix: str, held: Form) -> None:
        self._prefix, self._held = prefix, held
        self._names: dict[str, str] = {}  # by definition, so that equal ones are written once
        self.rules: list[str] = []

    def _forms(self, node: Form | bool) -> list[Form]:
        if isinstance(node, dict) and "$ref" in node:
            return self._forms(self._held["$defs"][node["$ref"].rpartition("/")[2]])
        if isinstance(node, dict) and node.keys() & {"anyOf", "enum", "type"}:
            return list(node.get("anyOf", [node]))
        return [] if node is False else _EVERY_FORM

    def _rule(self, definition: str, *, is_terminal: bool = False) -> str:
        if definition not in self._names:
            name = f"{self._prefix}_{len(self._names)}"
            self._names[definition] = name.upper() if is_terminal else name
            self.rules.append(f"{self._names[definition]}: {definition}")
        return self._names[definition]

    def _terminal(self, definition: str) -> str:
        return self._rule(definition, is_terminal=True)

    def _as_json(self, form: Form) -> str:
        shared = {"x-guidance": self._held["x-guidance"]}
        if '"$ref"' in json.dumps(form):
            shared["$defs"] = self._held["$defs"]
        return self._rule(f"%json {json.dumps(form | shared)}")

    def _members(self, form: Form, named: Iterable[tuple[str, str]], other: str, comma: str) -> str:
        """The `named` keys with their rules, in order, and then any number that fit `other`."""
        required = set(form.get("required", ()))
        least = max(form.get("minProperties", 0) - len(required), 0)
        most = form["maxProperties"] - len(required) if "maxProperties" in form else None
        # `first` is for the members from here on if none came before, and `rest` if some did.
        first = _items([], other, least, most, comma)
        rest = _repeated(f"{comma} {other}", least, most) if other else '""'
        for key, member in reversed(list(named)):
            is_required = key in required
            first = self._rule(f"{member} {rest}" + ("" if is_required else f" | {first}"))
            rest = self._rule(f"({comma} {member}){'' if is_required else '?'} {rest}")
        return first


class _XmlNotation(_Notation):
    def arguments(self, schema: dict[str, Any]) -> str:
        """`schema` is the tool's as it was given, which is what the reader goes by."""
        objects = [form for form in self._forms(self._held) if form.get("type") == "object"]
        ways = (self._object(form, schema) for form in objects)
        return f"{_either(ways)} {_literal(XmlArguments.END)}"

    def _object(self, form: Form, schema: dict[str, Any]) -> str:
        def member(key: str, node: Form | bool, name: str) -> str:
            ends = _literal(XmlArguments.BEFORE_KEY), _literal(XmlArguments.AFTER_KEY)
            value = self._value(node, non_text_pattern(schema, name))
            return f"{self._terminal(f'{ends[0]} ({key}) {ends[1]}')} {value}"

        named = [(key, member(_literal(key), node, key)) for key, node in _named(form)]
        others = (member(key, node, _UNNAMED) for key, node in _unnamed(form, r"[^\n>]+"))
        return self._members(form, named, _either(others), comma="")

    def _value(self, node: Form | bool, non_text: str | None) -> str:
        forms, closing = self._forms(node), _literal(XmlArguments.AFTER_VALUE)
        words = [json.dumps(value) for value in _listed(forms) if not isinstance(value, str)]
        words += [word for word, meaning in XmlArguments.PYTHON_WORDS.items() if meaning in words]
        ways = [f"{_literal(word)} {closing}" for word in words]
        for form in forms:
            if "enum" not in form and form["type"] != "string":
                ways.append(f"{self._as_json(form)} {closing}")
        if text := _text(forms):
            text += _not_beginning(_regex(rf"({_ANY_TEXT}\n)?</parameter>"))
            if non_text:
                # The lexer never goes back, so it must rule out a string when its first line ends.
                text += f" & ~{_regex(non_text)}" + _not_beginning(_regex(rf"({non_text})\n"))
                brackets = (bracket for bracket in "[{" if re.fullmatch(non_text, bracket))
                text += "".join(_not_beginning(_literal(bracket)) for bracket in brackets)
            ways.append(self._terminal(f"({text}) {closing}"))
        return self._rule(_either(ways))


class _GemmaNotation(_Notation):
    def __init__(self, prefix: str, held: Form, quote: Sequence[str | int]) -> None:
        super().__init__(prefix, held)
        self._quote = quote

    def arguments(self) -> str:
        objects = [form for form in self._forms(self._held) if form.get("type") == "object"]
        return f'{_either(map(self._object, objects))} "}}"'

    def _value(self, node: Form | bool) -> str:
        """Named before it is written, since a schema may hold itself."""
        if (known := json.dumps(node)) not in self._names:
            name = self._names[known] = f"{self._prefix}_{len(self._names)}"
            self.rules.append(f"{name}: {_either(self._ways(self._forms(node)))}")
        return self._names[known]

    def _ways(self, forms: list[Form]) -> Iterator[str]:
        for value in _listed(forms):
            if isinstance(value, list):  # the items of a set, which are scalars
                items = (self._value({"enum": [item]}) for item in value)
                yield '"[" ' + ' "," '.join(items) + ' "]"'
            elif not isinstance(value, str):
                yield _literal(json.dumps(value))
        if text := _text(forms):
            yield self._string(text)
        for form in (form for form in forms if "enum" not in form):
            if form["type"] == "object":
                yield f'"{{" {self._object(form)} "}}"'
            elif form["type"] == "array":
                prefix = list(map(self._value, form.get("prefixItems", ())))
                item = (
                    self._value(form.get("items", True)) if form.get("items") is not False else ""
                )
                sizes = form.get("minItems", 0), form.get("maxItems")
                yield f'"[" {_items(prefix, item, *sizes, comma=_literal(","))} "]"'
            elif form["type"] != "string":
                yield self._as_json(form)

    def _string(self, text: str) -> str:
        text += _not_beginning(f"{_regex(_ANY_TEXT)} {_literal(GemmaArguments.QUOTE)}")
        quote = spelled(self._quote)
        if isinstance(
            self._quote[0], str
        ):  # it is ordinary text, at which the lexer would not stop
            return self._terminal(f"{quote} ({text}) {quote}")
        return f"{quote} {self._terminal(text)} {quote}"

    def _object(self, form: Form) -> str:
        def key_of(name: str) -> str:
            is_bare = GemmaArguments.can_be_bare(name)
            return _literal(f"{name}:") if is_bare else f'{self._string(_literal(name))} ":"'

        # Gemma's template sorts the keys of every declaration and call that the model has seen.
        in_order = sorted(_named(form), key=lambda member: member[0].lower())
        named = [(name, f"{key_of(name)} {self._value(node)}") for name, node in in_order]
        others = (
            self._terminal(f'({key}) ":"') + f" {self._value(node)}"
            for key, node in _unnamed(form, r"[^\s:,{}<][^\n:{}]*")
        )
        return self._members(form, named, _either(others), comma=_literal(","))


def _named(form: Form) -> list[tuple[str, Form | bool]]:
    return [(key, node) for key, node in form.get("properties", {}).items() if node is not False]


def _unnamed(form: Form, any_key: str) -> Iterator[tuple[str, Form | bool]]:
    """A terminal for each kind of key that the schema allows but does not name, with its value."""
    keys = _regex(any_key)
    if named := _either(map(_literal, form.get("properties", ()))):
        keys += f" & ~{named}"
    for pattern, node in form.get("patternProperties", {}).items():
        if node is not False:
            yield f"{keys} & {_searched(pattern)}", node
        keys += f" & ~{_searched(pattern)}"
    if (node := form.get("additionalProperties", True)) is not False:
        yield keys, node


def _listed(forms: list[Form]) -> list[Any]:
    return [value for form in forms for value in form.get("enum", ())]


def _text(forms: list[Form]) -> str:
    """A terminal for the contents of the strings among the forms; empty if there are none."""
    ways = [_literal(value) for value in _listed(forms) if isinstance(value, str)]
    for form in (form for form in forms if form.get("type") == "string"):
        rules = [f"/(?s:.){{{form.get('minLength', 0)},{form.get('maxLength', '')}}}/"]
        for rule in form.get("allOf", ()):
            is_format = "format" in rule
            rules.append(
                _regex(_FORMATS[rule["format"]]) if is_format else _searched(rule["pattern"])
            )
        ways.append(" & ".join(rules))
    return _either(ways)


def _not_beginning(start: str) -> str:
    """Narrows a terminal to the texts that do not begin with `start`.

    The rest is written as "not nothing", which covers invalid UTF-8 too. llguidance then sees at
    once that no text is left, where it would otherwise try every length that the string may have.
    """
    return rf" & ~({start} (~/[^\s\S]/))"


def _searched(pattern: str) -> str:
    """A schema's pattern may match anywhere in a text, but a terminal must match all of it."""
    outside_classes = re.sub(r"\\.|\[(\\.|[^\]\\])*\]", "", pattern)
    before, after = ("" if anchor in outside_classes else _ANY_TEXT for anchor in "^$")
    return _regex(f"{before}(?:{pattern}){after}")


def _items(prefix: list[str], item: str, least: int, most: int | None, comma: str) -> str:
    """From `least` to `most` values between commas: those of `prefix`, and then `item` repeated."""
    prefix = (prefix or [item] if item else prefix)[:most]
    left = None if most is None else most - len(prefix)
    rest = _repeated(f"{comma} {item}", max(least - len(prefix), 0), left) if item else '""'
    for at, value in reversed(list(enumerate(prefix))):
        rest = f"({comma if at else ''} {value} {rest}){'?' if at >= least else ''}"
    return rest


def _repeated(part: str, least: int, most: int | None) -> str:
    return '""' if most == 0 else f"({part}){{{least},{'' if most is None else most}}}"


def _either(ways: Iterable[str]) -> str:
    joined = " | ".join(ways)
    return joined and f"({joined})"


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")


def _regex(pattern: str) -> str:
    return f"/{regex_to_lark(pattern, 'dw')}/"
