"""Who owns which KV page, and which prefixes the pages still hold."""

import hashlib
from array import array
from collections import OrderedDict

from pipit_model.kernels.definitions import PAGE_TOKENS, pages_for
from pipit_server.engine.decoder.sequence import Sequence


class PagePool:
    """Each page is in exactly one state: held by sequences, evictable, or free.

    An evictable page has no holder, but keeps a prefix that a later request may want. A page's
    hash covers its tokens and all before them, so equal hashes mean equal keys and values.
    """

    def __init__(self, size: int, most_evictable: int | None = None) -> None:
        self.size = size
        self._most_evictable = size if most_evictable is None else most_evictable
        self._holders = [0] * size
        # A stack, so that memory which was never needed is never touched.
        self._free = list(reversed(range(size)))
        self._evictable: OrderedDict[int, None] = OrderedDict()  # least recently used first
        self._page_by_hash: dict[bytes, int] = {}
        self._hash_by_page: dict[int, bytes] = {}

    @property
    def available(self) -> int:
        return len(self._free) + len(self._evictable)

    def admit(self, sequence: Sequence, spare: int) -> bool:
        """Give it pages for all its tokens, cached ones first, if `spare` pages then remain."""
        cached = []
        # The token before the first draw must be fed, because logits are not cached.
        for index in range((sequence.next_draw - 1) // PAGE_TOKENS):
            page = self._page_by_hash.get(self._hash(sequence, index))
            if page is None:
                break
            cached.append(page)
        shared = sum(self._holders[page] > 0 for page in cached)
        if pages_for(len(sequence.tokens)) - shared + spare > self.available:
            return False
        for page in cached:
            self._evictable.pop(page, None)
            self._holders[page] += 1
        sequence.pages, sequence.published_pages = cached, len(cached)
        sequence.computed = len(cached) * PAGE_TOKENS
        return self.grow(sequence, len(sequence.tokens))

    def grow(self, sequence: Sequence, tokens: int) -> bool:
        """Make room for this many tokens in all, or change nothing."""
        needed = pages_for(tokens) - len(sequence.pages)
        if needed > self.available:
            return False
        for _ in range(needed):
            page = self._free.pop() if self._free else self._evict()
            self._holders[page] = 1
            sequence.pages.append(page)
        return True

    def publish(self, sequence: Sequence) -> None:
        """Offer its full pages of accepted tokens to other sequences.

        This may happen as soon as a step is planned: each layer stores the whole batch's keys
        before any query reads them. So requests that arrive together compute a prefix once.
        """
        full = min(sequence.computed, len(sequence.tokens)) // PAGE_TOKENS
        while (index := sequence.published_pages) < full:
            digest, page = self._hash(sequence, index), sequence.pages[index]
            if self._page_by_hash.setdefault(digest, page) == page:
                self._hash_by_page[page] = digest
            sequence.published_pages += 1

    def release(self, sequence: Sequence) -> None:
        self.publish(sequence)
        # From the end, so that a prefix outlives its continuations.
        for page in reversed(sequence.pages):
            self._holders[page] -= 1
            if self._holders[page] > 0:
                continue
            if page in self._hash_by_page:
                self._evictable[page] = None
            else:
                self._free.append(page)
        while len(self._evictable) > self._most_evictable:
            self._free.append(self._evict())
        sequence.pages, sequence.computed, sequence.published_pages = [], 0, 0

    def audit(self, running: list[Sequence]) -> None:
        """Raise unless the pages add up, given that these are all the holders."""
        holders = [0] * self.size
        for sequence in running:
            for page in sequence.pages:
                holders[page] += 1
        held = [page for page, count in enumerate(holders) if count]
        checks = {
            "a count of holders is wrong": holders == self._holders,
            "a page is lost, or in two states": sorted([*held, *self._free, *self._evictable])
            == list(range(self.size)),
            "the two hash tables differ": self._page_by_hash
            == {digest: page for page, digest in self._hash_by_page.items()},
            "a free page has a hash": self._hash_by_page.keys().isdisjoint(self._free),
            "an evictable page has no hash": self._hash_by_page.keys() >= self._evictable.keys(),
        }
        if faults := [fault for fault, holds in checks.items() if not holds]:
            raise RuntimeError(f"the KV pool is corrupt: {'; '.join(faults)}")

    def _evict(self) -> int:
        page, _ = self._evictable.popitem(last=False)
        del self._page_by_hash[self._hash_by_page.pop(page)]
        return page

    def _hash(self, sequence: Sequence, index: int) -> bytes:
        hashes = sequence.page_hashes
        while len(hashes) <= index:
            start = len(hashes) * PAGE_TOKENS
            before = hashes[-1] if hashes else sequence.salt
            tokens = array("i", sequence.tokens[start : start + PAGE_TOKENS]).tobytes()
            hashes.append(hashlib.sha256(before + tokens).digest())
        return hashes[index]
