"""Narrows a mask to the tokens with which the tokenizer would begin the text that they lead to.

Before a string, a grammar allows a bare space as well as ` "`. A model that wants a number takes
the space, as it does before digits, and is then in a state that it never met in training, where a
closing token such as `"]` passes for the opening quote. Every text stays within reach.
"""

import re
from collections.abc import Iterator, Sequence
from functools import cache
from typing import cast

from llguidance import LLMatcher, LLTokenizer

_MOST_WEIGHED = 512  # a mask that allows more is free text, so only its forced start is narrowed
_AHEAD_BYTES = 64  # text beyond this does not change the first token
_SPECIAL_MARK = b"\xff"  # in llguidance's forced bytes, where a special token stands


class UsualTokens:
    def __init__(self, index: LLTokenizer, special_ids: Sequence[int]) -> None:
        """`special_ids` are the special tokens that the grammar names."""
        self._index, self._bytes = index, _single_bytes(index)
        self._all_but_backslash = sum(1 << at for byte, at in self._bytes.items() if byte != b"\\")
        self._endings = [index.eos_token, *special_ids]

    def narrow(self, matcher: LLMatcher, mask: bytes) -> bytes:
        """The matcher is left as it was."""
        allowed = int.from_bytes(mask, "little")
        if (count := allowed.bit_count()) <= 1:
            return mask
        if b"\\" in self._bytes and allows(mask, self._bytes[b"\\"]):
            return mask  # inside a string, where any token is usual if an escape follows it
        forced = _forced(matcher)
        weighed = _tokens_in(mask) if count <= _MOST_WEIGHED else self._within(forced)
        dropped, needed = set(), set[int]()
        for token in weighed:
            if usual := self._instead_of(matcher, token, forced):
                dropped.add(token)
                # A longer token is judged by itself, but a shorter one has to stay.
                size = len(self._spell(token))
                needed.update(other for other in usual if len(self._spell(other)) <= size)
        for token in dropped - needed:
            allowed &= ~(1 << token)
        return allowed.to_bytes(len(mask), "little") if dropped else mask

    def only_token(self, mask: bytes) -> list[int]:
        """Such as a marker. EOS is left out, since nothing is drawn after it."""
        allowed = int.from_bytes(mask, "little")
        token = allowed.bit_length() - 1
        return [token] if allowed.bit_count() == 1 and token != self._index.eos_token else []

    def guesses(self, matcher: LLMatcher, mask: bytes) -> list[int]:
        """The tokens of the text that must come next, unless the model writes a needless escape."""
        text, fed = b"", 0
        while len(text) < _AHEAD_BYTES and not matcher.is_accepting():
            text += (more := _forced(matcher) or self._only_byte(mask))
            tokens = [self._bytes.get(bytes([byte])) for byte in more]
            if not tokens or None in tokens:
                break
            fed += matcher.try_consume_tokens(cast(list[int], tokens))
            mask = matcher.compute_bitmask()
        matcher.rollback(fed)
        return self._index.tokenize_bytes(text) if text else []

    def _only_byte(self, mask: bytes) -> bytes:
        allowed = int.from_bytes(mask, "little") & self._all_but_backslash
        return self._spell(allowed.bit_length() - 1) if allowed.bit_count() == 1 else b""

    def _within(self, forced: bytes) -> list[int]:
        """The tokens that spell a start of the forced text."""
        starts = (self._index.tokenize_bytes(forced[: end + 1]) for end in range(len(forced)))
        return [ids[0] for ids in starts if len(ids) == 1]

    def _instead_of(self, matcher: LLMatcher, token: int, forced: bytes) -> set[int]:
        """The usual first tokens of the texts that `token` leads to, or none if it must stay.

        A token may go only if it chooses nothing, or stops inside a word. A model that does not
        know that `],` is due ends its list with `]`, and without that would go on with the list.
        """
        usual, spelling = set[int](), self._spell(token)
        chooses = not forced.startswith(spelling)
        ends_in_word = spelling[-1:].isalnum() or not spelling[-1:].isascii()
        if self._index.is_special_token(token) or (chooses and not ends_in_word):
            return usual
        matcher.consume_token(token)
        for rest, is_free in self._continuations(matcher):
            first = token if chooses and is_free else self._index.tokenize_bytes(spelling + rest)[0]
            if first == token:
                usual.clear()
                break
            usual.add(first)
        matcher.rollback(1)
        return usual

    def _continuations(self, matcher: LLMatcher) -> Iterator[tuple[bytes, bool]]:
        """The text that is forced; or else each byte that may come, with what that forces.

        Each says whether the text is still free, as a word that the model makes up is.
        """
        if forced := _forced(matcher):
            yield forced, False
            return
        if any(matcher.validate_tokens([token]) for token in self._endings):
            yield b"", False
        for byte, token in self._bytes.items():
            if matcher.try_consume_tokens([token]):
                forced = _forced(matcher)
                is_free = not (forced or matcher.is_stopped())
                matcher.rollback(1)
                yield byte + forced, is_free

    def _spell(self, token: int) -> bytes:
        return self._index.decode_bytes([token])


def allows(mask: bytes, token: int) -> bool:
    return bool(mask[token // 8] >> token % 8 & 1)


def _tokens_in(mask: bytes) -> Iterator[int]:
    for found in re.finditer(rb"[^\0]", mask):
        yield from (8 * found.start() + bit for bit in range(8) if found[0][0] >> bit & 1)


def _forced(matcher: LLMatcher) -> bytes:
    return matcher.compute_ff_bytes()[:_AHEAD_BYTES].partition(_SPECIAL_MARK)[0]


@cache  # so that the launcher finds them once for all its children
def _single_bytes(index: LLTokenizer) -> dict[bytes, int]:
    """The tokens that spell one byte of UTF-8, with those first that a grammar often allows."""
    ordered = sorted((bytes([n]) for n in range(0xF5)), key=lambda byte: byte not in b'a0A ",')
    spelled = ((byte, index.tokenize_bytes(byte)) for byte in ordered)
    return {byte: ids[0] for byte, ids in spelled if index.decode_bytes(ids) == byte}
