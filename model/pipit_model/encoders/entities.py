"""Groups a token classifier's labels into entities, as transformers' `first` strategy does.

A word gets the label of its first token, and an entity's score is the mean of its words' scores.
"""

import re
import unicodedata
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from statistics import fmean
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from pipit_model.classifiers.scores import softmax_scores
from pipit_model.encoders.text_reader import TextReader
from pipit_model.encoders.windows import Window

Entities = NDArray[np.void]  # of one text; far smaller than as many Python objects

_FIELDS = np.dtype([("label", "O"), ("score", "f8"), ("start", "i4"), ("end", "i4")])
_OUTSIDE = "O"
# A prefix gives a word's place in its entity: beginning, inside, end (last), or single (unit).
_PREFIXED = re.compile(r"(?:([BIELSU])-)?(.*)", re.DOTALL)
_OPENS, _CLOSES = {"B", "S", "U"}, {"E", "L", "S", "U"}
# How Unicode's names begin for the letters of scripts that have no spaces between words.
_UNSPACED = (
    *("CJK", "IDEOGRAPHIC", "HIRAGANA", "KATAKANA", "HALFWIDTH KATAKANA"),
    *("THAI", "LAO", "KHMER", "MYANMAR", "TIBETAN"),
)
_JOINERS = "\N{SOFT HYPHEN}\N{ZERO WIDTH NON-JOINER}\N{ZERO WIDTH JOINER}"


class _Token(NamedTuple):
    id: int
    start: int
    end: int
    prefix: str
    label: str
    score: float


@dataclass
class _Span:
    label: str
    scores: list[float]  # one for each word
    start: int
    end: int
    is_closed: bool = False


class EntityFinder:
    """Is given each window of a text in turn, and then asked for that text's entities."""

    def __init__(self, reader: TextReader, labels: Sequence[str]) -> None:
        self._reader = reader
        self._tags: list[tuple[str, str]] = [_PREFIXED.findall(label)[0] for label in labels]
        self._subword_prefix = getattr(reader.tokenizer.model, "continuing_subword_prefix", None)
        self._spans: list[_Span] = []
        self._previous: _Token | None = None

    def add(self, text: str, window: Window, logits: NDArray[np.float32]) -> None:
        """`logits` [tokens, labels] are for the window, with its special tokens."""
        spans = self._spans
        for token in self._own_tokens(text, window, logits):
            # Some models label the space before a word, and others the token after it.
            if token.label == _OUTSIDE and self._is_space(token):
                continue
            if not self._continues_a_word(text, token):
                is_open = spans and not spans[-1].is_closed and token.prefix not in _OPENS
                if not (is_open and token.label == spans[-1].label):
                    spans.append(_Span(token.label, [], token.start, token.end))
                spans[-1].scores.append(token.score)
                spans[-1].is_closed = token.prefix in _CLOSES
            spans[-1].end, self._previous = token.end, token

    def take(self, text: str) -> Entities:
        rows = []
        for span in self._spans:
            # Some tokenizers count whitespace as part of a word, or leave out its last accent.
            start = span.end - len(text[span.start : span.end].lstrip())
            end = span.start + len(text[span.start : span.end].rstrip())
            if span.label != _OUTSIDE and start < end:
                while end < len(text) and _is_mark(text[end]):
                    end += 1
                rows.append((span.label, fmean(span.scores), start, end))
        self._spans, self._previous = [], None
        return np.array(rows, _FIELDS)

    def _own_tokens(
        self, text: str, window: Window, logits: NDArray[np.float32]
    ) -> Iterator[_Token]:
        before, after = map(len, self._reader.special_ids)
        scores = softmax_scores(logits[before : len(logits) - after])
        parts = self._reader.locate_in_parts(text[window.start : window.end], add_special=False)
        winners, best = scores.winners.tolist(), scores.probabilities.max(axis=1).tolist()
        for (token, start, end), winner, score in zip(chain(*parts), winners, best, strict=True):
            prefix, label = self._tags[winner]
            found = _Token(token, window.start + start, window.start + end, prefix, label, score)
            # Two windows may split a word differently, so a token can lie across their seam.
            if found.start in window.own or found.start < window.own.start < found.end:
                yield found

    def _is_space(self, token: _Token) -> bool:
        return token.end - token.start <= 1 and self._reader.piece(token.id) == " "

    def _continues_a_word(self, text: str, token: _Token) -> bool:
        """WordPiece marks such a token. With other tokenizers, the characters have to tell."""
        if (previous := self._previous) is None:
            return False
        if self._subword_prefix:
            return str(self._reader.tokenizer.id_to_token(token.id)).startswith(
                self._subword_prefix
            )
        character = text[token.start]
        if token.start < previous.end or _is_mark(character):  # it has part of a character
            return True
        if token.start > previous.end or character.isspace():
            return False
        return self._is_space(previous) or all(
            map(_is_in_words, (text[token.start - 1], character))
        )


def _is_mark(character: str) -> bool:
    return unicodedata.category(character).startswith("M")


def _is_in_words(character: str) -> bool:
    """Punctuation, an emoji or a Chinese character is a word by itself."""
    is_letter = character.isalnum() or character in _JOINERS or _is_mark(character)
    return is_letter and not unicodedata.name(character, "").startswith(_UNSPACED)
