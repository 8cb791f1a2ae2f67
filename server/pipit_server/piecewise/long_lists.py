"""Lists of a request or a reply that are never in memory as a whole.

As Python objects, rows and scores take ten times the size of their text. Building, encoding or
collecting millions of them at once would also hold the GIL for seconds.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import chain, islice
from typing import Any

VALUES_AT_ONCE = 2000
_CHARACTERS_AT_ONCE = 1 << 16


class LongList(Sequence[Any]):
    def __init__(self, length: int, pieces: Callable[[], Iterable[list[Any]]]) -> None:
        self._length, self.pieces = length, pieces

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[Any]:
        return chain.from_iterable(self.pieces())

    def __getitem__(self, index: Any) -> Any:
        """Reads the list from its start, so use it only for the first few items."""
        return next(islice(self, range(self._length)[index], None))

    def __repr__(self) -> str:
        return f"[{self._length:,} values]"


class LongText:
    """A string whose escapes would take too long to write at once."""

    def __init__(self, text: str) -> None:
        self.pieces = partial(pieces_of, text, _CHARACTERS_AT_ONCE)


def piecewise_text(text: str) -> str | LongText:
    return text if len(text) <= _CHARACTERS_AT_ONCE else LongText(text)


def pieces_of(items: Any, most: int) -> Iterator[Any]:
    """Slices of a LongList, or of anything else that can be sliced."""
    for piece in items.pieces() if isinstance(items, LongList) else [items]:
        for start in range(0, len(piece), most):
            yield piece[start : start + most]


def piecewise(items: Any, convert: Callable[[Any], list[Any]], weight: int = 1) -> Sequence[Any]:
    """`convert(items)`: at once if they are few, and else slice by slice when they are read.

    `weight` is about how many values an item makes.
    """
    most = max(VALUES_AT_ONCE // weight, 1)
    if len(items) <= most and not isinstance(items, LongList):
        return convert(items)
    return LongList(len(items), lambda: map(convert, pieces_of(items, most)))


def mapped(items: Any, convert: Callable[[Any], Any], weight: int = 1) -> Sequence[Any]:
    """Like `piecewise`, but `convert` takes one item at a time."""
    return piecewise(items, lambda piece: list(map(convert, piece)), weight)
