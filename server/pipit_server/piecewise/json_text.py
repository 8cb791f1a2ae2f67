"""Reads and writes large JSON in pieces, since a parser holds the GIL and stops the event loop.

Parsing the whole in a helper process would not do: a table of 100,000 rows then takes five times
the memory, and half as long again. Pydantic's codec is several times as fast as `json` with
numbers, but refuses lone surrogates, so whatever it refuses is tried again with `json`.
"""

import json
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from typing import Any

from pydantic_core import from_json, to_json

from pipit_server.errors import InvalidRequest, TooLarge
from pipit_server.piecewise.long_lists import LongList, LongText
from pipit_server.piecewise.nesting import COLON, OPENING, check_nesting, outline

# Limits on the Python objects that a document becomes. A LongList counts one piece at a time.
MAX_VALUES = 1_500_000
MAX_CONTAINERS = 250_000
MAX_KEYS = 50_000  # of one object
# For a string that is not ASCII, where one emoji makes Python store four bytes for each character.
MAX_TEXT_BYTES = 8 << 20

_PIECE_BYTES = 64 << 10
_SPACE = b" \t\r\n"


def read_json(
    document: bytes,
    subject: str,
    param: str | None = None,
    long_lists: Collection[str] = (),
    check: Callable[[], None] = lambda: None,
) -> Any:
    """What `json.loads` gives, but a large list under a key in `long_lists` is a LongList.

    Errors call the document `subject`. `check` is called now and then, and may raise to stop.
    """
    if len(document) <= _PIECE_BYTES and document.startswith(b'{"'):  # as most are
        check_nesting(document, subject, param)
        try:
            return from_json(document, cache_strings=False)
        except ValueError:
            pass  # the reader explains it
    return _PieceReader(document, subject, param, long_lists, check).read()


def read_object(document: bytes, subject: str, *options: Any) -> dict[str, Any]:
    """Like `read_json`, for a document that must be an object."""
    if not isinstance(value := read_json(document, subject, *options), dict):
        message = f"{subject} must be a JSON object, not {type(value).__name__}"
        raise InvalidRequest(message, *options[:1])
    return value


@dataclass
class _PieceReader:
    """Cuts a list or an object at its top-level commas, and gives each piece to a stock parser."""

    _text: bytes
    _subject: str
    _param: str | None
    _long_lists: Collection[str]
    _check: Callable[[], None]
    _values: int = 0
    _containers: int = 0

    def read(self) -> Any:
        if (encoding := json.detect_encoding(self._text)) != "utf-8":
            try:
                text = self._text.decode(encoding, "surrogatepass")
            except ValueError as error:
                raise self._invalid(error) from None
            self._text = text.encode(errors="surrogatepass")
        if len(self._text) <= _PIECE_BYTES:
            check_nesting(self._text, self._subject, self._param)
            return self._load(0, len(self._text))
        self._marks = outline(self._text, self._subject, self._param)
        return self._value(0, len(self._text), depth=1, is_long=False)

    def _value(self, start: int, end: int, depth: int, is_long: bool) -> Any:
        opening = self._marks.find(OPENING, start, end)
        if opening < 0:
            return self._load(start, end)
        is_list = self._text[opening] == ord("[")
        closing = self._text.rfind(b"]" if is_list else b"}", opening, end)
        if closing < 0 or not self._is_blank(start, opening):
            raise self._invalid(f"the value at byte {opening:,} is cut short or lacks a comma")
        if not self._is_blank(closing + 1, end):
            raise self._invalid(f"the value at byte {opening:,} is cut short or followed by more")
        self._count(opening, opening + 1)
        start, end = opening + 1, closing
        if self._is_blank(start, end):
            return [] if is_list else {}
        if not is_list:
            return self._object(start, end, depth)
        if is_long:
            length = self._marks.count(depth, start, end) + 1
            return LongList(length, lambda: self._items(start, end, depth, is_long))
        return [item for piece in self._items(start, end, depth, is_long) for item in piece]

    def _items(self, start: int, end: int, depth: int, is_long: bool) -> Iterator[list[Any]]:
        for left, right in self._pieces(start, end, depth):
            if is_long:  # the previous piece has been freed, so the counts start again
                self._values = self._containers = 0
            if right - left > _PIECE_BYTES:
                yield [self._value(left, right, depth + 1, is_long)]
            else:
                yield self._load(left, right, b"[%b]")

    def _object(self, start: int, end: int, depth: int) -> dict[str, Any]:
        members: dict[str, Any] = {}
        for left, right in self._pieces(start, end, depth):
            if right - left > _PIECE_BYTES and (colon := self._marks.find(COLON, left, right)) > 0:
                if self._marks.find(OPENING, left, colon) >= 0:
                    raise self._invalid(f"the key at byte {left:,} is not a string")
                [key] = self._load(left, colon, b"{%b:0}")
                members[key] = self._value(colon + 1, right, depth + 1, key in self._long_lists)
            else:
                members |= self._load(left, right, b"{%b}")
            if len(members) > MAX_KEYS:
                raise self._too_large(MAX_KEYS, "keys in one object")
        return members

    def _pieces(self, start: int, end: int, depth: int) -> Iterator[tuple[int, int]]:
        """Byte ranges, each with as many members as fit in a piece, or with one larger member."""
        while start <= end:
            self._check()
            cut = end
            if end - start > _PIECE_BYTES:
                cut = self._marks.rfind(depth, start, start + _PIECE_BYTES + 1)
                cut = self._marks.find(depth, start, end) if cut < 0 else cut
                cut = end if cut < 0 else cut
            if self._is_blank(start, cut):
                raise self._invalid(f"a value is missing at byte {cut:,}")
            if cut - start <= _PIECE_BYTES:
                self._count(start, cut + 1)
            yield start, cut
            start = cut + 1

    def _count(self, start: int, end: int) -> None:
        marks = self._marks[start:end]
        containers = marks.count(OPENING)
        self._containers += containers
        self._values += len(marks) - marks.count(0) - marks.count(COLON) - containers
        if self._containers > MAX_CONTAINERS:
            raise self._too_large(MAX_CONTAINERS, "lists and objects")
        if self._values > MAX_VALUES:
            raise self._too_large(MAX_VALUES, "values")

    def _is_blank(self, start: int, end: int) -> bool:
        windows = (self._text[at : min(at + 4096, end)] for at in range(start, end, 4096))
        return not any(window.strip(_SPACE) for window in windows)

    def _load(self, start: int, end: int, form: bytes = b"%b") -> Any:
        text = form % self._text[start:end]
        if len(text) > MAX_TEXT_BYTES and (
            not text.isascii() or b"\\ud" in text or b"\\uD" in text
        ):
            raise self._too_large(MAX_TEXT_BYTES, "bytes in one text")
        try:
            return from_json(text, cache_strings=False)
        except ValueError:
            pass
        try:
            return json.loads(text.decode(errors="surrogatepass"))
        except json.JSONDecodeError as error:
            at = start + len(error.doc[: error.pos].encode(errors="replace")) - form.index(b"%")
            raise self._invalid(f"{error.msg}: byte {at:,}" if start else error) from None
        except (ValueError, RecursionError) as error:
            raise self._invalid(error) from None

    def _invalid(self, cause: object) -> InvalidRequest:
        return InvalidRequest(f"{self._subject} is not valid JSON: {cause}", self._param)

    def _too_large(self, limit: int, things: str) -> TooLarge:
        message = f"{self._subject} has more than the limit of {limit:,} {things}"
        return TooLarge(message, self._param)


class HoldsLongList(TypeError):
    """Raised by `encode_json` for a value that only `write_json` can write."""


def _refuse(value: object) -> None:
    is_long = isinstance(value, LongList | LongText)
    raise (HoldsLongList if is_long else TypeError)(type(value).__name__)


def encode_json(value: Any) -> str:
    """ASCII only, because some clients split lines at U+2028 and U+0085. NaN is a ValueError."""
    try:
        text = to_json(value, ensure_ascii=True).decode()
        if "NaN" not in text and "Infinity" not in text:
            return text
    except ValueError:
        pass
    return json.dumps(value, separators=(",", ":"), allow_nan=False, default=_refuse)


def write_json(value: Any) -> Iterator[str]:
    """Joined, these are the JSON of a value that may hold a LongList or a LongText."""
    try:
        yield encode_json(value)
        return
    except HoldsLongList:
        pass
    if isinstance(value, LongText):
        yield '"'
        yield from (encode_json(piece)[1:-1] for piece in value.pieces())
        yield '"'
        return
    if isinstance(value, dict):
        for at, (key, member) in enumerate(value.items()):
            yield f"{',' if at else '{'}{encode_json(key)}:"
            yield from write_json(member)
        yield "}"
        return
    yield "["
    for at, piece in enumerate(value.pieces() if isinstance(value, LongList) else [value]):
        try:
            yield "," * bool(at) + encode_json(piece)[1:-1]
        except HoldsLongList:
            for place, item in enumerate(piece):
                yield "," * bool(at or place)
                yield from write_json(item)
    yield "]"
