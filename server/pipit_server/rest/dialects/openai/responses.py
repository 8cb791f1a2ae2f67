"""OpenAI's responses, without stored state."""

import itertools
import time
from collections.abc import Iterator
from functools import partial
from typing import Any, Literal

from pydantic import Field

from pipit_server.errors import InvalidRequest
from pipit_server.rest.dialects.blocks import ReplyBlock, answer
from pipit_server.rest.dialects.foreign import (
    NOT_IMPLEMENTED_IN_OTHER_CHATS,
    Fields,
    ForeignBody,
    Tools,
    joined_text,
    native_fields,
    pick,
    switches,
)
from pipit_server.rest.dialects.openai.response_tools import Toolbox, past_call
from pipit_server.rest.dialects.openai.routes import error_format
from pipit_server.rest.http_call import HttpCall
from pipit_server.rest.openapi import example
from pipit_server.rest.routing import Dialect
from pipit_server.service.generate.deltas import Finished
from pipit_server.service.generate.schema import MAX_MESSAGES, GenerateRequest
from pipit_server.service.service import Service
from pipit_server.validation import too_long

dialect = Dialect("OpenAI", error_format)

_NAMES = {"messages": "input", "max_tokens": "max_output_tokens", "json_schema": "text.format"}
_LOGPROBS = "message.output_text.logprobs"  # nothing else that `include` names can arise here
_ONCE = {"content", "reasoning"}  # what an assistant's turn can have only one of


class _TextFormat(ForeignBody):
    type: Literal["text", "json_object", "json_schema"] = "text"
    definition: dict[str, Any] = Field({"type": "object"}, alias="schema")


class _TextSettings(ForeignBody):
    unsupported = {"verbosity": ("medium",)}

    format: _TextFormat = _TextFormat.parse({})


class _Reasoning(ForeignBody):
    unsupported = {"context": ("auto",), "mode": ("standard",), "experimental": ({},)}

    effort: str | None = None


class ResponsesBody(ForeignBody):
    unsupported = {
        **NOT_IMPLEMENTED_IN_OTHER_CHATS,
        **dict.fromkeys(("previous_response_id", "conversation", "max_tool_calls"), ()),
        **dict.fromkeys(("messages", "max_tokens"), ()),
        "context_management": ([],),
        "background": (False,),
        "truncation": ("disabled",),
    }

    input: Any
    instructions: Any = None
    tools: Tools = []
    tool_choice: Any = "auto"
    parallel_tool_calls: bool = True
    max_output_tokens: Any = None
    text: _TextSettings = _TextSettings.parse({})
    reasoning: _Reasoning = _Reasoning.parse({})
    include: list[str] = Field([], max_length=64, fail_fast=True)

    def translate(self, body: Fields, toolbox: Toolbox) -> GenerateRequest:
        if _LOGPROBS in self.include:
            message = f"Pipit does not implement `include` of {_LOGPROBS}"
            raise InvalidRequest(f"{message}; /v1/chat/completions gives logprobs", "include")
        system = [{"role": "system", "content": self.instructions}] if self.instructions else []
        fields = native_fields(body, "chat_template_kwargs", "parallel_tool_calls") | {
            "messages": system + _messages(self.input),
            "max_tokens": self.max_output_tokens,
            **toolbox.native_fields(self.tool_choice),
        }
        if self.text.format.type != "text":
            fields["json_schema"] = self.text.format.definition
        if self.reasoning.effort:
            fields |= switches(fields, thinks=self.reasoning.effort != "none")
        return GenerateRequest.translated(fields, _NAMES)


def _messages(items: Any) -> list[Fields]:
    if not isinstance(items, list):
        return [{"role": "user", "content": items}]
    if len(items) > MAX_MESSAGES:
        raise too_long("`input`", len(items), "items", MAX_MESSAGES, "input")
    messages: list[Fields] = []
    for index, item in enumerate(items):
        turn = _message(item if isinstance(item, dict) else {"type": item}, f"input[{index}]")
        last = messages[-1] if messages else {}
        # An assistant's turn comes as several items: its reasoning, its text and its calls.
        if not turn["role"] == last.get("role") == "assistant" or last.keys() & turn.keys() & _ONCE:
            messages.append(turn)
        else:
            last.setdefault("tool_calls", []).extend(turn.pop("tool_calls", ()))
            last |= turn
    return [{"content": ""} | turn if turn["role"] == "assistant" else turn for turn in messages]


def _message(item: Fields, place: str) -> Fields:
    match item.get("type") or ("item_reference" if item.keys() == {"id"} else "message"):
        case "message":
            role = "system" if item.get("role") == "developer" else item.get("role")
            return {"role": role, "content": joined_text(item.get("content"), f"{place}.content")}
        case "reasoning":
            parts = item.get("content") or item.get("summary")
            return {"role": "assistant", "reasoning": joined_text(parts, f"{place}.content")}
        case "function_call" | "custom_tool_call":
            return {"role": "assistant", "tool_calls": [past_call(item)]}
        case "function_call_output" | "custom_tool_call_output":
            content = joined_text(item.get("output"), f"{place}.output")
            return {"role": "tool", "tool_call_id": item.get("call_id"), "content": content}
        case "item_reference":
            raise InvalidRequest(
                f"`{place}` refers to a stored item, but Pipit stores none: send whole items. "
                "With Vercel's AI SDK, set providerOptions: { openai: { store: false } }",
                "input",
            )
        case other:
            raise InvalidRequest(f"Pipit does not implement `{place}`, a {other!r:.60}", "input")


class _ResponseWriter:
    def __init__(self, call_id: str, body: ResponsesBody, toolbox: Toolbox, model: str) -> None:
        self._id, self._numbers, self._toolbox = call_id, itertools.count(), toolbox
        self._envelope = {
            "id": f"resp_{call_id}",
            "object": "response",
            "created_at": int(time.time()),
            "model": model,
            "error": None,
            "incomplete_details": None,
            **pick(dict(body), "instructions", "tools", "tool_choice", "parallel_tool_calls"),
        }

    def begin(self, prompt_tokens: int) -> Iterator[Fields]:
        response: Fields = self._envelope | {"status": "in_progress", "output": [], "usage": None}
        yield from (self._event(kind, response=response) for kind in ("created", "in_progress"))

    def open(self, block: ReplyBlock) -> Iterator[Fields]:
        item = self._item(block) | {"status": "in_progress"}
        item |= {} if block.kind == "call" else {"content": []}
        yield self._event("output_item.added", output_index=block.index, item=item)
        if block.kind == "text":
            yield self._event("content_part.added", **self._place(block), part=_part(block))

    def grow(self, block: ReplyBlock, text: str) -> Iterator[Fields]:
        if not self._is_custom(block):
            yield self._text_event(block, "delta", delta=text)

    def close(self, block: ReplyBlock) -> Iterator[Fields]:
        item = self._item(block)
        if self._is_custom(block):  # its text was written as a JSON string, so it comes whole
            yield self._text_event(block, "delta", delta=item["input"])
        done = pick(item, "name", "arguments", "input") or {"text": block.text}
        yield self._text_event(block, "done", **done)
        if block.kind == "text":
            yield self._event("content_part.done", **self._place(block), part=_part(block))
        yield self._event("output_item.done", output_index=block.index, item=item)

    def end(self, blocks: list[ReplyBlock], finished: Finished) -> Iterator[Fields]:
        response = self.whole(blocks, finished)
        yield self._event(response["status"], response=response)

    def whole(self, blocks: list[ReplyBlock], finished: Finished) -> Fields:
        used, is_cut = finished.usage, finished.cause == "length"
        return self._envelope | {
            "status": "incomplete" if is_cut else "completed",
            "incomplete_details": {"reason": "max_output_tokens"} if is_cut else None,
            "output": list(map(self._item, blocks)),
            "usage": {
                "input_tokens": used.prompt_tokens,
                "output_tokens": used.completion_tokens,
                "total_tokens": used.prompt_tokens + used.completion_tokens,
                "input_tokens_details": {
                    "cached_tokens": used.cached_tokens,
                    "cache_write_tokens": 0,
                },
                "output_tokens_details": {"reasoning_tokens": finished.reasoning_tokens},
            },
        }

    def _item(self, block: ReplyBlock) -> Fields:
        item = {"id": self._item_id(block), "status": "incomplete" if block.is_cut else "completed"}
        if block.name:
            call = self._toolbox.call_item(block.name, block.text)
            return item | {"call_id": block.call_id} | call
        if block.kind == "text":
            return {"type": "message", "role": "assistant", **item, "content": [_part(block)]}
        return {"type": "reasoning", "summary": [], **item, "content": [_part(block)]}

    def _is_custom(self, block: ReplyBlock) -> bool:
        return block.name is not None and self._toolbox.takes_text(block.name)

    def _item_id(self, block: ReplyBlock) -> str:
        return f"{_ITEM_PREFIXES[block.kind]}_{self._id}{block.index}"

    def _place(self, block: ReplyBlock) -> Fields:
        place = {"item_id": self._item_id(block), "output_index": block.index}
        return place if block.kind == "call" else place | {"content_index": 0}

    def _text_event(self, block: ReplyBlock, stage: str, **fields: Any) -> Fields:
        fields |= {"logprobs": []} if block.kind == "text" else {}
        growing = "custom_tool_call_input" if self._is_custom(block) else _GROWING[block.kind]
        return self._event(f"{growing}.{stage}", **self._place(block), **fields)

    def _event(self, kind: str, **fields: Any) -> Fields:
        return {"type": f"response.{kind}", "sequence_number": next(self._numbers), **fields}


_ITEM_PREFIXES = {"reasoning": "rs", "text": "msg", "call": "fc"}
_GROWING = {"reasoning": "reasoning_text", "text": "output_text", "call": "function_call_arguments"}


def _part(block: ReplyBlock) -> Fields:
    part = {"type": _GROWING[block.kind], "text": block.text}
    return {**part, "annotations": []} if block.kind == "text" else part


@dialect.route("POST /v1/responses", "responses", example(input="Hi!", max_output_tokens=16))
async def responses(service: Service, call: HttpCall, request: ResponsesBody) -> Any:
    """OpenAI's responses. Nothing is stored, so send the whole conversation each time."""
    toolbox = await call.parse(Toolbox, request.tools)
    translated = await call.parse(request.translate, await call.json(), toolbox)
    writer_for = partial(_ResponseWriter, call.id, request, toolbox)
    return await answer(service, call, translated, writer_for)
