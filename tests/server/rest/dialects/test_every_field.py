"""Each field that a real client or Pipit declares changes the reply, or is refused by name.

A new field fails here until it has a trial, or is listed as one that cannot change a reply.
"""

import dataclasses
import inspect
import json
import re
from functools import reduce
from typing import NamedTuple, get_args

import cohere
import ollama
import pytest
from anthropic.types.beta import (
    BetaOutputConfigParam,
    BetaThinkingConfigEnabledParam,
    message_create_params,
)
from huggingface_hub import ChatCompletionInput, TextGenerationInputGenerateParameters
from ollama import _types as ollama_types
from openai.types import CompletionCreateParams, EmbeddingCreateParams
from openai.types.chat import completion_create_params
from openai.types.responses import ResponseTextConfigParam, response_create_params
from openai.types.shared_params import Reasoning

from pipit_server.rest.dialects import anthropic, tei, tgi
from pipit_server.rest.dialects.openai import embeddings, requests, responses
from pipit_server.service.generate.schema import GenerateRequest
from pipit_server.validation import Strict
from tests.support.tool_models import EOS, WEATHER

ASK = [{"role": "user", "content": "Is it raining?"}]
SCHEMA = {"type": "object", "properties": {"a": {"const": 1}}, "required": ["a"]}
FORMAT = {"type": "json_schema", "schema": SCHEMA}
LONG = "A bird sings. " * 200 + "It rained."

# These tell a provider how to bill, route, store or cache, or say how hard to try.
WITHOUT_EFFECT = {
    *("user", "metadata", "safety_identifier", "user_profile_id", "workspace_id", "betas"),
    *("service_tier", "speed", "priority", "inference_geo", "billing_policy", "access_programs"),
    *("store", "storage_routing", "diagnostics", "fallbacks", "fallback_credit_token"),
    *("prompt_cache_key", "prompt_cache_options", "prompt_cache_retention", "cache_control"),
    *("prediction", "server_timeout_minutes", "background_options", "image"),
    *("reasoning.summary", "reasoning.generate_summary", "output_config.effort"),
    "thinking.block_binding",  # it concerns signatures, which Pipit neither writes nor checks
}


class Trial(NamedTuple):
    value: object
    beside: dict = {}  # the fields under which it shows


REPEATING = {"logit_bias": dict.fromkeys(range(300, 306), 100)}
CALLING = {"model": "agent", "tools": [WEATHER], "max_tokens": 80}
GENERATING = {
    "model": "agent",
    "prompt": "Other words",
    "prompts": ["Other words"],
    "messages": [{"role": "user", "content": "Other words"}],
    **dict.fromkeys(("max_tokens", "max_new_tokens", "max_completion_tokens"), 2),
    **dict.fromkeys(("seed", "top_k", "n", "best_of", "logprobs", "n_predict"), 2),
    **dict.fromkeys(("temperature", "top_p"), 0.1),
    "min_p": 0.9,
    **dict.fromkeys(("presence_penalty", "frequency_penalty"), Trial(2, REPEATING)),
    "repetition_penalty": 0.01,
    "logit_bias": {"300": 100},
    "stop": [*"aeiou"],
    "stop_token_ids": Trial([300], {"logit_bias": {"300": 100}}),
    "ignore_eos": Trial(True, {"logit_bias": {EOS: 100}}),
    **dict.fromkeys(("stream", "echo", "add_special_tokens"), True),
    "truncate": Trial(True, {"max_tokens": 1020}),
    "parse_special": True,
    "timeout": 1e-9,
    **dict.fromkeys(("regex", "suffix"), "a"),
    "allowed_texts": ["a"],
    "json_schema": SCHEMA,
    "tools": [WEATHER],
    "tool_choice": Trial("none", CALLING),
    "parallel_tool_calls": Trial(False, CALLING | {"logit_bias": {EOS: -100}}),
    "chat_template_kwargs": Trial({"enable_thinking": False}, {"model": "agent"}),
    "moderation": {"model": "any"},
    "top_logprobs": 2,
}
OPENAI = GENERATING | {
    "response_format": {"type": "json_object"},
    "stream_options.include_usage": Trial(True, {"stream": True}),
}
ENCODING = {
    "model": "sst",
    **dict.fromkeys(("input", "inputs", "query"), "Other words"),
    **dict.fromkeys(("texts", "documents"), ["Other words"]),  # noqa: RUF024
    **dict.fromkeys(("dimensions", "top_n", "max_text_tokens", "max_tokens_per_doc"), 1),
    **dict.fromkeys(("input_type", "prompt_name"), "query"),
    **dict.fromkeys(("raw_scores", "return_text"), True),
    "normalize": Trial(False, {"dimensions": 8}),
    "relevant_spans": True,
    "timeout": 1e-9,
    "encoding_format": "base64",
}


def cutting(long):
    return {
        "truncate": Trial(True, long | {"truncate": False}),
        "truncation_direction": Trial("left", long | {"truncate": True}),
    }


def declared(kind, prefix=""):
    """The fields of a type, with dotted names for those that Pipit nests."""
    if dataclasses.is_dataclass(kind):
        return {prefix + field.name for field in dataclasses.fields(kind)}
    if not issubclass(kind, Strict):
        return {prefix + name for name in kind.__annotations__}
    names = set()
    for name, field in kind.model_fields.items():
        inner = type(field.default) if isinstance(field.default, Strict) else None
        is_group = inner and name not in ("tool_choice", "response_format", "format")
        names |= declared(inner, f"{prefix}{name}.") if is_group else {prefix + name}
    return names - {*kind.internal}


class Route(NamedTuple):
    server: str
    body: dict
    fields: set
    trials: dict
    without_effect: tuple = ()


def of_ollama(request):
    return {*request.model_fields} | declared(ollama.Options, "options.")


OLLAMA_BODY = {"model": "babbler", "stream": False, "options.seed": 1, "options.num_predict": 12}
OLLAMA = GENERATING | {
    **dict.fromkeys(("system", "template"), "a"),
    **dict.fromkeys(("raw", "logprobs"), True),
    "top_logprobs": Trial(2, {"logprobs": True}),
    "format": SCHEMA,
    "think": Trial(False, {"model": "agent"}),
    "context": [1],
    "images": ["AA=="],
    **{f"options.{name}": GENERATING[name] for name in ("temperature", "top_k", "top_p", "stop")},
    **{f"options.{name}": 2 for name in ("seed", "num_predict", "mirostat", "repeat_last_n")},
    **{f"options.{name}": 0.01 for name in ("repeat_penalty", "typical_p", "tfs_z")},
    **{f"options.{name}_penalty": -2 for name in ("presence", "frequency")},
}
# Most tune how llama.cpp loads a model, and the mirostat's two only count when that is on.
OLLAMA_WITHOUT_EFFECT = (
    "keep_alive",
    *(f"options.num_{name}" for name in ("ctx", "batch", "gpu", "thread", "keep")),
    *(f"options.{name}" for name in ("numa", "main_gpu", "low_vram", "f16_kv", "logits_all")),
    *(f"options.{name}" for name in ("vocab_only", "use_mmap", "use_mlock", "embedding_only")),
    *(f"options.{name}" for name in ("mirostat_tau", "mirostat_eta", "penalize_newline")),
)
NATIVE = declared(GenerateRequest)
BABBLING = {"model": "babbler", "seed": 1, "max_tokens": 12}
ROUTES = {
    "/generate": Route(
        "agents",
        BABBLING | {"messages": ASK},
        NATIVE,
        GENERATING | {"max_tokens": 2},
        ("parse_special", "add_special_tokens"),  # which are said to be for a plain prompt
    ),
    "/v1/completions": Route(
        "agents",
        BABBLING | {"prompt": "It is <|endoftext|> raining"},
        NATIVE | declared(get_args(CompletionCreateParams)[0]) | declared(requests.CompletionBody),
        OPENAI | {"parse_special": False, "tool_choice": "required"},
        # The first two are for chats. The third needs a tokenizer that adds BOS.
        ("chat_template_kwargs", "parallel_tool_calls", "add_special_tokens"),
    ),
    "/v1/chat/completions": Route(
        "agents",
        BABBLING | {"messages": ASK},
        NATIVE
        | declared(completion_create_params.CompletionCreateParamsStreaming)
        | declared(ChatCompletionInput)
        | declared(requests.ChatBody),
        OPENAI
        | dict.fromkeys(("audio", "web_search_options"), {})  # noqa: RUF024
        | {
            "logprobs": True,
            "top_logprobs": Trial(2, {"logprobs": True}),
            "functions": [WEATHER["function"]],
            "function_call": {"name": "weather"},
            "modalities": ["audio"],
            "reasoning_effort": Trial("none", {"model": "agent"}),
            "thinking_token_budget": Trial(1, {"model": "agent"}),
            "verbosity": "low",
            "tool_prompt": "Use these:",
        },
    ),
    "/v1/responses": Route(
        "agents",
        {"model": "babbler", "seed": 1, "max_output_tokens": 12, "input": ASK},
        NATIVE
        | declared(response_create_params.ResponseCreateParamsStreaming)
        | declared(ResponseTextConfigParam, "text.")
        | declared(Reasoning, "reasoning.")
        | declared(responses.ResponsesBody),
        GENERATING
        | dict.fromkeys(("input", "instructions", "previous_response_id", "conversation"), "a")
        | dict.fromkeys(("max_output_tokens", "max_tool_calls"), 2)
        | {
            "tools": [FLAT := {"type": "function", **WEATHER["function"]}],
            "tool_choice": Trial("none", {"model": "agent", "tools": [FLAT]}),
            "parallel_tool_calls": Trial(
                False,
                {"model": "agent", "tools": [FLAT], "logit_bias": {EOS: -100}}
                | {"max_output_tokens": 80},
            ),
            "background": True,
            "context_management": [{"type": "compaction"}],
            "include": ["message.output_text.logprobs"],
            "truncation": "auto",
            "truncate": True,
            "text.format": FORMAT,
            "text.verbosity": "low",
            "reasoning.effort": Trial("none", {"model": "agent"}),
            "reasoning.context": "all_turns",
            "reasoning.mode": "pro",
            "reasoning.experimental": {"a": 1},
        },
        ("stream_options",),  # it only asks for padding
    ),
    "/v1/messages": Route(
        "agents",
        BABBLING | {"messages": ASK},
        NATIVE
        | declared(message_create_params.MessageCreateParamsStreaming)
        | declared(BetaOutputConfigParam, "output_config.")
        | declared(BetaThinkingConfigEnabledParam, "thinking.")
        | declared(anthropic.MessagesBody),
        GENERATING
        | dict.fromkeys(("system", "container"), "a")
        | dict.fromkeys(("compaction", "thread", "resumption"), {"type": "a"})  # noqa: RUF024
        | dict.fromkeys(("output_format", "output_config.format"), FORMAT)
        | {
            "tools": [THEIRS := {"name": "weather", "input_schema": SCHEMA}],
            "tool_choice": Trial({"type": "none"}, CALLING | {"tools": [THEIRS]}),
            "parallel_tool_calls": False,
            "chat_template_kwargs": Trial({"enable_thinking": True}, {"model": "agent"}),
            "stop_sequences": [*"aeiou"],
            "mcp_servers": [{"name": "a"}],
            "output_config.task_budget": {"total": 1},
            "thinking.type": Trial("adaptive", {"model": "agent"}),
            "thinking.display": Trial(
                "omitted", THINKING := {"model": "agent", "thinking.type": "enabled"}
            ),
            "thinking.budget_tokens": Trial(1, THINKING),
        },
        ("context_management",),  # Claude Code always sends it, and it only allows a shorter prompt
    ),
    "/generate?dialect=tgi": Route(
        "agents",
        {
            "model": "babbler",
            "inputs": "It is raining",
            "parameters.max_new_tokens": 12,
            "parameters.seed": 1,
        },
        declared(TextGenerationInputGenerateParameters, "parameters.") | declared(tgi.Body),
        {"model": "agent", "inputs": "Other words", "stream": True}
        | {
            f"parameters.{name}": trial
            for name, trial in {
                **GENERATING,
                **dict.fromkeys(("do_sample", "details", "decoder_input_details"), True),
                **dict.fromkeys(("return_full_text", "watermark"), True),
                "seed": Trial(2, {"parameters.do_sample": True}),
                "top_k": 50,
                "frequency_penalty": -2,
                "truncate": 1,
                "top_n_tokens": Trial(2, {"parameters.details": True}),
                "grammar": {"type": "regex", "value": "a"},
                "typical_p": 0.5,
                "adapter_id": "a",
            }.items()
        },
    ),
    "/api/chat": Route(
        "agents",
        OLLAMA_BODY | {"messages": ASK},
        of_ollama(ollama_types.ChatRequest),
        OLLAMA,
        OLLAMA_WITHOUT_EFFECT,
    ),
    "/api/generate": Route(
        "agents",
        OLLAMA_BODY | {"prompt": "It is raining"},
        of_ollama(ollama_types.GenerateRequest),
        OLLAMA,
        (*OLLAMA_WITHOUT_EFFECT, "width", "height", "steps"),  # for models that draw
    ),
    "/api/embed": Route(
        "encoders",
        {"input": "A bird."},
        {*ollama_types.EmbedRequest.model_fields},
        ENCODING | {"truncate": Trial(False, {"input": LONG})},
        ("keep_alive", "options"),
    ),
    "/v1/embeddings": Route(
        "encoders",
        {"input": "A bird."},
        declared(EmbeddingCreateParams) | declared(embeddings.EmbeddingsBody) - {"texts"},
        ENCODING | cutting({"input": LONG}),
    ),
    "/embed": Route(
        "encoders",
        {"inputs": "A bird."},
        declared(tei.EmbedBody),
        ENCODING | cutting({"inputs": LONG}),
    ),
    "/predict": Route(
        "encoders",
        {"model": "sst", "inputs": "A bird."},
        declared(tei._PredictBody),
        ENCODING | cutting({"inputs": LONG}) | {"model": "marco"},
    ),
    "/rerank": Route(
        "encoders",
        {"query": "Who sings?", "texts": ["A bird sings.", "It rained."]},
        declared(tei.RerankBody),
        ENCODING | cutting({"texts": [LONG]}),
    ),
    "/v2/rerank": Route(
        "encoders",
        {"query": "Who sings?", "documents": ["A bird sings.", "It rained."]},
        {*inspect.signature(cohere.ClientV2.rerank).parameters} - {"self", "request_options"},
        ENCODING,
    ),
}

# What differs between two runs of one request, or only repeats the request.
_UNSTEADY = re.compile(
    r"^(id|item_id|created|created_at|timing|input_tokens|cache.*tokens|instructions|tools"
    r"|tool_choice|parallel_tool_calls|.*_duration)$"
)


def reply_to(server, path, fields):
    """Its status, and all that its fields can have changed."""
    body = {}
    for name, value in fields.items():
        *outer, inner = name.split(".")
        reduce(lambda group, key: group.setdefault(key, {}), outer, body)[inner] = value
    response = server.http.post(path, json=body)
    if response.status_code != 200:
        return response.status_code, response.text
    if response.headers["content-type"] != "application/json":  # its pieces depend on timing
        return 200, ("a stream", '"usage"' in response.text)

    def steady(pairs):
        return {key: value for key, value in pairs if not _UNSTEADY.match(key)}

    return 200, json.loads(response.text, object_pairs_hook=steady)


def unread(server, path, route):
    """The fields that lack a trial, or whose trial neither changes the reply nor is refused."""
    groups = {name.rpartition(".")[0] for name in route.fields}
    usual = reply_to(server, path, route.body)
    assert usual == reply_to(server, path, route.body) and usual[0] == 200
    for name in sorted(route.fields - groups - WITHOUT_EFFECT - {*route.without_effect}):
        if name not in route.trials:
            yield name
            continue
        value, beside = trial if isinstance(trial := route.trials[name], Trial) else Trial(trial)
        before = reply_to(server, path, route.body | beside) if beside else usual
        status, after = reply_to(server, path, route.body | beside | {name: value})
        is_named = status != 200 and (name.split(".")[-1] in after or str(value) in after)
        if (status, after) == before or not (status == 200 or is_named):
            yield name


@pytest.mark.parametrize("path", ROUTES)
def test_every_field_is_honoured_or_refused_by_name(request, path):
    route = ROUTES[path]
    names = list(unread(request.getfixturevalue(route.server), path, route))
    assert not names


def test_a_field_that_is_passed_over_is_found(agents):
    route = ROUTES["/v1/responses"]
    route = route._replace(fields={"top_k", "top_q", "top_r"}, trials={"top_k": 2, "top_q": 2})
    assert list(unread(agents, "/v1/responses", route)) == ["top_q", "top_r"]
