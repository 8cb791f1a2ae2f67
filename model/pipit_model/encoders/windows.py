"""Splits a long text into overlapping windows, each of which a model can read whole."""

from collections.abc import Iterator
from itertools import chain, islice
from typing import NamedTuple

from pipit_model.encoders.text_reader import Check, TextReader
from pipit_model.text.tokenizer.backends import Located

_OVERLAP = 0.5  # of a window. Models err more near its ends, where few training texts reached.


class Window(NamedTuple):
    """Places in a text, in characters."""

    start: int
    end: int
    own: range  # where it sees more context than its neighbours, so that its answers count


def split_text(reader: TextReader, text: str, check: Check) -> Iterator[Window]:
    room = reader.limit - sum(map(len, reader.special_ids))
    tokens = chain.from_iterable(reader.locate_in_parts(text, add_special=False))
    ahead: list[Located] = []  # the tokens from `start` on
    start = seam = 0
    while True:
        check()
        ahead += islice(tokens, room + 1 - len(ahead))
        if len(ahead) <= room and (start == 0 or _count(reader, text[start:]) <= room):
            yield Window(start, len(text), range(seam, len(text)))
            return
        count = len(ahead) - 1
        # A window that begins or ends inside a word may have more tokens than it had in the text.
        while count > 1 and _count(reader, text[start : ahead[count - 1][2]]) > room:
            count -= 1
        overlap = int(count * _OVERLAP)
        own = range(seam, ahead[count - overlap // 2][1])
        yield Window(start, ahead[count - 1][2], own)
        del ahead[: max(count - overlap, 1)]
        start, seam = ahead[0][1] if ahead else len(text), own.stop


def _count(reader: TextReader, text: str) -> int:
    return sum(map(len, reader.locate_in_parts(text, add_special=False)))
