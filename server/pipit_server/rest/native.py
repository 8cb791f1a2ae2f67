"""Pipit's own text routes."""

from functools import partial
from typing import Any

from fastapi import APIRouter, Request, Response

from pipit_server.rest import tgi
from pipit_server.rest.exchange import EventStream, Exchange, Handled, json_response
from pipit_server.rest.openapi import documented
from pipit_server.service.long_lists import VALUES_AT_ONCE, mapped
from pipit_server.service.replies import generate_reply, tokenize_reply
from pipit_server.service.schema import DetokenizeRequest, GenerateRequest, TokenizeRequest

router = APIRouter(tags=["Text"])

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


@router.post("/generate", **_GENERATE)
async def generate(request: Request) -> Response:
    """Continue a prompt or a chat. A body with `inputs` is answered in TGI's dialect."""
    return Handled(request, "generate", _generate)


@router.post("/tokenize", **_TOKENIZE)
async def tokenize(request: Request) -> Response:
    """Turn text or a chat into token ids. A body with `inputs` is answered in TGI's dialect."""
    return Handled(request, "tokenize", _tokenize)


@router.post("/detokenize", **_DETOKENIZE)
async def detokenize(request: Request) -> Response:
    """Turn token ids into text."""
    return Handled(request, "detokenize", _detokenize)


async def _generate(exchange: Exchange) -> Any:
    body, call = await exchange.json(), exchange.call
    if "inputs" in body:
        return await tgi.generate(exchange, body)
    request = await call.parse(GenerateRequest.parse, body)
    model = exchange.service.decoder(call, request.model, chat=request.messages is not None)
    job = await model.generate(call, request)
    reply = partial(generate_reply, call, model, request)
    if request.stream:
        return EventStream(reply(delta) async for delta in job.deltas())
    deltas = await job.results()
    if request.prompts is None:
        return reply(deltas[0])
    return {"results": mapped(deltas, reply, weight=VALUES_AT_ONCE)}


async def _tokenize(exchange: Exchange) -> Any:
    body, call = await exchange.json(), exchange.call
    if "inputs" in body:
        return await tgi.tokenize(exchange, body)
    request = await call.parse(TokenizeRequest.parse, body)
    model = exchange.service.decoder(call, request.model, chat=bool(request.messages))
    return tokenize_reply(model, await model.tokenize(call, request), request.pieces)


async def _detokenize(exchange: Exchange) -> Any:
    call = exchange.call
    request = await call.parse(DetokenizeRequest.parse, await exchange.json())
    text = await exchange.service.decoder(call, request.model).detokenize(call, request)
    reply = {"text": text, "prompt": text}  # vLLM's clients read `prompt`
    return await call.run(len(text) // 64, json_response, reply)
