"""What followed each short run of tokens in one caller's earlier replies."""

from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

LONGEST_NGRAM = 8
_SLOT_BITS = 17  # for the n-grams of about the last 15,000 new tokens
TABLE_BYTES = 16 << _SLOT_BITS
MOST_TABLES = 64  # in an engine. The longest unused is then dropped, such as a revoked key's.
_MULTIPLIER, _HASH_BITS = 0x9E3779B97F4A7C15, 64
_MOST_VOTES = 7  # so that an old habit soon gives way to a new one

_Hash = TypeVar("_Hash", int, NDArray[Any])  # the array is of uint64


class Follower(NamedTuple):
    """The token that most often came after an n-gram, by Boyer and Moore's majority vote."""

    token: int
    length: int  # of the n-gram
    lead: int  # its votes, less those for other tokens
    seen: int  # all votes


class EarlierReplies:
    """A hash table of fixed size, in which a new n-gram takes the slot of whichever was there."""

    def __init__(self) -> None:
        self._slots = np.zeros((1 << _SLOT_BITS, 4), np.int32)  # tag, token, lead, seen

    def add(self, tokens: list[int], first: int) -> None:
        """Learns the tokens from `first` on. An n-gram that comes several times gets one vote."""
        start = max(first - LONGEST_NGRAM, 0)
        text = np.array(tokens[start:], np.uint64)
        places = np.arange(first - start, len(text))  # [N]
        hashes = np.zeros(len(places), np.uint64)  # [N]
        by_length = []
        for length in range(1, LONGEST_NGRAM + 1):
            hashes = _hash_with(hashes, text[np.maximum(places - length, 0)])
            by_length.append(hashes)
        slots, tags = _slot_and_tag(np.concatenate(by_length))  # each [LONGEST_NGRAM * N]
        voted = np.tile(text[places], LONGEST_NGRAM).astype(np.int32)

        old_tags, leaders, leads, seen = self._slots[slots].T
        is_known = old_tags == tags
        leads = np.where(leaders == voted, leads + 1, leads - 1)
        stays = is_known & (leads > 0)
        columns = (
            tags.astype(np.int32),
            np.where(stays, leaders, voted),
            np.where(stays, np.minimum(leads, _MOST_VOTES), 1),
            np.where(is_known, np.minimum(seen + 1, _MOST_VOTES), 1),
        )
        self._slots[slots] = np.stack(columns, axis=1)

    def followers(self, tokens: list[int]) -> list[Follower]:
        """One for each known n-gram that ends `tokens`, shortest first."""
        found, ngram_hash = [], 0
        for length, token in enumerate(reversed(tokens[-LONGEST_NGRAM:]), 1):
            ngram_hash = _hash_with(ngram_hash, token)
            slot, tag = _slot_and_tag(ngram_hash)
            old_tag, leader, lead, seen = self._slots[slot].tolist()
            if old_tag == tag and seen:
                found.append(Follower(leader, length, lead, seen))
            elif length > len(found) + 1:  # one miss may be only a slot that was taken
                break
        return found


def _hash_with(ngram_hash: _Hash, token_before: _Hash) -> _Hash:
    mixed: _Hash = (ngram_hash ^ (ngram_hash >> 32) ^ (token_before + 1)) * _MULTIPLIER
    mixed &= (1 << _HASH_BITS) - 1
    return mixed


def _slot_and_tag(ngram_hash: _Hash) -> tuple[_Hash, _Hash]:
    return ngram_hash >> (_HASH_BITS - _SLOT_BITS), ngram_hash >> 16 & 0x7FFFFFFF
