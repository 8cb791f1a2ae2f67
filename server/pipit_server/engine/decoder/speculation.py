"""Guesses a sequence's next tokens from what followed its last few tokens before.

A guess is checked by drawing that position with the same seeded noise as plain decoding would.
So guessing changes how many steps a reply takes, and never the reply.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from weakref import WeakKeyDictionary

from pipit_server.engine.decoder.sequence import Sequence

# Up to about this many tokens, a CPU step waits for the weights and not for the arithmetic.
_CHEAP_TOKENS = 8
_COPYING_MATCH = 12  # a reply that has repeated so many tokens very likely goes on doing so
_SHORTEST_MATCH = 3
_LONGEST_MATCH = 24
_WINDOW = 8192  # tokens that are searched


@dataclass
class _Memory:
    text: str = ""  # one character for each token, so that `str.rfind` does the searching
    match: int = _SHORTEST_MATCH  # how many tokens must agree; it grows while guesses miss
    guessed: list[int] = field(default_factory=list)


class LookupDrafter:
    def __init__(self) -> None:
        self._memories: WeakKeyDictionary[Sequence, _Memory] = WeakKeyDictionary()

    def __call__(self, rooms: Mapping[Sequence, int]) -> dict[Sequence, list[int]]:
        share = _CHEAP_TOKENS // len(rooms) - 1
        return {
            sequence: guesses
            for sequence, room in rooms.items()
            if min(room, share) > 0 and (guesses := self.guess(sequence, min(room, share)))
        }

    def is_copying(self, sequence: Sequence) -> bool:
        """Whether the guesses that it has just been given come from a long match."""
        memory = self._memories.get(sequence)
        if not (memory and memory.guessed and len(memory.text) == len(sequence.tokens)):
            return False
        return memory.text[-_COPYING_MATCH:] in memory.text[-_WINDOW:-1]

    def guess(self, sequence: Sequence, room: int) -> list[int]:
        memory = self._memories.setdefault(sequence, _Memory())
        new = sequence.tokens[len(memory.text) :]
        if memory.guessed and new:
            change = -1 if new[0] == memory.guessed[0] else 1
            memory.match = min(max(memory.match + change, _SHORTEST_MATCH), _LONGEST_MATCH)
        memory.text += "".join(map(chr, new))
        memory.guessed = list(map(ord, _continuation(memory.text[-_WINDOW:], memory.match, room)))
        return memory.guessed


def _continuation(text: str, shortest: int, room: int) -> str:
    """What followed the end of `text` before. A longer match is surer, so it gives more."""
    length, follows = shortest, 0
    while length <= shortest + room and (at := text.rfind(text[-length:], 0, -1)) >= 0:
        length, follows = length + 1, at + length
    count = min(2 * (length - shortest) - 1, room) if follows else 0
    return (text[follows : follows + count] * count)[:count]  # a short loop goes round again
