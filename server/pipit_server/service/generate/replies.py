"""The replies of one call, to be read as a stream or all at once."""

import asyncio
from collections import deque
from collections.abc import AsyncIterator

from pipit_server.errors import ServiceError
from pipit_server.service.admission.call import Call, ReplyUsage
from pipit_server.service.admission.queue import Places
from pipit_server.service.generate.deltas import ReplyDelta
from pipit_server.service.generate.generation import Generation
from pipit_server.supervisor.dispatch import Dispatch


class Replies:
    """If one fails, they all do. Whatever is unfinished when the call ends is cancelled."""

    def __init__(
        self,
        call: Call,
        generations: list[Generation],
        places: Places,
        dispatch: Dispatch,
        model: int,
    ) -> None:
        self._call, self._places, self._dispatch, self._model = call, places, dispatch, model
        self._generations, self._unsubmitted = generations, deque(generations)
        self._unfinished = {generation: place for place, generation in enumerate(generations)}
        self._changed: dict[Generation, int] = {}
        self._error: ServiceError | None = None
        self._news: asyncio.Future[None] | None = None  # while the reader waits
        call.cleanup.callback(self._cancel)

    def submit(self, count: int) -> None:
        """Sends so many to the engine. The rest follow one by one, as earlier replies finish."""
        for _ in range(min(count, len(self._unsubmitted))):
            generation = self._unsubmitted.popleft()
            generation.on_change, generation.on_next_part = self._note_change, self._send_again
            self._dispatch.submit(self._model, generation)

    def fail(self, error: ServiceError) -> None:
        if self._unfinished:
            self._error = error
            self._cancel()

    @property
    def is_over(self) -> bool:
        return not self._unfinished

    @property
    def usages(self) -> list[ReplyUsage]:
        return [reply.finished.usage for reply in self._generations if reply.finished]

    async def stream(self) -> AsyncIterator[ReplyDelta]:
        """A slow reader gets fewer and longer deltas, so nothing piles up and nothing is lost."""
        loop = asyncio.get_running_loop()
        while self._unfinished or self._changed:
            if not self._changed:
                self._news = loop.create_future()
                await self._news
            for delta in self.take():
                yield delta
        self.raise_if_failed()

    def take(self) -> list[ReplyDelta]:
        """What the replies have gained since the last call."""
        changed, self._changed = self._changed, {}
        return [generation.take(place) for generation, place in changed.items()]

    def raise_if_failed(self) -> None:
        if self._error:
            raise self._error

    async def wait(self) -> list[ReplyDelta]:
        self._changed = self._unfinished.copy()  # so that only the end is news
        if self._unfinished:
            self._news = asyncio.get_running_loop().create_future()
            await self._news
        return self.whole()

    def whole(self) -> list[ReplyDelta]:
        """One delta for each reply, in order. Call it only once all have finished."""
        self.raise_if_failed()
        return [generation.take(place) for place, generation in enumerate(self._generations)]

    def _note_change(self, generation: Generation) -> None:
        if generation.error:
            self.fail(generation.error)
            return
        if generation not in self._changed:
            self._changed[generation] = self._unfinished[generation]
            self._wake_reader()
        if generation.finished:
            self._call.replies.append(generation.finished.usage)
            self._end(generation)
            try:
                self.submit(1)
            except ServiceError as error:
                self.fail(error)

    def _send_again(self, generation: Generation) -> None:
        self._dispatch.withdraw(generation, engine_is_done=generation.engine_is_done)
        generation.id, generation.engine_is_done = self._dispatch.new_id(), False
        try:
            self._dispatch.submit(self._model, generation)
        except ServiceError as error:
            self.fail(error)

    def _cancel(self) -> None:
        for generation in list(self._unfinished):
            self._end(generation)

    def _end(self, generation: Generation) -> None:
        del self._unfinished[generation]
        # Without this cycle, its tokens are freed when the call ends and need no collection.
        generation.on_change = generation.on_next_part = lambda _: None
        self._dispatch.withdraw(generation, engine_is_done=generation.engine_is_done)
        self._places.release(1)
        if not self._unfinished:
            self._wake_reader()

    def _wake_reader(self) -> None:
        if self._news and not self._news.done():
            self._news.set_result(None)
