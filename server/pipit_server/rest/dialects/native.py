"""The native routes for generating, tokenizing and detokenizing."""

from typing import Any

from pipit_server.piecewise.long_lists import piecewise_text
from pipit_server.rest.http_call import HttpCall
from pipit_server.rest.openapi import documented
from pipit_server.rest.routing import Dialect
from pipit_server.service import tokens
from pipit_server.service.generate import native
from pipit_server.service.generate.schema import DetokenizeRequest, GenerateRequest, TokenizeRequest
from pipit_server.service.service import Service

dialect = Dialect("Text")

_GENERATE = documented(
    {
        "Greedy": {"prompt": "Hello, my name is", "max_tokens": 8, "temperature": 0},
        "Sampled, with a seed": {
            "prompt": "Once upon a time",
            "top_p": 0.9,
            "seed": 7,
            "stop": ".",
        },
        "Streamed": {"prompt": "The pipit is a small bird that", "max_tokens": 16, "stream": True},
        "With logprobs": {"prompt": "The capital of France is", "max_tokens": 2, "logprobs": 3},
        "Several prompts": {"prompts": ["One, two,", "Red, green,"], "max_tokens": 4},
        "One of some texts": {"prompt": "Is water wet?", "allowed_texts": [" Yes", " No"]},
    },
    GenerateRequest,
    reply={
        "id": "5f0c2a9d41b7e3866a01c4de",
        "model": "gpt2",
        "model_version": "0123456789abcdef",
        "text": " John. I'm a writer, and",
        "token_ids": [1757, 13, 314, 1101, 257, 6260, 11, 290],
        "finish_reason": "length",
        "seed": 7,
        "usage": {"prompt_tokens": 5, "completion_tokens": 8, "cached_tokens": 0},
        "timing": {"queue_ms": 0.3, "first_token_ms": 13.1, "total_ms": 85.4},
    },
)
_TOKENIZE = documented(
    {"Ids": {"prompt": "Hello world"}, "With pieces": {"prompt": "Hello world", "pieces": True}},
    TokenizeRequest,
    reply={"tokens": [15496, 995], "count": 2, "max_model_len": 1024},
)
_DETOKENIZE = documented(
    {"Two ids": {"tokens": [15496, 995]}},
    DetokenizeRequest,
    reply={"text": "Hello world", "prompt": "Hello world"},
)

dialect.route("POST /generate", "generate", _GENERATE)(native.generate)
dialect.route("POST /tokenize", "tokenize", _TOKENIZE)(tokens.tokenize)


@dialect.route("POST /detokenize", "detokenize", _DETOKENIZE)
async def detokenize(
    service: Service, call: HttpCall, request: DetokenizeRequest
) -> dict[str, Any]:
    """Turn token ids into text."""
    text = piecewise_text(await tokens.detokenize(service, call, request))
    return {"text": text, "prompt": text}  # vLLM's clients read `prompt`
