"""Ollama's request bodies, translated into the native requests."""

import json
import math
import re
from collections.abc import Iterator
from typing import Annotated, Any, Literal

from pydantic import Field, Tag

from pipit_model.kernels.sampling import MAX_LOGPROBS
from pipit_server.errors import InvalidRequest
from pipit_server.rest.dialects.foreign import Fields, ForeignBody, Tools, known_fields, pick
from pipit_server.service.generate.chat_schema import MAX_TOOLS, ChatTurn
from pipit_server.service.generate.schema import MAX_MESSAGES, GenerateRequest
from pipit_server.validation import Text, by_json_type

_SECONDS = {"ns": 1e-9, "us": 1e-6, "µs": 1e-6, "ms": 1e-3, "s": 1, "m": 60, "h": 3600, "": 1}
_SPAN = rf"([0-9]+(?:\.[0-9]+)?)({'|'.join(_SECONDS)})"
_Duration = Annotated[
    Annotated[str, Field(max_length=64, pattern=f"^-?({_SPAN})+$"), Tag("<str>")]
    | Annotated[float, Tag("<int>")]
    | Annotated[float, Tag("<float>")],
    by_json_type('seconds, or a duration such as "5m"'),
]
_YEAR = 365 * 24 * 3600
_SAME_OPTIONS = "temperature", "top_k", "top_p", "min_p", "presence_penalty", "frequency_penalty"
_NAMES = {name: f"options.{name}" for name in (*_SAME_OPTIONS, "stop", "seed")} | {
    "max_tokens": "options.num_predict",
    "repetition_penalty": "options.repeat_penalty",
    "json_schema": "format",
}


class ModelBody(ForeignBody):
    model: Text = ""
    keep_alive: _Duration | None = None

    @property
    def idle_seconds(self) -> float | None:
        if isinstance(seconds := self.keep_alive, str):
            length = sum(float(n) * _SECONDS[unit] for n, unit in re.findall(_SPAN, seconds))
            seconds = -length if seconds.startswith("-") else length
        return seconds if seconds is None or 0 <= seconds < _YEAR else math.inf


class _Options(ForeignBody):
    """Those for loading a model, such as `num_ctx`, are ignored, so that none causes a reload."""

    unsupported = {"mirostat": (0,), "typical_p": (1,), "tfs_z": (1,), "repeat_last_n": (-1, 64)}

    num_predict: int = -1
    seed: int = -1
    repeat_penalty: Any = None


class TextBody(ModelBody):
    stream: bool = True
    format: Any = None
    think: Literal[True, False, "low", "medium", "high", "max"] | None = None
    options: _Options = _Options()
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=MAX_LOGPROBS)

    def _request(self, body: Fields, fields: Fields, begun: str = "") -> GenerateRequest:
        options = self.options
        fields |= pick(body.get("options") or {}, *_SAME_OPTIONS, "stop") | {
            "max_tokens": options.num_predict if options.num_predict > 0 else None,
            "seed": options.seed if options.seed >= 0 else None,
            "repetition_penalty": options.repeat_penalty,
            "logprobs": self.top_logprobs if self.logprobs else None,
        }
        if self.format not in (None, ""):
            fields["json_schema"] = {"type": "object"} if self.format == "json" else self.format
        if self.think is not None:
            fields["chat_template_kwargs"] = {"enable_thinking": bool(self.think)}
        return GenerateRequest.translated(
            fields, _NAMES, begun=begun, default_max_tokens=None, stops_at_context=True
        )


class GenerateBody(TextBody):
    unsupported = {"images": ([],), "template": ("",), "context": ([],)}

    prompt: Text = ""
    suffix: Text = ""
    system: Text = ""
    raw: bool = False

    def translate(self, body: Fields, can_chat: bool) -> GenerateRequest:
        if can_chat and not (self.raw or self.suffix):
            system = [{"role": "system", "content": self.system}] if self.system else []
            messages = [*system, {"role": "user", "content": self.prompt}]
            return self._request(body, {"messages": messages})
        if self.system:
            message = "`system` needs a model with a chat template, and neither `raw` nor `suffix`"
            raise InvalidRequest(message, "system")
        return self._request(body, {"prompt": self.prompt, "suffix": self.suffix or None})


class _Called(ForeignBody):
    name: str
    arguments: Fields = {}


class _Call(ForeignBody):
    id: str = ""
    function: _Called


class _Message(ForeignBody):
    unsupported = {"images": ([],)}

    role: str
    content: Any = ""
    thinking: Any = None
    tool_calls: list[_Call] = Field([], max_length=MAX_TOOLS, fail_fast=True)
    tool_call_id: str | None = None
    tool_name: str | None = None


class ChatBody(TextBody):
    messages: list[_Message] = Field([], max_length=MAX_MESSAGES, fail_fast=True)
    tools: Tools = []

    def translate(self, body: Fields) -> GenerateRequest:
        """If the last turn is the assistant's, the model continues it."""
        turns, begun = list(self._turns()), ""
        if turns[1:] and turns[-1]["role"] == "assistant" and not turns[-1]["tool_calls"]:
            begun = ChatTurn.parse(turns.pop()).content
        tools = [known_fields(tool, "description", "parameters") for tool in self.tools]
        for tool in tools:
            _list_the_types(tool)
        return self._request(body, {"messages": turns, "tools": tools}, begun)

    def _turns(self) -> Iterator[Fields]:
        """A result is for the call with its id, or else with its name, or else for the next one."""
        unanswered: dict[str, _Call] = {}
        for message in self.messages:
            turn = {"role": message.role.lower(), "content": message.content}
            calls = {str(number): call for number, call in enumerate(message.tool_calls)}
            if turn["role"] == "tool" and unanswered:
                by_id = [n for n, call in unanswered.items() if call.id == message.tool_call_id]
                by_name = [n for n, x in unanswered.items() if x.function.name == message.tool_name]
                turn["tool_call_id"] = answered = (by_id or by_name or [*unanswered])[0]
                del unanswered[answered]
            unanswered = calls or unanswered
            past = [_past_call(number, call.function) for number, call in calls.items()]
            yield turn | {"reasoning": message.thinking, "tool_calls": past}


def _list_the_types(tool: Fields) -> None:
    """Ollama's Python package writes the type of a parameter `int | str` as "integer, string"."""
    match tool:
        case {"function": {"parameters": {"properties": dict(properties)}}}:
            for schema in properties.values():
                match schema:
                    case {"type": str(kinds)} if ", " in kinds:
                        schema["type"] = kinds.split(", ")


def _past_call(call_id: str, called: _Called) -> Fields:
    function = {"name": called.name, "arguments": json.dumps(called.arguments)}
    return {"id": call_id, "function": function}
