"""Pipit's own text calls, with the replies that REST, gRPC and the library all give."""

from collections.abc import AsyncIterator
from functools import partial
from typing import Any

from pipit_model.text.tokenizer import Tokenizer
from pipit_server.piecewise.long_lists import VALUES_AT_ONCE, mapped
from pipit_server.service.admission.call import Call
from pipit_server.service.generate.deltas import Finished, ReplyDelta, Token
from pipit_server.service.generate.schema import GenerateRequest
from pipit_server.service.generate.served import ServedDecoder
from pipit_server.service.service import Service

Fields = dict[str, Any]


def choose_decoder(
    service: Service, call: Call, name: str | None, chat: object = None
) -> ServedDecoder:
    catalogue = service.catalogue
    # Where no model can chat, the first one says what it lacks.
    defaults = (catalogue.names_for("chat") if chat else []) or catalogue.names_for("generate")
    return catalogue.choose(call, ServedDecoder, name, defaults)


async def generate(
    service: Service, call: Call, request: GenerateRequest
) -> Fields | AsyncIterator[Fields]:
    """Continue a prompt or a chat."""
    call.timeout = request.timeout
    model = choose_decoder(service, call, request.model, request.messages)
    replies = await model.generate(call, request)
    reply = partial(render, call, model, request)
    if request.stream:
        return (reply(delta) async for delta in replies.stream())
    deltas = await replies.wait()
    if request.prompts is None:
        return reply(deltas[0])
    return {"results": mapped(deltas, reply, weight=VALUES_AT_ONCE)}


def render(call: Call, model: ServedDecoder, request: GenerateRequest, delta: ReplyDelta) -> Fields:
    reply: Fields = {} if request.prompts is None else {"index": delta.reply}
    if delta.reasoning:
        reply["reasoning"] = delta.reasoning
    reply |= {"text": delta.text, "token_ids": [token.id for token in delta.tokens]}
    if request.logprobs is not None:
        with_top = partial(_with_top, model.text.tokenizer)
        reply["logprobs"] = mapped(delta.tokens, with_top, weight=request.logprobs + 1)
    if delta.calls or (request.tools and not request.stream):
        reply["tool_calls"] = [tool_call.fields() for tool_call in delta.calls]
    if not delta.finished:
        return reply
    names = {"id": call.id, "model": model.name, "model_version": model.version}
    return names | reply | _ending(delta.finished, request.truncate)


def _ending(finished: Finished, truncates: bool) -> Fields:
    used = finished.usage
    usage = {
        "prompt_tokens": used.prompt_tokens,
        "completion_tokens": used.completion_tokens,
        "cached_tokens": used.cached_tokens,
    }
    return {
        "finish_reason": finished.finish_reason,
        "seed": finished.seed,
        "usage": usage | ({"truncated_tokens": used.truncated_tokens} if truncates else {}),
        "timing": {
            "queue_ms": round(1000 * used.queue_seconds, 2),
            "first_token_ms": round(1000 * used.first_token_seconds, 2),
            "total_ms": round(1000 * used.total_seconds, 2),
        },
    }


def _with_top(tokenizer: Tokenizer, token: Token) -> Fields:
    assert token.logprobs
    top = [_scored(tokenizer, *pair) for pair in token.logprobs.top]
    return _scored(tokenizer, token.id, token.logprobs.chosen) | {"top": top}


def _scored(tokenizer: Tokenizer, token: int, logprob: float) -> Fields:
    return {"id": token, "text": tokenizer.piece(token), "logprob": logprob}
