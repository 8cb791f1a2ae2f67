"""The replies of one call, to be read as a stream or all at once."""

import asyncio
from collections import deque
from collections.abc import AsyncIterator, Callable

from pipit_server.service.errors import ServiceError
from pipit_server.service.generation import Delta, Generation


class Job:
    """If one reply fails, they all do."""

    def __init__(
        self, submit: Callable[[Generation], None], retire: Callable[[Generation], None]
    ) -> None:
        """`retire` is called once for each reply, as soon as it needs the engine no more."""
        self.replies: list[Generation] = []
        self._submit, self._retire = submit, retire
        self._unsubmitted: deque[Generation] = deque()
        self._unfinished: dict[Generation, int] = {}  # each with its place in `replies`
        self._changed: dict[Generation, int] = {}
        self._error: ServiceError | None = None
        self._has_news, self._is_over = asyncio.Event(), asyncio.Event()

    def add(self, generation: Generation) -> None:
        self._unfinished[generation] = len(self.replies)
        self.replies.append(generation)
        self._unsubmitted.append(generation)

    def start(self, count: int) -> None:
        """Submit so many. Each that ends submits one more, so the worker never holds them all."""
        for _ in range(min(count, len(self._unsubmitted))):
            self._submit(self._unsubmitted.popleft())

    def note_change(self, generation: Generation) -> None:
        if generation not in self._unfinished:
            return
        if generation.error:
            self.fail(generation.error)
            return
        self._changed[generation] = self._unfinished[generation]
        self._has_news.set()
        if generation.summary:
            self._end(generation)
            try:
                self.start(1)
            except ServiceError as error:
                self.fail(error)

    def fail(self, error: ServiceError) -> None:
        if self._unfinished:
            self._error = error
            self.cancel()

    def cancel(self) -> None:
        for generation in list(self._unfinished):
            self._end(generation)

    async def deltas(self) -> AsyncIterator[Delta]:
        """A slow reader gets fewer and longer deltas, so nothing piles up and nothing is lost."""
        while self._unfinished or self._changed:
            if not self._changed:
                self._has_news.clear()
                await self._has_news.wait()
            changed, self._changed = self._changed, {}
            for delta in [generation.take(place) for generation, place in changed.items()]:
                yield delta
        if self._error:
            raise self._error

    async def results(self) -> list[Delta]:
        """One delta for each reply, in order, that holds all of it."""
        await self._is_over.wait()
        if self._error:
            raise self._error
        return [generation.take(place) for place, generation in enumerate(self.replies)]

    def _end(self, generation: Generation) -> None:
        del self._unfinished[generation]
        self._retire(generation)
        if not self._unfinished:
            self._has_news.set()
            self._is_over.set()
