"""Tells a call that is written as bare JSON from an answer, a letter at a time."""

from collections.abc import Collection
from typing import NamedTuple

from pipit_model.text.tools.arguments import Nesting
from pipit_model.text.tools.syntax import Syntax

_NAME_KEYS = ('"name"', '"function"')
_ARGUMENT_KEYS = ('"parameters"', '"arguments"')
_KEYS = (*_NAME_KEYS, *_ARGUMENT_KEYS, '"type"', '"id"')


class Verdict(NamedTuple):
    name_at: int | None  # just after the colon before a call's name; None if the text is no call


class CallSpotter:
    """A call is an object, in any order and layout, with a tool's name and only a call's keys."""

    def __init__(self, syntax: Syntax, names: Collection[str]) -> None:
        self._is_expected, self._names = not syntax.is_marked, names
        self._starts = [f"{before}{start}" for before in ("", syntax.hint) for start in ("{", "[{")]
        self._nesting, self.letters = Nesting(), 0
        self._key = self._word = ""  # the last whole key, and the key or value being read
        self._name_at: int | None = None
        self._has_name = self._is_listed = self._has_arguments = False

    def push(self, text: str) -> Verdict | None:
        """Gives None while the text so far could still be either a call or an answer."""
        for letter in text:
            self.letters += 1
            if not self._may_follow(letter):
                return Verdict(self._name_at if self._is_listed and letter == "}" else None)
            # Besides a name, a call needs two of: a listed tool, arguments, a syntax like Llama's.
            signs = self._is_listed + self._has_arguments + self._is_expected
            if self._has_name and signs >= 2:
                return Verdict(self._name_at)
        return None

    def _may_follow(self, letter: str) -> bool:
        nesting = self._nesting
        if letter.isspace() and not nesting.in_string:
            return True
        if self._starts:
            self._starts = [start[1:] for start in self._starts if start[0] == letter]
            fits = bool(self._starts)
            self._starts = [] if "" in self._starts else self._starts
            return fits
        if not (nesting.depth or nesting.in_string):
            if letter == "{" and self._key == '"function"':  # OpenAI's wrapper around a call
                self._key = ""
                return True
            if letter in ":,}":
                return self._end_word(letter)
        nesting.push(letter)
        self._word += "" if nesting.depth and self._key else letter
        return bool(self._key) or any(key.startswith(self._word) for key in _KEYS)

    def _end_word(self, punctuation: str) -> bool:
        word, self._word = self._word, ""
        if punctuation == ":":
            self._key = word
            self._has_arguments |= word in _ARGUMENT_KEYS
            if word in _NAME_KEYS and not self._has_name:
                self._name_at = self.letters
            return word in _KEYS
        key, self._key = self._key, ""
        if key in _NAME_KEYS and not self._has_name:
            self._has_name, self._is_listed = True, word[1:-1] in self._names
        return punctuation == "," or (self._has_name and self._has_arguments and self._is_expected)
