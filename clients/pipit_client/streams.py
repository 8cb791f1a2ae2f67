"""A reply that is read as it grows."""

from collections.abc import AsyncGenerator, AsyncIterator, Generator, Iterator
from contextlib import AbstractAsyncContextManager, AbstractContextManager
from dataclasses import replace
from itertools import groupby

from pipit_client.errors import ConnectionFailed, PipitError
from pipit_client.results import Completion, Delta, Fields, ToolCall, read_completion, read_delta

STREAMING = "GenerateStream"  # the only operation that has more than one reply
Replies = Generator[Fields, None, None]
AsyncReplies = AsyncGenerator[Fields, None]


class _Collector:
    def __init__(self) -> None:
        self._deltas: list[Delta] = []
        self._last: Fields | None = None
        self._is_closed = False

    def _note(self, event: Fields | None) -> Delta | None:
        """Records an event and gives its delta. None stands for the end of the stream."""
        if event is None:
            if self._last is None and not self._is_closed:
                raise ConnectionFailed("the stream ended before the reply was finished")
            return None
        self._deltas.append(read_delta(event))
        if event.get("finish_reason"):
            self._last = event
        return self._deltas[-1]

    def _joined(self) -> Completion:
        if self._last is None:
            raise PipitError("the stream was closed before the reply was finished")
        whole = Delta(
            "".join(delta.text for delta in self._deltas),
            [token for delta in self._deltas for token in delta.token_ids],
            [entry for delta in self._deltas for entry in delta.logprobs],
            "".join(delta.reasoning for delta in self._deltas),
            list(self._joined_calls()),
        )
        return read_completion(self._last, whole)

    def _joined_calls(self) -> Iterator[ToolCall]:
        pieces = (piece for delta in self._deltas for piece in delta.tool_calls)
        for _, group in groupby(pieces, lambda piece: piece.index):
            parts = list(group)
            yield replace(parts[0], arguments="".join(part.arguments for part in parts))


class Stream(_Collector, Iterator[Delta], AbstractContextManager["Stream"]):
    """Yields deltas. The first read sends the request, and closing cancels it on the server."""

    def __init__(self, events: Replies) -> None:
        super().__init__()
        self._events = events

    def __next__(self) -> Delta:
        if (delta := self._note(next(self._events, None))) is None:
            raise StopIteration
        return delta

    def result(self) -> Completion:
        """Reads what is left, and gives the whole reply."""
        for _ in self:
            pass
        return self._joined()

    def close(self) -> None:
        self._is_closed = True
        self._events.close()

    def __exit__(self, *exception: object) -> None:
        self.close()


class AsyncStream(_Collector, AsyncIterator[Delta], AbstractAsyncContextManager["AsyncStream"]):
    """Yields deltas. The first read sends the request, and closing cancels it on the server."""

    def __init__(self, events: AsyncReplies) -> None:
        super().__init__()
        self._events = events

    async def __anext__(self) -> Delta:
        if (delta := self._note(await anext(self._events, None))) is None:
            raise StopAsyncIteration
        return delta

    async def result(self) -> Completion:
        """Reads what is left, and gives the whole reply."""
        async for _ in self:
            pass
        return self._joined()

    async def close(self) -> None:
        self._is_closed = True
        await self._events.aclose()

    async def __aexit__(self, *exception: object) -> None:
        await self.close()
