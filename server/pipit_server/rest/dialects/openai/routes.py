"""OpenAI's routes."""

import time
from collections.abc import AsyncIterator, Callable
from datetime import UTC, datetime
from functools import partial
from typing import Any

from pipit_server.errors import ContextOverflow, InvalidRequest, ServiceError
from pipit_server.piecewise.long_lists import VALUES_AT_ONCE, mapped
from pipit_server.rest.dialects.openai.replies import CompletionChoices, chat_choice, usage
from pipit_server.rest.dialects.openai.requests import ChatBody, CompletionBody
from pipit_server.rest.http_call import HttpCall
from pipit_server.rest.openapi import CHAT, example, parameter
from pipit_server.rest.routing import Dialect
from pipit_server.service.embed.served import ServedEncoder
from pipit_server.service.generate.deltas import ReplyDelta
from pipit_server.service.generate.model_of_text import ModelOfText
from pipit_server.service.generate.native import choose_decoder
from pipit_server.service.generate.replies import Replies
from pipit_server.service.generate.served import ServedDecoder
from pipit_server.service.listing import Listing
from pipit_server.service.service import Service

_COMPLETION = example(prompt="Hello, my name is", max_tokens=8, temperature=0)
_CHAT = example(messages=CHAT, max_tokens=16)


def error_format(error: ServiceError) -> tuple[int, Any]:
    message, code = error.message, error.type
    if isinstance(error, ContextOverflow):
        # In the message, LiteLLM looks for OpenAI's words and LangChain for its code.
        code, limit = "context_length_exceeded", f"maximum context length is {error.context} tokens"
        message = f"{error.cause}. This model's {limit} ({code})"
    fields = {"message": message, "type": error.type, "param": error.param, "code": code}
    return error.http_status, {"error": fields}


dialect = Dialect("OpenAI", error_format, last_line=b"data: [DONE]\n\n")


@dialect.route("POST /v1/completions", "completions", _COMPLETION)
async def completions(service: Service, call: HttpCall, request: CompletionBody) -> Any:
    """OpenAI's completions, with `n`, `echo`, logprobs and streaming."""
    asked = await call.parse(request.translate, await call.json())
    call.timeout = asked.timeout
    model = choose_decoder(service, call, asked.model)
    choice = CompletionChoices(model.text, echo=request.echo, logprobs=asked.logprobs is not None)
    envelope = _envelope(f"cmpl-{call.id}", "text_completion", model)
    return await _answer(await model.generate(call, asked), request, envelope, choice, asked.stream)


@dialect.route("POST /v1/chat/completions", "chat_completions", _CHAT)
async def chat_completions(service: Service, call: HttpCall, request: ChatBody) -> Any:
    """OpenAI's chat completions, with tools and reasoning, for a model that has a chat template."""
    asked = await call.parse(request.translate, await call.json())
    call.timeout = asked.timeout
    # TGI has one model, and its clients send these names whatever the model is.
    if (name := asked.model) in ("tgi", "dummy"):
        name = name if name in service.catalogue.names_for("generate") else None
    model = choose_decoder(service, call, name, True)
    choice = partial(chat_choice, model.text, logprobs=request.logprobs, stream=asked.stream)
    kind = "chat.completion.chunk" if asked.stream else "chat.completion"
    envelope = _envelope(f"chatcmpl-{call.id}", kind, model)
    return await _answer(await model.generate(call, asked), request, envelope, choice, asked.stream)


@dialect.route("GET /v1/models", "list_models")
async def list_models(service: Service, call: HttpCall) -> Any:
    """The language models, and then the encoders of text."""
    await service.catalogue.discover()
    service.catalogue.require_open()
    listings, kinds = service.catalogue.listings(call), (ServedDecoder, ServedEncoder)
    cards = [_card(model) for kind in kinds for model in listings if issubclass(model.served, kind)]
    return {"object": "list", "data": cards, "has_more": False}


@dialect.route("GET /v1/models/{name:path}", "list_models")
async def retrieve_model(service: Service, call: HttpCall) -> Any:
    """One language model or encoder, by its name."""
    model = service.catalogue.listing(call.request.path_params["name"])
    if not issubclass(model.served, ModelOfText):
        raise InvalidRequest(f"this needs {ModelOfText.noun}, and {model.name} is not one", "model")
    return _card(model)


@dialect.route(
    "GET /tokenizer_info", "tokenizer_info", {"parameters": [parameter("model", "query")]}
)
async def tokenizer_info(service: Service, call: HttpCall) -> Any:
    """The names of the special tokens. With these, lm-eval uses the server's tokenizer."""
    decoders = service.catalogue.all_of(ServedDecoder)
    staying = [model for model in service.catalogue.models if isinstance(model, ServedDecoder)]
    unread = len(decoders) - len(staying)  # the tokenizers of models on demand may be any
    # lm-eval names its model only when it sends the ids, and they would be scored as they are.
    if not call.url_models and len({model.text.tokenizer for model in staying}) + unread > 1:
        names = ", ".join(model.name for model in decoders)
        raise InvalidRequest(
            f"the tokenizers of {names} may not all be the same, so name one model in the URL: "
            "/models/NAME/tokenizer_info, or for lm-eval a base_url of /models/NAME/v1/completions",
            "model",
        )
    text = choose_decoder(service, call, None).text
    eos = text.tokenizer.piece(min(text.eos_ids)) if text.eos_ids else None
    return {"eos_token": eos, "bos_token": None, "pad_token": None} | text.tokenizer.named_tokens


async def _answer(
    replies: Replies,
    body: CompletionBody | ChatBody,
    envelope: dict[str, Any],
    choice: Callable[[ReplyDelta], dict[str, Any]],
    stream: bool,
) -> Any:
    async def chunks() -> AsyncIterator[Any]:
        async for delta in replies.stream():
            yield envelope | {"choices": [choice(delta)]}
        if body.stream_options.include_usage:
            yield envelope | {"choices": [], "usage": usage(replies.usages, body.n)}

    if stream:
        return chunks()
    choices = mapped(await replies.wait(), choice, weight=VALUES_AT_ONCE)
    return envelope | {"choices": choices, "usage": usage(replies.usages, body.n)}


def _envelope(reply_id: str, kind: str, model: ServedDecoder) -> dict[str, Any]:
    return {
        "id": reply_id,
        "object": kind,
        "created": int(time.time()),
        "model": model.name,
        "system_fingerprint": model.version,
    }


def _card(model: Listing) -> dict[str, Any]:
    return {
        "id": model.name,
        "object": "model",
        "created": model.created,
        "owned_by": "pipit",
        # For Anthropic's clients, which use the same path.
        "type": "model",
        "display_name": model.name,
        "created_at": datetime.fromtimestamp(model.created, UTC).isoformat(),
        "max_model_len": model.context_length,
    }
