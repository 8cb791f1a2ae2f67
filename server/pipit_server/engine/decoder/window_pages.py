"""The store of pages for layers with a sliding window, which a sequence gives up as it goes on."""

from pipit_model.kernels.definitions import PAGE_TOKENS, pages_for
from pipit_server.engine.decoder.pages import PageCache
from pipit_server.engine.decoder.sequence import Sequence
from pipit_server.engine.limits import WindowLimits


class WindowPagePool(PageCache):
    """A sequence holds only the pages that its next tokens can see.

    Those that it has passed become evictable like any others, so for a while a later request can
    still resume in the middle of it, such as after a shared system prompt.
    """

    def __init__(self, limits: WindowLimits, step_tokens: int) -> None:
        super().__init__(limits.pages, limits.idle_pages)
        self._limits, self._step_tokens = limits, step_tokens

    def resume_point(self, sequence: Sequence, limit: int) -> int:
        """Going on from a prefix takes only the pages of its last window."""
        end = index = limit // PAGE_TOKENS
        while (index := index - 1) >= self._first_seen(end * PAGE_TOKENS):
            if sequence.page_hash(index) not in self._page_by_hash:
                end = index
        return end * PAGE_TOKENS

    def has_room(self, sequence: Sequence, start: int, spare: int) -> bool:
        """For the most that it holds at once while it reads its prompt."""
        ahead = pages_for(len(sequence.tokens)) - self._first_seen(start)
        most = min(ahead, self._limits.sequence_pages)
        return most - self._count_held(self._cached(sequence, start)) + spare <= self.available

    def attach(self, sequence: Sequence, start: int) -> None:
        sequence.window_pages = self._share(self._cached(sequence, start))
        sequence.passed_pages = self._first_seen(start)
        self._published[sequence] = start // PAGE_TOKENS
        self.grow(sequence, min(len(sequence.tokens), start + self._step_tokens))

    def grow(self, sequence: Sequence, tokens: int) -> bool:
        """Whether or not the tokens fit, it first gives up the pages that the window has left.

        It is called before a chunk is planned, and no sequence rolls back past a chunk's start.
        """
        pages = sequence.window_pages
        if (passed := self._first_seen(sequence.settled) - sequence.passed_pages) > 0:
            self.advance(sequence)
            self._let_go(pages[:passed])
            del pages[:passed]
            sequence.passed_pages += passed
        return self._extend(pages, pages_for(tokens) - sequence.passed_pages)

    def advance(self, sequence: Sequence) -> int:
        pages, passed = sequence.window_pages, sequence.passed_pages
        self._publish_full_pages(sequence, pages, passed)
        return (passed + len(pages)) * PAGE_TOKENS

    def release(self, sequence: Sequence) -> None:
        self.advance(sequence)
        self._let_go(reversed(sequence.window_pages))
        sequence.window_pages = []
        del self._published[sequence]

    def _first_seen(self, position: int) -> int:
        """The index of the oldest page that the token at this position attends to."""
        return max(position + 1 - self._limits.tokens, 0) // PAGE_TOKENS

    def _cached(self, sequence: Sequence, start: int) -> list[int]:
        indices = range(self._first_seen(start), start // PAGE_TOKENS)
        return [self._page_by_hash[sequence.page_hash(index)] for index in indices]
