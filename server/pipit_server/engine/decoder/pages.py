"""The store of KV pages: who holds each, and which prefixes the others still cache."""

import sys
from collections import OrderedDict
from collections.abc import Iterable

from pipit_model.kernels.definitions import PAGE_TOKENS, pages_for
from pipit_server.engine.decoder.sequence import Sequence
from pipit_server.engine.limits import EngineLimits, WindowLimits


class PagePool:
    """Each page is in exactly one state: held by sequences, evictable, or free.

    An evictable page has no holder, but keeps a prefix that a later request may want. A page's
    hash covers its tokens and all before them, so equal hashes mean equal keys and values.

    Under a sliding `window`, a sequence holds only the pages that its next tokens can see. Those
    that it has passed become evictable, so for a while a later request can still resume in the
    middle of it, such as after a shared system prompt.
    """

    most_guesses = sys.maxsize  # the keys of a wrong guess are simply overwritten

    def __init__(self, limits: EngineLimits, window: WindowLimits | None = None) -> None:
        self._window, self._step_tokens = window, limits.step_tokens
        self.size = size = (window or limits).pages
        self._most_evictable = (window or limits).idle_pages or size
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

    def resume_point(self, sequence: Sequence, limit: int) -> int:
        """The longest prefix of at most `limit` tokens, in whole pages, that it can go on from."""
        end = index = limit // PAGE_TOKENS
        while (index := index - 1) >= self._first_seen(end * PAGE_TOKENS):
            if sequence.page_hash(index) not in self._page_by_hash:
                end = index
        return end * PAGE_TOKENS

    def has_room(self, sequence: Sequence, start: int, spare: int) -> bool:
        """For the most that it holds while it reads its prompt, and for `spare` others to grow."""
        most = pages_for(len(sequence.tokens)) - self._first_seen(start)
        most = min(most, self._window.sequence_pages) if self._window else most
        shared = sum(self._holders[page] > 0 for page in self._cached(sequence, start))
        return most - shared + spare <= self.available

    def attach(self, sequence: Sequence, start: int) -> None:
        """Gives a waiting sequence the state of its first `start` tokens, and room to go on."""
        for page in self._cached(sequence, start):
            self._evictable.pop(page, None)
            self._holders[page] += 1
            self._table(sequence)[0].append(page)
        self._published[sequence], length = start // PAGE_TOKENS, len(sequence.tokens)
        if self._window:
            sequence.passed_pages = self._first_seen(start)
            length = min(length, start + self._step_tokens)
        self.grow(sequence, length)

    def grow(self, sequence: Sequence, tokens: int) -> bool:
        """Makes room for this many tokens in all, or adds no page and returns False.

        In either case it first gives up the pages that the window has left. It is called before
        a chunk is planned, and no sequence rolls back past a chunk's start.
        """
        pages, first = self._table(sequence)
        if self._window and (passed := self._first_seen(sequence.settled) - first) > 0:
            self.advance(sequence)
            self._let_go(pages[:passed])
            del pages[:passed]
            sequence.passed_pages = first = first + passed
        if (missing := pages_for(tokens) - first - len(pages)) > self.available:
            return False
        for _ in range(missing):
            page = self._free.pop() if self._free else self._evict()
            self._holders[page] = 1
            pages.append(page)
        return True

    def advance(self, sequence: Sequence) -> int:
        """Notes a planned chunk. Returns the length up to which it can be fed without another call.

        Full pages of accepted tokens are offered to others at once: each layer stores the whole
        batch's keys before any query reads them. So requests that arrive together share a prefix.
        """
        pages, first = self._table(sequence)
        while (index := self._published[sequence]) < sequence.settled // PAGE_TOKENS:
            self._publish(pages[index - first], sequence.page_hash(index))
            self._published[sequence] += 1
        return (first + len(pages)) * PAGE_TOKENS

    def release(self, sequence: Sequence) -> None:
        """Takes its state back, and keeps what a later request may resume from."""
        self.advance(sequence)
        pages, _ = self._table(sequence)
        self._let_go(reversed(pages))  # so that a prefix outlives its continuations
        pages.clear()
        del self._published[sequence]

    def _table(self, sequence: Sequence) -> tuple[list[int], int]:
        """Its pages in this pool, and the index of the first of them."""
        if self._window:
            return sequence.window_pages, sequence.passed_pages
        return sequence.pages, 0

    def _first_seen(self, position: int) -> int:
        """The index of the oldest page that the token at this position attends to."""
        return max(position + 1 - self._window.tokens, 0) // PAGE_TOKENS if self._window else 0

    def _cached(self, sequence: Sequence, start: int) -> list[int]:
        indices = range(self._first_seen(start), start // PAGE_TOKENS)
        return [self._page_by_hash[sequence.page_hash(index)] for index in indices]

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
