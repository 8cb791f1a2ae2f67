"""Pipit's own text calls, with the replies that REST, gRPC and the library all give."""

from collections.abc import AsyncIterator
from functools import partial
from typing import Any

from pipit_model.text.tokenizer import Tokenizer
from pipit_server.piecewise.long_lists import VALUES_AT_ONCE, mapped
from pipit_server.service.admission.call import Call
from pipit_server.service.generate.events import Delta, Finished, Reasoning, Text, Token, ToolCall
from pipit_server.service.generate.schema import GenerateRequest
from pipit_server.service.generate.served import ServedDecoder
from pipit_server.service.service import Service

Fields = dict[str, Any]


def choose_decoder(
    service: Service, call: Call, name: str | None, chat: object = None
) -> ServedDecoder:
    return service.catalogue.choose(
        call, ServedDecoder, name, lambda own: not chat or own.can_chat()
    )


async def generate(
    service: Service, call: Call, request: GenerateRequest
) -> Fields | AsyncIterator[Fields]:
    """Continue a prompt or a chat."""
    model = choose_decoder(service, call, request.model, request.messages)
    replies = await model.generate(call, request)
    reply = partial(render, call, model, request)
    if request.stream:
        return (reply(delta) async for delta in replies.stream())
    deltas = await replies.wait()
    if request.prompts is None:
        return reply(deltas[0])
    return {"results": mapped(deltas, reply, weight=VALUES_AT_ONCE)}


def render(call: Call, model: ServedDecoder, request: GenerateRequest, delta: Delta) -> Fields:
    reply: Fields = {} if request.prompts is None else {"index": delta.reply}
    for event in delta.events:
        match event:
            case Text(text, tokens):
                reply |= {"text": text, "token_ids": [token.id for token in tokens]}
                if request.logprobs is not None:
                    with_rivals = partial(_with_rivals, model.text.tokenizer)
                    reply["logprobs"] = mapped(tokens, with_rivals, weight=request.logprobs + 1)
            case Reasoning(text):
                reply["reasoning"] = text
            case ToolCall():
                reply.setdefault("tool_calls", []).append(event.fields())
            case Finished():
                if request.tools and not request.stream:
                    reply.setdefault("tool_calls", [])
                names = {"id": call.id, "model": model.name, "model_version": model.version}
                reply = names | reply | _ending(event, request.truncate)
    return reply


def _ending(finished: Finished, truncates: bool) -> Fields:
    own = finished.usage
    usage = {
        "prompt_tokens": own.prompt_tokens,
        "completion_tokens": own.completion_tokens,
        "cached_tokens": own.cached_tokens,
    }
    return {
        "finish_reason": finished.finish_reason,
        "seed": finished.seed,
        "usage": usage | ({"truncated_tokens": own.truncated_tokens} if truncates else {}),
        "timing": {
            "queue_ms": round(1000 * own.queue_seconds, 2),
            "first_token_ms": round(1000 * own.first_token_seconds, 2),
            "total_ms": round(1000 * own.total_seconds, 2),
        },
    }


def _with_rivals(tokenizer: Tokenizer, token: Token) -> Fields:
    assert token.logprobs
    top = [_scored(tokenizer, *rival) for rival in token.logprobs.top]
    return _scored(tokenizer, token.id, token.logprobs.chosen) | {"top": top}


def _scored(tokenizer: Tokenizer, token: int, logprob: float) -> Fields:
    return {"id": token, "text": tokenizer.piece(token), "logprob": logprob}
