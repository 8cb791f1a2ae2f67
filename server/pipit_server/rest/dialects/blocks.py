"""A reply as a row of blocks that open, grow and close, which is how two dialects show it."""

from collections.abc import AsyncIterator, Iterator
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, Protocol

from pipit_server.rest.http_call import HttpCall
from pipit_server.service.generate.events import Began, Event, Finished, Reasoning, Text, ToolCall
from pipit_server.service.generate.replies import Replies

Fields = dict[str, Any]


@dataclass
class Block:
    index: int
    kind: Literal["reasoning", "text", "call"]
    call_id: str | None = None
    name: str | None = None
    pieces: list[str] = field(default_factory=list)
    is_cut: bool = False  # by the limit on tokens

    @property
    def text(self) -> str:
        return "".join(self.pieces)


class Ending(NamedTuple):
    blocks: list[Block]
    finished: Finished


class BlockWriter(Protocol):
    """All but `whole` give a stream's events."""

    def begin(self, prompt_tokens: int) -> Iterator[Fields]: ...
    def open(self, block: Block) -> Iterator[Fields]: ...
    def grow(self, block: Block, text: str) -> Iterator[Fields]: ...
    def close(self, block: Block) -> Iterator[Fields]: ...
    def end(self, ending: Ending) -> Iterator[Fields]: ...
    def whole(self, ending: Ending) -> Fields: ...


async def answer(call: HttpCall, replies: Replies, writer: BlockWriter, *, stream: bool) -> Any:
    blocks: list[Block] = []

    async def events() -> AsyncIterator[Fields]:
        async for delta in replies.stream():
            for event in delta.events:
                for sent in _follow(event, blocks, writer):
                    yield sent

    if stream:
        call.names_events = True
        return events()
    [delta] = await replies.wait()
    for event in delta.events:
        list(_follow(event, blocks, writer))
    assert isinstance(event, Finished)
    return writer.whole(Ending(blocks, event))


def _follow(event: Event, blocks: list[Block], writer: BlockWriter) -> Iterator[Fields]:
    def add(text: str, kind: Any, *identity: str | None) -> Iterator[Fields]:
        if any(identity) or not blocks or blocks[-1].kind != kind:
            yield from writer.close(blocks[-1]) if blocks else ()
            blocks.append(Block(len(blocks), kind, *identity))  # type: ignore[arg-type]
            yield from writer.open(blocks[-1])
        if text:
            blocks[-1].pieces.append(text)
            yield from writer.grow(blocks[-1], text)

    match event:
        case Began(prompt_ids):
            yield from writer.begin(len(prompt_ids))
        case Reasoning(text):
            yield from add(text, "reasoning")
        case Text(text) if text:
            yield from add(text, "text")
        case ToolCall(_, call_id, name, arguments):
            yield from add(arguments, "call", call_id, name)
        case Finished():
            yield from () if blocks else add("", "text")
            blocks[-1].is_cut = event.cause == "length"
            yield from writer.close(blocks[-1])
            yield from writer.end(Ending(blocks, event))
