"""The store of KV pages: who holds each, and which prefixes the others still cache."""

import sys
from collections import OrderedDict
from collections.abc import Iterable
from itertools import takewhile

from pipit_model.kernels.definitions import PAGE_TOKENS, pages_for
from pipit_server.engine.decoder.sequence import Sequence


class PageCache:
    """Each page is in exactly one state: held by sequences, evictable, or free.

    An evictable page has no holder, but keeps a prefix that a later request may want. A page's
    hash covers its tokens and all before them, so equal hashes mean equal keys and values.
    """

    most_guesses = sys.maxsize  # the keys of a wrong guess are simply overwritten

    def __init__(self, size: int, most_evictable: int | None = None) -> None:
        self.size = size
        self._most_evictable = size if most_evictable is None else most_evictable
        self._holders = [0] * size
        # A stack, so that memory which was never needed is never touched.
        self._free = list(reversed(range(size)))
        self._evictable: OrderedDict[int, None] = OrderedDict()  # least recently used first
        self._page_by_hash: dict[bytes, int] = {}
        self._hash_by_page: dict[int, bytes] = {}
        self._published: dict[Sequence, int] = {}  # how many of its pages have been offered

    @property
    def available(self) -> int:
        return len(self._free) + len(self._evictable)

    def _count_held(self, pages: list[int]) -> int:
        return sum(self._holders[page] > 0 for page in pages)

    def _share(self, cached: list[int]) -> list[int]:
        for page in cached:
            self._evictable.pop(page, None)
            self._holders[page] += 1
        return cached

    def _extend(self, pages: list[int], length: int) -> bool:
        """Add new pages up to this length, or change nothing and return False."""
        if length - len(pages) > self.available:
            return False
        while len(pages) < length:
            page = self._free.pop() if self._free else self._evict()
            self._holders[page] = 1
            pages.append(page)
        return True

    def _publish_full_pages(self, sequence: Sequence, pages: list[int], first: int) -> None:
        """Offer its pages of accepted tokens to others. `pages` starts at its page `first`.

        This may happen as soon as a step is planned: each layer stores the whole batch's keys
        before any query reads them. So requests that arrive together compute a prefix once.
        """
        while (index := self._published[sequence]) < sequence.settled // PAGE_TOKENS:
            self._publish(pages[index - first], sequence.page_hash(index))
            self._published[sequence] += 1

    def _publish(self, page: int, digest: bytes) -> None:
        # A cached page is computed again if another store lacks that prefix. The new page takes
        # the idle one's place, which would otherwise be evicted before the pages that follow it.
        if (idle := self._page_by_hash.get(digest, page)) in self._evictable:
            self._evictable.move_to_end(idle, last=False)
            self._free.append(self._evict())
        if self._page_by_hash.setdefault(digest, page) == page:
            self._hash_by_page[page] = digest

    def _let_go(self, pages: Iterable[int]) -> None:
        """The first of these is the first to be evicted."""
        for page in pages:
            self._holders[page] -= 1
            if self._holders[page] > 0:
                continue
            if page in self._hash_by_page:
                self._evictable[page] = None
            else:
                self._free.append(page)
        while len(self._evictable) > self._most_evictable:
            self._free.append(self._evict())

    def _evict(self) -> int:
        page, _ = self._evictable.popitem(last=False)
        del self._page_by_hash[self._hash_by_page.pop(page)]
        return page


class PagePool(PageCache):
    """The store for layers that attend to the whole sequence."""

    def resume_point(self, sequence: Sequence, limit: int) -> int:
        return len(self._cached(sequence, limit)) * PAGE_TOKENS

    def has_room(self, sequence: Sequence, start: int, spare: int) -> bool:
        shared = self._count_held(self._cached(sequence, start))
        return pages_for(len(sequence.tokens)) - shared + spare <= self.available

    def attach(self, sequence: Sequence, start: int) -> None:
        sequence.pages = self._share(self._cached(sequence, start))
        self._published[sequence] = len(sequence.pages)
        self.grow(sequence, len(sequence.tokens))

    def grow(self, sequence: Sequence, tokens: int) -> bool:
        return self._extend(sequence.pages, pages_for(tokens))

    def advance(self, sequence: Sequence) -> int:
        self._publish_full_pages(sequence, sequence.pages, 0)
        return len(sequence.pages) * PAGE_TOKENS

    def release(self, sequence: Sequence) -> None:
        self.advance(sequence)
        self._let_go(reversed(sequence.pages))  # so that a prefix outlives its continuations
        sequence.pages = []
        del self._published[sequence]

    def _cached(self, sequence: Sequence, limit: int) -> list[int]:
        """The pages that hold the start of the sequence, up to `limit` tokens."""
        hashes = map(sequence.page_hash, range(limit // PAGE_TOKENS))
        known = takewhile(self._page_by_hash.__contains__, hashes)
        return [self._page_by_hash[digest] for digest in known]
