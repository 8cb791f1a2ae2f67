"""Groups a token classifier's labels into entities, as transformers' `first` strategy does.

A word gets the label of its first token, and an entity's score is the mean of its words' scores.
"""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, islice
from statistics import fmean

import numpy as np
from numpy.typing import NDArray

from pipit_model.classifiers.scores import softmax_scores
from pipit_model.encoders.text_reader import TextReader

Entities = NDArray[np.void]  # of one text; far smaller than as many Python objects

_FIELDS = np.dtype([("label", "O"), ("score", "f8"), ("start", "i4"), ("end", "i4")])
_OUTSIDE = "O"
# A prefix gives a word's place in its entity: beginning, inside, end (last), or single (unit).
_PREFIXED = re.compile(r"(?:([BIELSU])-)?(.*)", re.DOTALL)
_OPENS, _CLOSES = {"B", "S", "U"}, {"E", "L", "S", "U"}


@dataclass
class _Span:
    label: str
    scores: list[float]  # one for each word
    start: int
    end: int


class EntityFinder:
    def __init__(self, reader: TextReader, labels: Sequence[str]) -> None:
        self._reader = reader
        self._tags = [_PREFIXED.findall(label)[0] for label in labels]
        self._subword_prefix = getattr(reader.tokenizer.model, "continuing_subword_prefix", None)

    def find(self, text: str, logits: NDArray[np.float32]) -> Entities:
        """`logits` [tokens, labels] are for the text's beginning, with its special tokens."""
        rows = []
        for span in self._spans(text, logits):
            # Some tokenizers count the space before a word as part of it.
            start = span.end - len(text[span.start : span.end].lstrip())
            if span.label != _OUTSIDE and start < span.end:
                rows.append((span.label, fmean(span.scores), start, span.end))
        return np.array(rows, _FIELDS)

    def _spans(self, text: str, logits: NDArray[np.float32]) -> list[_Span]:
        spans: list[_Span] = []
        is_closed = True
        for token, start, end, winner, score in self._labelled_tokens(text, logits):
            if not (spans and self._continues_a_word(text, token, start)):
                prefix, label = self._tags[winner]
                if is_closed or prefix in _OPENS or label != spans[-1].label:
                    spans.append(_Span(label, [], start, end))
                spans[-1].scores.append(score)
                is_closed = prefix in _CLOSES
            spans[-1].end = end
        return spans

    def _labelled_tokens(
        self, text: str, logits: NDArray[np.float32]
    ) -> Iterator[tuple[int, int, int, int, float]]:
        before, after = map(len, self._reader.special_ids)
        scores = softmax_scores(logits[before : len(logits) - after])
        tokens = chain.from_iterable(self._reader.locate_in_parts(text, add_special=False))
        winners, best = scores.winners.tolist(), scores.probabilities.max(axis=1).tolist()
        for located, winner, score in zip(islice(tokens, len(best)), winners, best, strict=False):
            yield *located, winner, score

    def _continues_a_word(self, text: str, token: int, start: int) -> bool:
        """WordPiece marks such a token. With other tokenizers, only whitespace ends a word."""
        if self._subword_prefix:
            return str(self._reader.tokenizer.id_to_token(token)).startswith(self._subword_prefix)
        return start > 0 and not any(map(str.isspace, text[start - 1 : start + 1]))
