"""All that the layers remember about running sequences, behind one interface for the scheduler."""

from pipit_server.engine.decoder.pages import PagePool
from pipit_server.engine.decoder.recurrent import RecurrentStore
from pipit_server.engine.decoder.sequence import Sequence
from pipit_server.engine.limits import EngineLimits


class StatePool:
    """A model's stores as one. They keep the books, and the runner holds the tensors."""

    def __init__(self, limits: EngineLimits) -> None:
        self.pages = PagePool(limits)
        self._caches = [self.pages]
        if limits.window:
            self._caches.append(PagePool(limits, limits.window))
        self._stores: list[PagePool | RecurrentStore] = [*self._caches]
        if limits.snapshots:
            self._stores.append(RecurrentStore(limits.max_running, limits.snapshots))
        # How many unconfirmed tokens a sequence can roll back.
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
