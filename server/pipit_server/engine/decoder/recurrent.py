"""The store of recurrent state: a working slot for each running sequence, and snapshots.

Recurrent state cannot be cut back to an earlier token, so a sequence can resume only where a
snapshot was saved. Snapshots lie at the ends of pages, and have those pages' hashes.
"""

from collections import OrderedDict
from dataclasses import dataclass
from itertools import chain

from pipit_model.kernels.definitions import MOST_GUESSES, MOST_SAVES, NO_SLOT, PAGE_TOKENS
from pipit_server.engine.decoder.sequence import Sequence

# A chat's next prompt may differ in the last few tokens of this one, which open the reasoning.
_PROMPT_TAIL = 8
# Another prompt may part from this one anywhere. With a snapshot at each of these distances from
# the end, it computes again at most about three times as much as they differ in.
_FALLBACK_DISTANCES = (32, 128, 512, 2048)


@dataclass
class _Progress:
    slot: int  # its working slot
    source: int  # the slot that holds its state now: at first a snapshot, or none
    position: int  # how many tokens that state covers
    wanted: dict[int, bool]  # where to save snapshots, and whether each is only a fallback
    latest: bytes = b""  # the snapshot that follows its reply


class RecurrentStore:
    """A slot may be read or reused as soon as its writing is planned, as kernels keep the order."""

    most_guesses = MOST_GUESSES

    def __init__(self, max_running: int, snapshots: int) -> None:
        self._size, self._most_snapshots = max_running + snapshots, snapshots
        self._free = list(reversed(range(self._size)))  # a stack, to touch little memory
        self._running: dict[Sequence, _Progress] = {}
        # Slots by hash, least recently used first. A fallback moves over once it has been used.
        self._snapshots: OrderedDict[bytes, int] = OrderedDict()
        self._fallbacks: OrderedDict[bytes, int] = OrderedDict()

    def resume_point(self, sequence: Sequence, limit: int) -> int:
        ends = range(limit, 0, -PAGE_TOKENS)
        return next((end for end in ends if self._has(_hash_at(sequence, end))), 0)

    def has_room(self, sequence: Sequence, start: int, spare: int) -> bool:
        return True  # there is a working slot for each row of the batch

    def attach(self, sequence: Sequence, start: int) -> None:
        source = self._use(_hash_at(sequence, start)) if start else NO_SLOT
        ends = {sequence.prompt_length - distance: True for distance in _FALLBACK_DISTANCES}
        ends |= {sequence.prompt_length - _PROMPT_TAIL: False, sequence.seen_before: False}
        wanted = {end - end % PAGE_TOKENS: is_fallback for end, is_fallback in ends.items()}
        self._running[sequence] = _Progress(self._free.pop(), source, start, wanted)

    def grow(self, sequence: Sequence, tokens: int) -> bool:
        return True

    def advance(self, sequence: Sequence) -> int:
        """Writes `sequence.recurrence`, so it has to be called for every chunk."""
        progress, settled = self._running[sequence], sequence.settled
        saves = [
            (self._new_snapshot(digest, is_fallback), end - progress.position)
            for end, is_fallback in sorted(progress.wanted.items())
            if progress.position < end <= settled
            and not self._has(digest := _hash_at(sequence, end))
        ]
        end = settled - settled % PAGE_TOKENS
        if self._follows_reply(sequence, end) and not self._has(digest := _hash_at(sequence, end)):
            if progress.latest in self._snapshots:
                self._free.append(self._snapshots.pop(progress.latest))
            saves.append((self._new_snapshot(digest, False), end - progress.position))
            progress.latest = digest
        saves.append((progress.slot, settled - progress.position))
        saves += [(NO_SLOT, 0)] * (MOST_SAVES - len(saves))
        sequence.recurrence = (progress.source, progress.position, *chain(*saves))
        progress.source, progress.position = progress.slot, settled
        return 0

    def release(self, sequence: Sequence) -> None:
        self._free.append(self._running.pop(sequence).slot)

    def _follows_reply(self, sequence: Sequence, end: int) -> bool:
        """Whether to move the reply's snapshot here. In a crowd those would push out all others."""
        progress = self._running[sequence]
        is_new = end > max(progress.position, *progress.wanted)
        return is_new and 2 * len(self._running) <= self._most_snapshots

    def _has(self, digest: bytes) -> bool:
        return digest in self._snapshots or digest in self._fallbacks

    def _use(self, digest: bytes) -> int:
        table = self._fallbacks if digest in self._fallbacks else self._snapshots
        self._snapshots[digest] = table.pop(digest)
        return self._snapshots[digest]

    def _new_snapshot(self, digest: bytes, is_fallback: bool) -> int:
        snapshots, fallbacks = self._snapshots, self._fallbacks
        if len(snapshots) + len(fallbacks) >= self._most_snapshots:
            # Fallbacks, which may never be used, can claim only a third of a full store.
            has_many = 3 * len(fallbacks) >= self._most_snapshots
            self._free.append((fallbacks if has_many else snapshots).popitem(last=False)[1])
        slot = (fallbacks if is_fallback else snapshots)[digest] = self._free.pop()
        return slot


def _hash_at(sequence: Sequence, end: int) -> bytes:
    return sequence.page_hash(end // PAGE_TOKENS - 1)
