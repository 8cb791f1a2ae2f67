"""OpenAI's request bodies, translated into the native request."""

from typing import Any, Literal

from pydantic import Field

from pipit_model.kernels.sampling import MAX_LOGPROBS
from pipit_server.errors import InvalidRequest
from pipit_server.rest.dialects.foreign import (
    NOT_IMPLEMENTED,
    NOT_IMPLEMENTED_IN_CHATS,
    THINKING_BUDGETS,
    ForeignBody,
    Tools,
    grammar_fields,
    joined_text,
    known_fields,
    native_fields,
    only_allowed,
    pick,
    switches,
)
from pipit_server.service.generate.schema import MAX_MESSAGES, GenerateRequest
from pipit_server.validation import or_empty

_NAMES = {"json_schema": "response_format", "prompts": "prompt"}
_FOR_CHATS = "chat_template_kwargs", "parallel_tool_calls", "tool_choice"


class _StreamOptions(ForeignBody):
    include_usage: bool = False


class _NamedSchema(ForeignBody):
    definition: dict[str, Any] = Field({}, alias="schema")


class _ResponseFormat(ForeignBody):
    """With TGI's types and its `value`, which llama.cpp calls `schema`."""

    synonyms = {"schema": "value"}

    type: Literal["text", "json_object", "json_schema", "json", "regex"]
    json_schema: _NamedSchema | None = None
    value: Any = None

    def translate(self) -> dict[str, Any]:
        if self.type == "text":
            return {}
        if self.type == "json_schema" and self.json_schema:
            return {"json_schema": self.json_schema.definition}
        if self.value is not None:
            return grammar_fields(self.type, self.value, "response_format")
        if self.type == "json_object":
            return {"json_schema": {"type": "object"}}
        missing = "json_schema" if self.type == "json_schema" else "value"
        raise InvalidRequest(f"`response_format.{missing}` is required", "response_format")


class _Common(ForeignBody):
    n: int = Field(1, ge=1, le=128)
    n_predict: int | None = Field(None, ge=-1)  # llama.cpp's `max_tokens`, where -1 sets no limit
    stream_options: _StreamOptions = _StreamOptions()
    response_format: _ResponseFormat | None = None

    @property
    def _names(self) -> dict[str, str]:
        return _NAMES if self.n_predict in (None, -1) else _NAMES | {"max_tokens": "n_predict"}

    def _native_fields(self, body: dict[str, Any], *extras: str) -> dict[str, Any]:
        fields = native_fields(body, "max_tokens", "max_new_tokens", *extras)
        if self.response_format:
            fields |= self.response_format.translate()
        if self.n_predict not in (None, -1):
            fields["max_tokens"] = self.n_predict
        if type(seed := fields.get("seed")) is int and -(2**63) <= seed < 0:
            fields["seed"] = seed + 2**63  # OpenAI's seeds are signed
        has_penalty = fields.get("presence_penalty") or fields.get("frequency_penalty")
        if has_penalty and body.get("repeat_last_n") not in (None, -1):
            message = "penalties count the whole reply, so leave out `repeat_last_n`"
            raise InvalidRequest(message, "repeat_last_n")
        return fields


class CompletionBody(_Common):
    unsupported = NOT_IMPLEMENTED | {
        "tools": ([],),
        "tool_choice": ("auto", "none"),
        "messages": (),
        **dict.fromkeys(THINKING_BUDGETS, (-1,)),
    }

    prompt: Any
    echo: bool = False

    def translate(self, body: dict[str, Any]) -> GenerateRequest:
        fields = self._native_fields(body, "logprobs", "add_special_tokens", "parse_special")
        prompt = self.prompt
        is_many = isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list)
        fields["prompts" if is_many else "prompt"] = prompt
        only_score = type(fields.get("max_tokens")) is int and fields["max_tokens"] == 0
        if only_score:
            del fields["max_tokens"]
        return GenerateRequest.translated(
            fields,
            self._names,
            copies=self.n,
            default_max_tokens=None if -1 in (self.n_predict, body.get("max_tokens")) else 16,
            score_prompt=self.echo and fields.get("logprobs") is not None,
            only_score=only_score,
        )


class _ChatMessage(ForeignBody):
    unsupported = {"function_call": (), "audio": ()}

    role: str
    content: Any = ""
    tool_calls: Tools = or_empty(list)
    tool_call_id: Any = None
    reasoning: Any = None
    reasoning_content: Any = None

    def translate(self, index: int) -> dict[str, Any]:
        role = "system" if self.role == "developer" else self.role
        turn = {"role": role, "content": joined_text(self.content, f"messages[{index}].content")}
        if reasoning := self.reasoning or self.reasoning_content:
            turn["reasoning"] = reasoning
        if calls := self.tool_calls:
            turn["tool_calls"] = [known_fields(x, "arguments") | pick(x, "id") for x in calls]
        if self.tool_call_id is not None:
            turn["tool_call_id"] = self.tool_call_id
        return turn


class ChatBody(_Common):
    unsupported = NOT_IMPLEMENTED_IN_CHATS | {
        "functions": ([],),
        "function_call": ("none", "auto"),
        "modalities": (["text"],),
        "verbosity": ("medium",),
        **dict.fromkeys(("audio", "web_search_options", "tool_prompt"), ()),
    }
    synonyms = dict.fromkeys(THINKING_BUDGETS, "thinking_token_budget")

    messages: list[_ChatMessage] = Field(max_length=MAX_MESSAGES, fail_fast=True)
    tools: Tools = or_empty(list)
    reasoning_effort: str | None = None
    thinking_token_budget: int = Field(-1, ge=-1)
    max_completion_tokens: int | None = Field(None, ge=1)
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=MAX_LOGPROBS)

    def translate(self, body: dict[str, Any]) -> GenerateRequest:
        fields = self._native_fields(body, *_FOR_CHATS)
        fields["messages"] = [m.translate(index) for index, m in enumerate(self.messages)]
        fields["tools"] = [
            known_fields(t, "description", "parameters", "strict") for t in self.tools
        ]
        choice = fields.get("tool_choice")
        if isinstance(choice, dict) and choice.get("type") == "allowed_tools":
            fields |= only_allowed(fields["tools"], choice.get("allowed_tools"))
        effort, budget = self.reasoning_effort, self.thinking_token_budget
        # Some clients put it among the template's switches, which may only be true or false.
        if isinstance(given := fields.get("chat_template_kwargs"), dict):
            fields["chat_template_kwargs"] = others = dict(given)
            effort = others.pop("reasoning_effort", None) or effort
        if effort or budget == 0:
            fields |= switches(fields, thinks=effort != "none" and budget != 0)
        if self.max_completion_tokens:
            fields["max_tokens"] = self.max_completion_tokens
        if self.logprobs:
            fields["logprobs"] = self.top_logprobs
        elif self.top_logprobs:
            raise InvalidRequest("`top_logprobs` needs `logprobs` to be true", "top_logprobs")
        return GenerateRequest.translated(
            fields,
            self._names,
            copies=self.n,
            reasoning_budget=None if budget < 0 else max(budget, 1),
        )
