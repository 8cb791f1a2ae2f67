"""Anthropic's messages."""

import json
import re
from collections.abc import Iterator
from functools import partial
from itertools import groupby
from typing import Any, Literal

from pydantic import Field
from pydantic_core import from_json

from pipit_server.errors import ContextOverflow, InvalidRequest, ServiceError
from pipit_server.piecewise.json_text import encode_json
from pipit_server.rest.dialects.blocks import ReplyBlock, answer
from pipit_server.rest.dialects.foreign import (
    NOT_IMPLEMENTED_IN_OTHER_CHATS,
    Fields,
    ForeignBody,
    Tools,
    function_tool,
    joined_text,
    native_fields,
    pick,
    switches,
)
from pipit_server.rest.http_call import HttpCall
from pipit_server.rest.openapi import CHAT, example
from pipit_server.rest.routing import Dialect
from pipit_server.service.generate.chat_schema import ChatTurn
from pipit_server.service.generate.deltas import Finished
from pipit_server.service.generate.native import choose_decoder
from pipit_server.service.generate.schema import MAX_MESSAGES, GenerateRequest, TokenizeRequest
from pipit_server.service.service import Service
from pipit_server.validation import Text

_NAMES = {"stop": "stop_sequences", "json_schema": "output_config.format"}
_ERRORS = {
    400: "invalid_request_error",
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
}
_CHOICES = {"auto": "auto", "any": "required", "none": "none"}
_STOP_REASONS = {
    "stop_token": "end_turn",
    "length": "max_tokens",
    "stop_string": "stop_sequence",
    "tool_calls": "tool_use",
}
_DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}
# Claude Code begins its system prompt with this line. It changes, which would defeat the cache.
_BILLING_LINE = re.compile(r"\Ax-anthropic-billing-header:.*\n?")


class _Turn(ForeignBody):
    role: Literal["user", "assistant", "system"]
    content: Any

    @property
    def blocks(self) -> list[Any]:
        content = self.content
        return content if isinstance(content, list) else [{"type": "text", "text": content}]


class _ToolChoice(ForeignBody):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: Any = None
    disable_parallel_tool_use: bool | None = None


class _Thinking(ForeignBody):
    type: Literal["enabled", "adaptive", "disabled", "between_tools"] = "disabled"
    budget_tokens: int | None = Field(None, ge=1)
    display: str | None = None


class _OutputFormat(ForeignBody):
    type: Literal["json_schema"]
    definition: dict[str, Any] = Field(alias="schema")


class _OutputConfig(ForeignBody):
    unsupported = {"task_budget": ()}

    format: _OutputFormat | None = None


class _Prompt(ForeignBody):
    unsupported = {
        **NOT_IMPLEMENTED_IN_OTHER_CHATS,
        **dict.fromkeys(("container", "compaction", "thread", "parallel_tool_calls"), ()),
        "mcp_servers": ([],),
        "resumption": ({"type": "disabled"},),
    }

    model: Text | None = None
    system: Any = None
    messages: list[_Turn] = Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)
    tools: Tools = []
    tool_choice: _ToolChoice = _ToolChoice.parse({})
    thinking: _Thinking = _Thinking.parse({})
    output_config: _OutputConfig = _OutputConfig.parse({})
    output_format: _OutputFormat | None = None  # the older place of `output_config.format`
    json_schema: Any = None
    chat_template_kwargs: Any = None

    def chat_fields(self) -> tuple[Fields, str]:
        """The native fields, and the prefill: a last assistant turn, which the reply continues."""
        if hosted := [t["type"] for t in self.tools if t.get("type") not in (None, "custom")]:
            raise InvalidRequest(f"`tools` may hold only your own, not {hosted[0]!r:.60}", "tools")
        system = joined_text(self.system, "system")
        system = _BILLING_LINE.sub("", system) if isinstance(system, str) else system
        messages = [{"role": "system", "content": system}] if system else []
        for role, turns in groupby(self.messages, lambda turn: turn.role):
            messages += _messages(role, [block for turn in turns for block in turn.blocks])
        last, choice = messages[-1], self.tool_choice
        only_one = choice.disable_parallel_tool_use
        is_begun = last["role"] == "assistant" and not last["tool_calls"]
        form = self.output_config.format or self.output_format
        fields = pick(dict(self), "model", "chat_template_kwargs") | {
            "messages": messages[:-1] if is_begun else messages,
            "tools": list(map(_tool, self.tools)),
            "tool_choice": _CHOICES.get(choice.type) or {"function": {"name": choice.name}},
            "parallel_tool_calls": None if only_one is None else not only_one,
            "json_schema": form.definition if form else self.json_schema,
        }
        fields |= switches(fields, thinks=self.thinking.type in ("enabled", "adaptive"))
        return fields, ChatTurn.parse(last).content if is_begun else ""


class MessagesBody(_Prompt):
    synonyms = {"stop": "stop_sequences"}

    max_tokens: int = Field(ge=0)
    stop_sequences: Any = None

    def translate(self, body: Fields) -> GenerateRequest:
        fields, begun = self.chat_fields()
        fields = native_fields(body) | fields
        fields |= {"max_tokens": self.max_tokens or None, "stop": self.stop_sequences or None}
        return GenerateRequest.translated(
            fields,
            _NAMES | ({"json_schema": "output_format"} if self.output_format else {}),
            begun=begun,
            stops_at_context=True,
            only_score=not self.max_tokens,
            reasoning_budget=self.thinking.budget_tokens,
        )


def _tool(tool: Fields) -> Fields:
    """Templates have no place for examples, so they follow the description."""
    description = tool.get("description") or ""
    if (examples := tool.get("input_examples")) and isinstance(description, str):
        shown = f"Examples of its arguments: {json.dumps(examples, ensure_ascii=False)}"
        tool = tool | {"description": f"{description}\n{shown}".lstrip()}
    return function_tool(tool, "input_schema")


def _messages(role: str, blocks: list[Any]) -> Iterator[Fields]:
    """Turns one turn's blocks into native messages. Each tool result becomes one, ahead of it."""
    texts, thoughts, calls = [], [], []
    for block in blocks:
        match role, block:
            case _, {"type": "text", "text": str(text)}:
                texts.append(text)
            case "assistant", {"type": "thinking", "thinking": str(text)}:
                thoughts.append(text)
            case "assistant", {"type": "redacted_thinking"}:
                pass
            case "assistant", {"type": "tool_use"}:
                arguments = json.dumps(block.get("input", {}), ensure_ascii=False)
                function = {"name": block.get("name"), "arguments": arguments}
                calls.append({"id": block.get("id"), "function": function})
            case "user", {"type": "tool_result", "tool_use_id": call_id}:
                result = _result_text(block.get("content") or "")
                content = f"Error: {result}" if block.get("is_error") else result
                yield {"role": "tool", "tool_call_id": call_id, "content": content}
            case _:
                kind = block.get("type") if isinstance(block, dict) else block
                message = f"`messages` has a block of type {kind!r:.60} in a turn of the {role}"
                raise InvalidRequest(
                    f"{message}, which is malformed or not implemented", "messages"
                )
    if texts or role == "assistant" or not blocks:
        parts = {"content": "\n".join(texts), "reasoning": "\n".join(thoughts), "tool_calls": calls}
        yield {"role": role, **parts}


def _result_text(content: Any) -> Any:
    """A search for tools answers with references. All the tools are on offer already."""

    def as_text(part: Any) -> Any:
        match part:
            case {"type": "tool_reference", "tool_name": str(name)}:
                return {"text": f"You can call the tool {name}."}
        return part

    parts = list(map(as_text, content)) if isinstance(content, list) else content
    return joined_text(parts, "messages[].content[].content")


class _MessageWriter:
    def __init__(self, call_id: str, body: MessagesBody, model: str) -> None:
        self._shows_thinking, self._max_tokens = body.thinking.display != "omitted", body.max_tokens
        self._envelope = {
            "id": f"msg_{call_id}",
            "type": "message",
            "role": "assistant",
            "model": model,
        }

    def begin(self, prompt_tokens: int) -> Iterator[Fields]:
        usage = {"input_tokens": prompt_tokens, "output_tokens": 0}
        empty: Fields = {"content": [], "stop_reason": None, "stop_sequence": None, "usage": usage}
        yield {"type": "message_start", "message": self._envelope | empty}

    def open(self, block: ReplyBlock) -> Iterator[Fields]:
        shown = self._shown(block)
        yield {"type": "content_block_start", "index": block.index, "content_block": shown}

    def grow(self, block: ReplyBlock, text: str) -> Iterator[Fields]:
        if block.kind != "reasoning" or self._shows_thinking:
            kind, key = _DELTAS[block.kind]
            delta = {"type": kind, key: text}
            yield {"type": "content_block_delta", "index": block.index, "delta": delta}

    def close(self, block: ReplyBlock) -> Iterator[Fields]:
        yield {"type": "content_block_stop", "index": block.index}

    def end(self, blocks: list[ReplyBlock], finished: Finished) -> Iterator[Fields]:
        whole = self.whole(blocks, finished)
        delta = pick(whole, "stop_reason", "stop_sequence")
        yield {"type": "message_delta", "delta": delta, "usage": whole["usage"]}
        yield {"type": "message_stop"}

    def whole(self, blocks: list[ReplyBlock], finished: Finished) -> Fields:
        used, stop_reason = finished.usage, _STOP_REASONS[finished.cause]
        if stop_reason == "max_tokens" and used.completion_tokens < self._max_tokens:
            stop_reason = "model_context_window_exceeded"
        return self._envelope | {
            "content": list(map(self._shown, blocks)),
            "stop_reason": stop_reason,
            "stop_sequence": finished.stop_string,
            "usage": {
                "input_tokens": used.prompt_tokens - used.cached_tokens,
                "cache_read_input_tokens": used.cached_tokens,
                "output_tokens": used.completion_tokens,
            },
        }

    def _shown(self, block: ReplyBlock) -> Fields:
        if block.kind == "text":
            return {"type": "text", "text": block.text}
        if block.kind == "reasoning":
            thoughts = block.text if self._shows_thinking else ""
            return {"type": "thinking", "thinking": thoughts, "signature": ""}
        try:  # a call that was cut keeps its whole members, as it does in a client that streams
            arguments = from_json(block.text or "{}", allow_partial=True)
            encode_json(arguments)
        except ValueError:
            message = f"the call to {block.name} has too large a number, or is nested too deeply"
            raise InvalidRequest(message, "tools") from None
        return {"type": "tool_use", "id": block.call_id, "name": block.name, "input": arguments}


def _error(error: ServiceError) -> tuple[int, Any]:
    message = error.message
    if isinstance(error, ContextOverflow):  # agents look for these words, and then shorten it
        message = f"prompt is too long: {error.cause}"
    kind = _ERRORS.get(error.http_status, "api_error")
    return error.http_status, {"type": "error", "error": {"type": kind, "message": message}}


dialect = Dialect("Anthropic", _error, prefix="/v1/messages/")


@dialect.route("POST /v1/messages", "messages", example(messages=CHAT, max_tokens=16))
async def messages(service: Service, call: HttpCall, request: MessagesBody) -> Any:
    """Anthropic's messages, with tools and thinking."""
    translated = await call.parse(request.translate, await call.json())
    return await answer(service, call, translated, partial(_MessageWriter, call.id, request))


@dialect.route("POST /v1/messages/count_tokens", "tokenize", example(messages=CHAT))
async def count_tokens(service: Service, call: HttpCall, request: _Prompt) -> Any:
    """The length of the prompt that these messages and tools make."""
    fields, begun = await call.parse(request.chat_fields)
    translated = await call.parse(lambda: TokenizeRequest.translated(fields, _NAMES, begun=begun))
    model = choose_decoder(service, call, translated.model, True)
    return {"input_tokens": len((await model.tokenize(call, translated)).ids)}
