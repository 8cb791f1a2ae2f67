"""What the dialects of other servers have in common."""

import reprlib
from collections.abc import Callable, Mapping
from functools import cache
from typing import Annotated, Any, ClassVar, Literal

from pydantic import ConfigDict, Field, model_validator

from pipit_model.text.tools.reasoning import SWITCHES
from pipit_server.errors import InvalidRequest
from pipit_server.piecewise.json_text import read_json
from pipit_server.rest.http_call import HttpCall
from pipit_server.rest.routing import Claim
from pipit_server.service.generate.chat_schema import MAX_TOOLS
from pipit_server.service.generate.schema import grammar_source
from pipit_server.service.listing import Listing
from pipit_server.service.service import Service
from pipit_server.validation import Strict

Fields = dict[str, Any]
Tools = Annotated[list[Fields], Field(max_length=MAX_TOOLS, fail_fast=True)]  # or their calls

# Fields of /generate that OpenAI's and Anthropic's routes take too, with the same meaning.
_NATIVE_FIELDS = {
    *("model", "temperature", "top_p", "top_k", "min_p", "seed", "stop", "stop_token_ids"),
    *("presence_penalty", "frequency_penalty", "repetition_penalty", "logit_bias", "ignore_eos"),
    *("stream", "timeout", "regex", "allowed_texts", "json_schema", "suffix"),
}
# What some clients send for a field that their user has not set. Such a seed is to be drawn.
_UNSET = {"max_tokens": -1, "seed": -1, "top_p": -1, "stop": "", "suffix": ""}
# Fields that those routes refuse, unless they have these values. One that only tunes another, as
# `dry_base` tunes `dry_multiplier`, changes nothing while that one is off, and so is ignored.
Unsupported = dict[str, tuple[Any, ...]]
_OF_VLLM: Unsupported = {
    **dict.fromkeys(("best_of", "length_penalty"), (1,)),
    **dict.fromkeys(("use_beam_search", "include_stop_str_in_output", "watermarking"), (False,)),
    **dict.fromkeys(("skip_special_tokens", "include_reasoning"), (True,)),
    **dict.fromkeys(("return_token_ids", "return_tokens_as_token_ids"), (False,)),
    **dict.fromkeys(("bad_words", "logits_processors", "logprob_token_ids"), ([],)),
    **dict.fromkeys(("truncate_prompt_tokens", "allowed_token_ids", "prompt_logprobs"), ()),
    **dict.fromkeys(("prompt_embeds", "repetition_detection"), ()),
    **dict.fromkeys(("structured_outputs", "structural_tag", "guided_whitespace_pattern"), ()),
    **dict.fromkeys(("guided_json", "guided_regex", "guided_choice", "guided_grammar"), ()),
    "min_tokens": (0,),
    "return_prompt_text": (False,),
    "vllm_xargs": ({},),
}
_OF_LLAMA_CPP: Unsupported = {
    **dict.fromkeys(("typical_p", "tfs_z", "repeat_penalty", "n_cmpl"), (1,)),
    **dict.fromkeys(("mirostat", "dry_multiplier", "xtc_probability", "dynatemp_range"), (0,)),
    **dict.fromkeys(("n_probs", "n_indent"), (0,)),
    **dict.fromkeys(("top_n_sigma", "t_max_predict_ms"), (-1, 0)),
    **dict.fromkeys(("post_sampling_probs", "return_tokens"), (False,)),
    **dict.fromkeys(("lora", "response_fields", "preserved_tokens"), ([],)),
    **dict.fromkeys(("grammar", "generation_prompt"), ("",)),
    "adaptive_target": (-1,),
    "min_keep": (0, 1),
    "reasoning_format": ("auto", "deepseek"),
    "repeat_last_n": (-1, 0, 64),
    "samplers": (),
}
NOT_IMPLEMENTED: Unsupported = {
    **_OF_VLLM,
    **_OF_LLAMA_CPP,
    "truncate": (False,),
    **dict.fromkeys(("moderation", "prompts"), ()),
}
# vLLM's name for the most tokens that a model may think, and llama.cpp's two. -1 sets no limit.
THINKING_BUDGETS = "thinking_token_budget", "thinking_budget_tokens", "reasoning_budget_tokens"
NOT_IMPLEMENTED_IN_CHATS = NOT_IMPLEMENTED | {
    "add_generation_prompt": (True,),
    **dict.fromkeys(("continue_final_message", "echo"), (False,)),
    **dict.fromkeys(("add_special_tokens", "parse_special"), (False,)),
    **dict.fromkeys(("chat_template", "documents", "prompt"), ()),
}
# Only chat completions have these. The other chat routes lack them, or have other names for them.
NOT_IMPLEMENTED_IN_OTHER_CHATS: Unsupported = NOT_IMPLEMENTED_IN_CHATS | {
    **dict.fromkeys(("n_predict", "repeat_last_n", *THINKING_BUDGETS), (-1,)),
    "n": (1,),
    **dict.fromkeys(("logprobs", "top_logprobs"), (0,)),
    **dict.fromkeys(("max_new_tokens", "max_completion_tokens"), ()),
    **dict.fromkeys(("response_format", "reasoning_effort"), ()),
}
# For a field that a client sends although its user has not set it.
_ADVICE = {
    "typical_p": ". With LangChain, use HuggingFaceEndpoint(typical_p=None)",
    "context": ". Send the whole conversation to /api/chat",
}


class ForeignBody(Strict):
    """Unknown fields are ignored, but not those that would change the result."""

    model_config = ConfigDict(extra="ignore")
    # Fields that Pipit does not implement, each with the values that change nothing.
    unsupported: ClassVar[Mapping[str, tuple[Any, ...]]] = {}

    @model_validator(mode="before")
    @classmethod
    def _drop_unknown(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        known, unsupported, fields = _names_in(cls), cls.unsupported, {}
        for name, value in data.items():
            if name in unsupported and value is not None and value not in unsupported[name]:
                raise _UnsupportedError(name, value)
            if name in known:
                fields[name] = value
        return fields


@cache
def _names_in(body: type[ForeignBody]) -> set[str]:
    return {field.alias or name for name, field in body.model_fields.items()} | {*body.synonyms}


class _UnsupportedError(ValueError):
    def __init__(self, key: str, value: Any) -> None:
        self.key = key
        cause = f"Pipit does not implement `{key}`, which is {reprlib.repr(value)}"
        super().__init__(cause + _ADVICE.get(key, ""))


def has_field(name: str) -> Claim:
    """Claims the calls whose body has this field, by which a dialect is recognised."""

    async def claim(service: Service, call: HttpCall) -> bool:
        return name in await call.json()

    return claim


def named_model(service: Service, call: HttpCall, body: Fields) -> Listing | None:
    """The model that the URL or a body that is not yet validated names. This loads nothing."""
    name = given if isinstance(given := body.get("model"), str) else ""
    return service.catalogue.asked_for(call, name) if name or call.url_models else None


def pick(body: Mapping[str, Any], *names: str) -> Fields:
    """The fields that mean the same in the native API, which then validates them."""
    return {name: body[name] for name in names if name in body}


def native_fields(body: Mapping[str, Any], *others: str) -> Fields:
    """The extras of OpenAI's and Anthropic's routes, with these others, where they are set."""
    return {
        name: value
        for name, value in body.items()
        if (name in _NATIVE_FIELDS or name in others) and value != _UNSET.get(name)
    }


def joined_text(content: Any, place: str) -> Any:
    """A list of parts as one text. Anything else is left for the native request to judge."""
    if not isinstance(content, list):
        return content
    for part in content:
        if not (isinstance(part, dict) and isinstance(part.get("text"), str)):
            kind = reprlib.repr(part.get("type") if isinstance(part, dict) else part)
            message = f"`{place}` has a part of type {kind} without a text; Pipit reads only text"
            raise InvalidRequest(message, place.partition("[")[0])
    return "\n".join(part["text"] for part in content)


def known_fields(wrapper: Fields, *of_function: str) -> Fields:
    """A tool or a call, without the fields that clients add for themselves."""
    known = pick(wrapper, "type", "function")
    if isinstance(function := known.get("function"), dict):
        known["function"] = pick(function, "name", *of_function)
    return known


def function_tool(tool: Mapping[str, Any], schema_key: str) -> Fields:
    """A tool in the native form, from a dialect that does not wrap it in `function`."""
    function = pick(tool, "name", "description", "strict")
    return {"function": function | {"parameters": tool.get(schema_key)}}


def switches(fields: Mapping[str, Any], *, thinks: bool) -> Fields:
    """`chat_template_kwargs` with the switch for reasoning, unless the client has set that."""
    given = fields.get("chat_template_kwargs") or {}
    if not isinstance(given, dict) or any(name in given for name in SWITCHES):
        return {}
    return {"chat_template_kwargs": given | {"enable_thinking": thinks}}


class _Allowed(ForeignBody):
    mode: Literal["auto", "required"]
    tools: Tools


def _name_of(tool: Fields) -> str:
    function = tool.get("function", tool)
    return str(function.get("name") if isinstance(function, dict) else function)


def only_allowed(
    tools: list[Fields],
    allowed: Any,
    names_meant: Callable[[Fields], list[str]] = lambda entry: [_name_of(entry)],
) -> Fields:
    """OpenAI's `allowed_tools`, as a shorter list of tools."""
    choice = _Allowed.parse(allowed)
    names = {name for entry in choice.tools for name in names_meant(entry)}
    if unknown := names - set(map(_name_of, tools)):
        message = f"`tool_choice` allows {reprlib.repr(min(unknown))}, which is not in `tools`"
        raise InvalidRequest(message, "tool_choice")
    kept = [tool for tool in tools if _name_of(tool) in names]
    return {"tools": kept, "tool_choice": choice.mode}


def grammar_fields(kind: str, value: Any, param: str) -> Fields:
    """From TGI's `{type, value}`. A schema may come as JSON text, and wrapped with a name."""
    if kind == "regex":
        return {"regex": value}
    schema = value
    if isinstance(value, str):
        schema = read_json(grammar_source(value, param).encode(), f"`{param}.value`", param)
    if not isinstance(schema, dict):
        raise InvalidRequest(f"`{param}.value` must be a schema: an object, or its JSON", param)
    return {"json_schema": schema.get("schema", schema) if kind == "json_schema" else schema}
