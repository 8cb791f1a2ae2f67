"""A reply as blocks of reasoning, text and calls, as Anthropic's and the Responses API send it."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol

from pipit_server.rest.dialects.foreign import Fields
from pipit_server.rest.http_call import HttpCall
from pipit_server.service.generate.deltas import Finished, ReplyDelta
from pipit_server.service.generate.native import choose_decoder
from pipit_server.service.generate.schema import GenerateRequest
from pipit_server.service.service import Service


@dataclass
class ReplyBlock:
    index: int
    kind: Literal["reasoning", "text", "call"]
    call_id: str | None = None
    name: str | None = None
    pieces: list[str] = field(default_factory=list)
    is_cut: bool = False  # by the limit on tokens

    @property
    def text(self) -> str:
        return "".join(self.pieces)


class BlockWriter(Protocol):
    """`whole` gives an unstreamed reply, and the other methods give a stream's events."""

    def begin(self, prompt_tokens: int) -> Iterator[Fields]: ...
    def open(self, block: ReplyBlock) -> Iterator[Fields]: ...
    def grow(self, block: ReplyBlock, text: str) -> Iterator[Fields]: ...
    def close(self, block: ReplyBlock) -> Iterator[Fields]: ...
    def end(self, blocks: list[ReplyBlock], finished: Finished) -> Iterator[Fields]: ...
    def whole(self, blocks: list[ReplyBlock], finished: Finished) -> Fields: ...


async def answer(
    service: Service,
    call: HttpCall,
    request: GenerateRequest,
    writer_for: Callable[[str], BlockWriter],
) -> Any:
    """`writer_for` is given the name of the model that answers."""
    call.timeout = request.timeout
    model = choose_decoder(service, call, request.model, True)
    replies, writer = await model.generate(call, request), writer_for(model.name)
    blocks: list[ReplyBlock] = []
    if request.stream:
        call.names_events = True
        return (sent async for delta in replies.stream() for sent in _follow(delta, blocks, writer))
    [delta] = await replies.wait()
    list(_follow(delta, blocks, writer))
    assert delta.finished
    return writer.whole(blocks, delta.finished)


def _follow(delta: ReplyDelta, blocks: list[ReplyBlock], writer: BlockWriter) -> Iterator[Fields]:
    """Adds the delta to `blocks`, and gives the events that say so."""

    def add(text: str, kind: Any, *identity: str | None) -> Iterator[Fields]:
        if any(identity) or not blocks or blocks[-1].kind != kind:
            yield from writer.close(blocks[-1]) if blocks else ()
            blocks.append(ReplyBlock(len(blocks), kind, *identity))  # type: ignore[arg-type]
            yield from writer.open(blocks[-1])
        if text:
            blocks[-1].pieces.append(text)
            yield from writer.grow(blocks[-1], text)

    if delta.began:
        yield from writer.begin(len(delta.began.prompt_ids))
    if delta.reasoning:
        yield from add(delta.reasoning, "reasoning")
    if delta.text or (delta.finished and not (blocks or delta.calls)):
        yield from add(delta.text, "text")
    for tool_call in delta.calls:
        yield from add(tool_call.arguments, "call", tool_call.id, tool_call.name)
    if delta.finished:
        blocks[-1].is_cut = delta.finished.cause == "length"
        yield from writer.close(blocks[-1])
        yield from writer.end(blocks, delta.finished)
