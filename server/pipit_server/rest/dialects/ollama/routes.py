"""Ollama's routes that run a model."""

import time
from collections.abc import AsyncIterator, Callable
from datetime import UTC, datetime
from functools import partial
from itertools import groupby
from typing import Any

from pipit_server.errors import ContextOverflow, Overloaded, ServiceError
from pipit_server.piecewise.long_lists import piecewise
from pipit_server.rest.dialects import tei
from pipit_server.rest.dialects.foreign import Fields, pick
from pipit_server.rest.dialects.ollama.requests import ChatBody, GenerateBody, ModelBody, TextBody
from pipit_server.rest.dialects.openai.replies import chat_logprobs
from pipit_server.rest.http_call import MAX_UPLOAD_BYTES, HttpCall
from pipit_server.rest.openapi import CHAT, example
from pipit_server.rest.routing import Dialect
from pipit_server.service.embed import tasks
from pipit_server.service.embed.schema import EmbedRequest
from pipit_server.service.embed.served import EncoderOutputs
from pipit_server.service.generate.conversation import read_arguments
from pipit_server.service.generate.deltas import CallDelta, Finished, ReplyDelta
from pipit_server.service.generate.native import choose_decoder
from pipit_server.service.generate.schema import GenerateRequest
from pipit_server.service.generate.served import ServedDecoder
from pipit_server.service.service import Service

_GENERATE = example(prompt="Hello, my name is", options={"num_predict": 2}, stream=False)


def error_format(error: ServiceError) -> tuple[int, Any]:
    message = error.cause if isinstance(error, ContextOverflow) else error.message
    return 503 if isinstance(error, Overloaded) else error.http_status, {"error": message}


dialect = Dialect("Ollama", error_format, prefix="/api/")
for_embedding = Dialect("Ollama", error_format, MAX_UPLOAD_BYTES)


@dialect.route("POST /api/chat", "ollama_chat", example(messages=CHAT, stream=False))
async def chat(service: Service, call: HttpCall, request: ChatBody) -> Any:
    """Ollama's chat, with tools and thinking. Without messages, it loads or unloads the model."""
    if not request.messages:
        return _load(service, call, request) | _as_message({"content": ""})
    model = choose_decoder(service, call, request.model or None, True)
    _keep(service, model.name, request)
    asked = await call.parse(request.translate, await call.json())
    return await _answer(call, model, request, asked, _as_message)


@dialect.route("POST /api/generate", "ollama_generate", _GENERATE)
async def generate(service: Service, call: HttpCall, request: GenerateBody) -> Any:
    """One prompt, which goes through the chat template unless `raw` or `suffix` is set."""
    if not (request.prompt or request.suffix):
        return _load(service, call, request) | {"response": ""}
    model = choose_decoder(service, call, request.model or None)
    _keep(service, model.name, request)
    asked = await call.parse(request.translate, await call.json(), model.can_chat())
    # A client that sends `context` back is refused. Without one, it would lose its chat unawares.
    ending = {"context": [0]} if asked.messages else {}
    return await _answer(call, model, request, asked, _as_response, ending)


@for_embedding.route("POST /api/embed", "ollama_embed", example(input=["A bird."]))
async def embed(service: Service, call: HttpCall, request: ModelBody) -> Any:
    """One normalised vector for each text. A text that is too long is cut, by default."""
    body = await call.json()
    if body.get("input") in (None, "", []):
        return _load(service, call, request) | {"embeddings": []}
    texts = [given] if isinstance(given := body["input"], str) else given
    options = {"dimensions": body.get("dimensions") or None} | pick(body, "truncate")
    vectors, _, tokens = await _embed(service, call, request, "input", options | {"texts": texts})
    return {
        "model": request.model or call.model,
        "embeddings": piecewise(vectors, lambda rows: rows.tolist(), vectors.shape[1]),
        "prompt_eval_count": tokens,
        **_nanoseconds(total=time.monotonic() - call.arrived, load=call.load_seconds),
    }


@for_embedding.route("POST /api/embeddings", "ollama_embed", example(prompt="A bird."))
async def embeddings(service: Service, call: HttpCall, request: GenerateBody) -> Any:
    """The older route, which gives one text's vector as the model makes it."""
    if not request.prompt:
        return _load(service, call, request) | {"embedding": []}
    fields = {"texts": [request.prompt], "normalize": False}
    encoded = await _embed(service, call, request, "prompt", fields)
    return {"embedding": encoded.values[0].tolist()}


async def _embed(
    service: Service, call: HttpCall, request: ModelBody, param: str, fields: Fields
) -> EncoderOutputs:
    if fields.get("truncate") is None:
        fields["truncate"] = True
    fields["model"] = request.model
    asked = await call.parse(EmbedRequest.parse, fields, {"texts": param})
    model = tei.choose(service, call, asked, "embed")
    _keep(service, model.name, request)
    tei.note(call, encoded := await tasks.embed(call, model, asked, param))
    return encoded


def _keep(service: Service, name: str, request: ModelBody) -> None:
    if (seconds := request.idle_seconds) is not None:
        service.catalogue.keep(name, seconds)


def _load(service: Service, call: HttpCall, request: ModelBody) -> Fields:
    """All that a request without input does. A model that is not on demand stays loaded."""
    listing = service.catalogue.asked_for(call, request.model)
    leaves = listing.is_on_demand and request.idle_seconds == 0
    if not leaves:
        service.catalogue.choose(call, listing.served, listing.name)
    call.model = listing.name
    _keep(service, listing.name, request)
    return _heading(call, request) | {"done": True, "done_reason": "unload" if leaves else "load"}


async def _answer(
    call: HttpCall,
    model: ServedDecoder,
    request: TextBody,
    asked: GenerateRequest,
    shape: Callable[[Fields], Fields],
    more_at_end: Fields | None = None,
) -> Any:
    replies, heading = await model.generate(call, asked), partial(_heading, call, request)

    def line(delta: ReplyDelta, pieces: list[CallDelta]) -> Fields:
        parts = {"thinking": delta.reasoning, "tool_calls": _whole_calls(pieces)}
        said = shape({"content": delta.text} | {name: x for name, x in parts.items() if x})
        scores = {"logprobs": chat_logprobs(model.text, delta)} if request.logprobs else {}
        return heading() | said | scores | {"done": False}

    async def lines() -> AsyncIterator[Fields]:
        pieces: list[CallDelta] = []
        async for delta in replies.stream():
            pieces += delta.calls
            if delta.text or delta.reasoning or request.logprobs or (pieces and delta.finished):
                yield line(delta, pieces if delta.finished else [])
            if delta.finished:  # many clients read no text from the last line
                yield heading() | shape({"content": ""}) | ending(delta.finished)

    def ending(finished: Finished) -> Fields:
        used = finished.usage
        durations = _nanoseconds(
            total=used.total_seconds,
            load=call.load_seconds,
            prompt_eval=used.first_token_seconds - used.queue_seconds,
            eval=used.total_seconds - used.first_token_seconds,
        )
        reason = "length" if finished.cause == "length" else "stop"
        counts = {"prompt_eval_count": used.prompt_tokens, "eval_count": used.completion_tokens}
        return {"done": True, "done_reason": reason} | counts | durations | (more_at_end or {})

    if request.stream:
        call.stream_as_lines()
        return lines()
    [whole] = await replies.wait()
    assert whole.finished
    return line(whole, whole.calls) | ending(whole.finished)


def _whole_calls(pieces: list[CallDelta]) -> list[Fields]:
    """One that `num_predict` has cut short is left out."""
    calls = []
    for index, group in groupby(pieces, lambda piece: piece.number):
        _, (call_id, *_), (name, *_), texts = zip(*group, strict=True)
        arguments = read_arguments("".join(texts), f"the call to {name}", "tools")
        if any(texts) and arguments is not None:
            function = {"index": index, "name": name, "arguments": arguments}
            calls.append({"id": call_id, "function": function})
    return calls


def _as_message(said: Fields) -> Fields:
    return {"message": {"role": "assistant"} | said}


def _as_response(said: Fields) -> Fields:
    return {"response": said["content"]} | pick(said, "thinking")


def _heading(call: HttpCall, request: ModelBody) -> Fields:
    return {"model": request.model or call.model, "created_at": datetime.now(UTC).isoformat()}


def _nanoseconds(**seconds: float) -> dict[str, int]:
    return {f"{name}_duration": round(1e9 * value) for name, value in seconds.items()}
