"""All that the layers remember about running sequences, behind one interface for the scheduler."""

from typing import Protocol

from pipit_server.engine.decoder.pages import PagePool
from pipit_server.engine.decoder.recurrent import RecurrentStore
from pipit_server.engine.decoder.sequence import Sequence
from pipit_server.engine.decoder.window_pages import WindowPagePool
from pipit_server.engine.limits import EngineLimits


class Store(Protocol):
    """The bookkeeping for one kind of state. The runner holds the tensors."""

    most_guesses: int  # how many unconfirmed tokens a sequence can roll back

    def resume_point(self, sequence: Sequence, limit: int) -> int:
        """The longest prefix of at most `limit` tokens, in whole pages, that it can go on from."""

    def has_room(self, sequence: Sequence, start: int, spare: int) -> bool:
        """Whether the sequence fits, with room left for `spare` others to grow."""

    def attach(self, sequence: Sequence, start: int) -> None:
        """Give a waiting sequence the state of its first `start` tokens, and room to go on."""

    def grow(self, sequence: Sequence, tokens: int) -> bool:
        """Make room for this many tokens in all, or change nothing and return False."""

    def advance(self, sequence: Sequence) -> int:
        """Note a planned chunk that ends at `sequence.computed`.

        Returns the length up to which the sequence can be fed without another call.
        """

    def release(self, sequence: Sequence) -> None:
        """Take its state back, and keep what a later request may resume from."""


class StatePool:
    """A model's stores as one. A layer that reads another layer's pages needs no store."""

    def __init__(self, limits: EngineLimits) -> None:
        self.pages = PagePool(limits.pages, limits.idle_pages)
        self._caches: list[PagePool | WindowPagePool] = [self.pages]
        if limits.window:
            self._caches.append(WindowPagePool(limits.window, limits.step_tokens))
        self._stores: list[Store] = [*self._caches]
        if limits.snapshots:
            self._stores.append(RecurrentStore(limits.max_running, limits.snapshots))
        self.most_guesses = min(store.most_guesses for store in self._stores)

    @property
    def kv_usage(self) -> float:
        """The share of pages that sequences hold, in the fuller pool."""
        return max(1 - cache.available / cache.size for cache in self._caches)

    def admit(self, sequence: Sequence, spare: int) -> bool:
        """Resume it from the longest prefix that every store has, if all have room for it."""
        # The token before the first draw must be fed, because logits are not cached.
        sequence.seen_before = limit = self.pages.resume_point(sequence, sequence.next_draw - 1)
        while (start := min(s.resume_point(sequence, limit) for s in self._stores)) < limit:
            limit = start
        if not all(store.has_room(sequence, start, spare) for store in self._stores):
            return False
        sequence.computed = start
        for store in self._stores:
            store.attach(sequence, start)
        return True

    def grow(self, sequence: Sequence, tokens: int) -> bool:
        return all(store.grow(sequence, tokens) for store in self._stores)

    def advance(self, sequence: Sequence) -> int:
        return min(store.advance(sequence) for store in self._stores)

    def release(self, sequence: Sequence) -> None:
        for store in self._stores:
            store.release(sequence)
        sequence.computed = 0
