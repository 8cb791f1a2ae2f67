"""OpenAI's routes."""

import time
from collections.abc import AsyncIterator, Callable
from functools import partial
from typing import Any

from fastapi import APIRouter, Request, Response

from pipit_server.rest.dialects import reworded
from pipit_server.rest.exchange import STATUS, EventStream, Exchange, Handled
from pipit_server.rest.openai_replies import CompletionChoices, chat_choice, usage
from pipit_server.rest.openai_requests import ChatBody, CompletionBody
from pipit_server.rest.openapi import documented
from pipit_server.service.errors import ContextOverflow, ServiceError
from pipit_server.service.generation import Delta
from pipit_server.service.job import Job
from pipit_server.service.long_lists import VALUES_AT_ONCE, mapped
from pipit_server.service.served_decoder import ServedDecoder

router = APIRouter(tags=["OpenAI"])

_COMPLETIONS = documented(
    {"Greedy": {"prompt": "Hello, my name is", "max_tokens": 8, "temperature": 0}},
    reply={
        "choices": [{"index": 0, "text": " John. I'm a writer, and", "finish_reason": "length"}]
    },
)
_CHAT = documented(
    {"With a chat model": {"messages": [{"role": "user", "content": "Hi!"}], "max_tokens": 16}},
    reply={"choices": [{"index": 0, "message": {"role": "assistant", "content": "Hello!"}}]},
)


def _error(error: ServiceError) -> tuple[int, Any]:
    ending, code = "", error.type
    if isinstance(error, ContextOverflow):
        # In the message, LiteLLM looks for OpenAI's words and LangChain for its code.
        code = "context_length_exceeded"
        ending = f". This model's maximum context length is {error.context} tokens ({code})"
        error = error.without_truncate
    message, param = reworded(error, {"json_schema": "response_format", "prompts": "prompt"})
    fields = {"message": message + ending, "type": error.type, "param": param, "code": code}
    return STATUS[error.type], {"error": fields}


@router.post("/v1/completions", **_COMPLETIONS)
async def completions(request: Request) -> Response:
    """OpenAI's completions, with `n`, `echo`, logprobs and streaming."""
    return Handled(request, "completions", _completions, _error)


@router.post("/v1/chat/completions", **_CHAT)
async def chat_completions(request: Request) -> Response:
    """OpenAI's chat completions, for a model that has a chat template."""
    return Handled(request, "chat_completions", _chat, _error)


@router.get("/v1/models")
async def list_models(request: Request) -> Response:
    """The language models."""
    return Handled(request, "list_models", _list_models, _error)


@router.get("/v1/models/{name:path}")
async def retrieve_model(request: Request, name: str) -> Response:
    """One language model."""

    async def retrieve(exchange: Exchange) -> Any:
        return _card(exchange.service.decoder(exchange.call, name))

    return Handled(request, "list_models", retrieve, _error)


@router.get("/tokenizer_info")
async def tokenizer_info(request: Request, model: str | None = None) -> Response:
    """The names of the special tokens. With these, lm-eval uses the server's tokenizer."""

    async def describe(exchange: Exchange) -> Any:
        text = exchange.service.decoder(exchange.call, model).text
        eos = text.tokenizer.piece(min(text.eos_ids)) if text.eos_ids else None
        return {
            "eos_token": eos,
            "bos_token": None,
            "pad_token": None,
        } | text.tokenizer.named_tokens

    return Handled(request, "tokenizer_info", describe, _error)


async def _completions(exchange: Exchange) -> Any:
    raw = await exchange.json()
    body = await exchange.call.parse(CompletionBody.parse, raw)
    request, extras = await exchange.call.parse(body.translate, raw)
    model = exchange.service.decoder(exchange.call, request.model)
    job = await model.generate(exchange.call, request, extras)
    choice = CompletionChoices(
        model.text, job, echo=body.echo, logprobs=request.logprobs is not None
    )
    envelope = _envelope(f"cmpl-{exchange.call.id}", "text_completion", model)
    return await _answer(job, body, envelope, choice, request.stream)


async def _chat(exchange: Exchange) -> Any:
    raw = await exchange.json()
    body = await exchange.call.parse(ChatBody.parse, raw)
    request, extras = await exchange.call.parse(body.translate, raw)
    # TGI has one model, and its clients send these names whatever the model is.
    name = None if request.model in ("tgi", "dummy") else request.model
    model = exchange.service.decoder(exchange.call, name, chat=True)
    job = await model.generate(exchange.call, request, extras)
    choice = partial(chat_choice, model.text, logprobs=body.logprobs, stream=request.stream)
    kind = "chat.completion.chunk" if request.stream else "chat.completion"
    envelope = _envelope(f"chatcmpl-{exchange.call.id}", kind, model)
    return await _answer(job, body, envelope, choice, request.stream)


async def _answer(
    job: Job,
    body: CompletionBody | ChatBody,
    envelope: dict[str, Any],
    choice: Callable[[Delta], dict[str, Any]],
    stream: bool,
) -> Any:
    async def chunks() -> AsyncIterator[Any]:
        async for delta in job.deltas():
            yield envelope | {"choices": [choice(delta)]}
        if body.stream_options.include_usage:
            yield envelope | {"choices": [], "usage": usage(job, body.n)}

    if stream:
        return EventStream(chunks(), last_line=b"data: [DONE]\n\n")
    choices = mapped(await job.results(), choice, weight=VALUES_AT_ONCE)
    return envelope | {"choices": choices, "usage": usage(job, body.n)}


def _envelope(reply_id: str, kind: str, model: ServedDecoder) -> dict[str, Any]:
    return {
        "id": reply_id,
        "object": kind,
        "created": int(time.time()),
        "model": model.name,
        "system_fingerprint": model.version,
    }


async def _list_models(exchange: Exchange) -> Any:
    exchange.service.require_open()
    models = exchange.service.models
    return {"object": "list", "data": [_card(m) for m in models if isinstance(m, ServedDecoder)]}


def _card(model: ServedDecoder) -> dict[str, Any]:
    return {
        "id": model.name,
        "object": "model",
        "created": model.loaded_at,
        "owned_by": "pipit",
        "max_model_len": model.context_length,
    }
