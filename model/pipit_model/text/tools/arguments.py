"""The notations in which models write a call's arguments, and their translation to and from JSON.

A reader is given the text as it grows. A grammar has made sure that the text is well formed.
"""

import json
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

from pipit_model.text.tools.parameter_types import non_text_pattern

Read = tuple[str, str | None]  # more of the JSON, and the text after the arguments once they end

as_json: Callable[[Any], str] = json.JSONEncoder(ensure_ascii=False).encode

ESCAPE_LETTERS = '"\\/bfnrtu'


class Nesting:
    """How deep a JSON text is after the letters so far."""

    def __init__(self) -> None:
        self.depth, self.in_string, self._is_escaped = 0, False, False

    def push(self, letter: str) -> str:
        """Returns it as JSON has it. A backslash that begins no escape stands for itself."""
        is_stray = self._is_escaped and letter not in ESCAPE_LETTERS
        if self.in_string:
            self.in_string = self._is_escaped or letter != '"'
            self._is_escaped = letter == "\\" and not self._is_escaped
        else:
            self.in_string = letter == '"'
            self.depth += (letter in "{[") - (letter in "}]")
        return f"\\{letter}" if is_stray else letter


class JsonArguments:
    """{"city": "Oslo", "days": 2}"""

    notation = "json"

    def __init__(self, schema: Mapping[str, Any]) -> None:
        self._nesting = Nesting()

    @staticmethod
    def write(arguments: str) -> str:
        return arguments

    def push(self, text: str) -> Read:
        written = ""
        for end, letter in enumerate(text, 1):
            written += self._nesting.push(letter)
            if letter == "}" and not self._nesting.depth:
                return written, text[end:]
        return written, None


class XmlArguments:
    """Qwen3.5's. Each argument is `<parameter=city>`, its value and `</parameter>`, on three lines.

    A string has no quotes, so only the tool's schema tells the text 2 from the number 2.
    """

    notation = "xml"
    BEFORE_KEY, AFTER_KEY, AFTER_VALUE = "<parameter=", ">\n", "\n</parameter>\n"
    END = "</function>"
    # Qwen3.5's template writes past calls with these, so the model does too.
    PYTHON_WORDS: Mapping[str, str] = {"True": "true", "False": "false", "None": "null"}

    def __init__(self, schema: Mapping[str, Any]) -> None:
        self._schema, self._held, self._count = schema, "", 0
        self._is_in_value = False
        self._non_text: str | None = None  # None if the value can only be a string
        self._value: list[str] = []

    @classmethod
    def write(cls, arguments: str) -> str:
        lines = (
            f"{cls.BEFORE_KEY}{key}{cls.AFTER_KEY}"
            f"{value if isinstance(value, str) else as_json(value)}{cls.AFTER_VALUE}"
            for key, value in json.loads(arguments).items()
        )
        return "".join(lines) + cls.END

    def push(self, text: str) -> Read:
        self._held, written = self._held + text, ""
        while True:
            if self._is_in_value:
                sure, self._held, rest = split_at(self._held, self.AFTER_VALUE)
                written += self._read_value(sure, is_last=rest is not None)
                if rest is None:
                    return written, None
                self._held, self._is_in_value = rest, False
            elif self._held.startswith(self.END):
                return written + ("}" if self._count else "{}"), self._held.removeprefix(self.END)
            elif self.AFTER_KEY in self._held:
                key, _, self._held = self._held[len(self.BEFORE_KEY) :].partition(self.AFTER_KEY)
                self._non_text, self._is_in_value = non_text_pattern(self._schema, key), True
                written += f"{', ' if self._count else '{'}{as_json(key)}: "
                written += '"' if self._non_text is None else ""
                self._count += 1
            else:
                return written, None

    def _read_value(self, text: str, *, is_last: bool) -> str:
        """A string is passed on as it comes. Any other value waits until it is whole."""
        if self._non_text is None:
            return _escaped(text) + '"' * is_last
        self._value.append(text)
        if not is_last:
            return ""
        value, self._value = "".join(self._value), []
        if re.fullmatch(self._non_text, value):
            # It is JSON, unless the schema was too large for the grammar to hold its types.
            with suppress(ValueError, RecursionError):
                text = self.PYTHON_WORDS.get(value) or "".join(map(Nesting().push, value))
                json.loads(text)
                return text
        return as_json(value)


class GemmaArguments:
    """Gemma 4's: `city:<|"|>Oslo<|"|>,days:2}`. The opening brace has already ended the name.

    It is JSON with bare keys, and with a special token around strings, in which nothing is escaped.
    """

    notation = "gemma"
    QUOTE = '<|"|>'

    def __init__(self, schema: Mapping[str, Any]) -> None:
        self._held, self._written, self._open_brackets = "", "{", ["{"]
        self._wants_key, self._is_in_string = True, False

    @classmethod
    def write(cls, arguments: str) -> str:
        def rewritten(found: re.Match[str]) -> str:
            if found["string"] is None:
                return ","
            text = json.loads(found["string"])
            is_bare = found["colon"] and cls.can_be_bare(text)
            return (text if is_bare else f"{cls.QUOTE}{text}{cls.QUOTE}") + ":" * bool(
                found["colon"]
            )

        pattern = r'(?P<string>"(?:[^"\\]++|\\.)*+")(?P<colon>: )?|, '
        return re.sub(pattern, rewritten, arguments).removeprefix("{")

    @staticmethod
    def can_be_bare(key: str) -> bool:
        return bool(re.fullmatch("[^:}<][^:]*", key))

    def push(self, text: str) -> Read:
        self._held += text
        while self._open_brackets and self._step():
            pass
        written, self._written = self._written, ""
        return written, None if self._open_brackets else self._held

    def _step(self) -> bool:
        """Translates the start of the held text. False if that must wait for more."""
        held = self._held
        if self._is_in_string:
            sure, self._held, rest = split_at(held, self.QUOTE)
            self._written += _escaped(sure)
            if rest is None:
                return False
            self._held, self._is_in_string = rest, False
            self._written += '"'
        elif held.startswith(self.QUOTE):
            self._held = held.removeprefix(self.QUOTE)
            self._is_in_string, self._wants_key = True, False
            self._written += '"'
        elif self.QUOTE.startswith(held):
            return False
        elif self._wants_key and not held.startswith("}"):
            if (end := held.find(":")) < 0:
                return False
            self._held, self._wants_key = held[end:], False
            self._written += as_json(held[:end])
        else:
            letter, self._held = held[0], held[1:]
            if letter in "{[":
                self._open_brackets.append(letter)
            elif letter in "}]":
                self._open_brackets.pop()
            self._wants_key = letter in "{," and self._open_brackets[-1] == "{"
            self._written += f"{letter} " if letter in ",:" else letter
        return True


Arguments = JsonArguments | XmlArguments | GemmaArguments


def split_at(text: str, marker: str) -> tuple[str, str, str | None]:
    """The text before the marker, any end that may begin it, and the text after it or None."""
    before, found, after = text.partition(marker)
    if found:
        return before, "", after
    tails = range(max(len(text) - len(marker) + 1, 0), len(text) + 1)
    at = next(at for at in tails if marker.startswith(text[at:]))
    return text[:at], text[at:], None


def _escaped(text: str) -> str:
    return as_json(text)[1:-1]
