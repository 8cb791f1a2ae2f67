"""The native API's replies, as the plain values that both REST and gRPC send."""

from functools import partial
from typing import Any

from pipit_model.tokenizer import Tokenizer
from pipit_server.service.calls import Call
from pipit_server.service.generation import Delta, Token
from pipit_server.service.long_lists import mapped, piecewise
from pipit_server.service.schema import GenerateRequest
from pipit_server.service.served_classifier import Classified
from pipit_server.service.served_decoder import ServedDecoder
from pipit_server.service.text_model import Tokenized

Fields = dict[str, Any]


def generate_reply(
    call: Call, model: ServedDecoder, request: GenerateRequest, delta: Delta
) -> Fields:
    """A stream's event. A whole reply is a delta that holds everything."""
    reply: Fields = {"text": delta.text, "token_ids": [token.id for token in delta.tokens]}
    if request.prompts is not None:
        reply["index"] = delta.reply
    if request.logprobs is not None:
        with_rivals = partial(_with_rivals, model.text.tokenizer)
        reply["logprobs"] = mapped(delta.tokens, with_rivals, weight=request.logprobs + 1)
    if (summary := delta.summary) is None:
        return reply
    usage = {
        "prompt_tokens": summary.prompt_tokens,
        "completion_tokens": summary.completion_tokens,
        "cached_tokens": summary.cached_tokens,
    }
    if request.truncate:
        usage["truncated_tokens"] = summary.truncated_tokens
    return {
        "id": call.id,
        "model": model.name,
        "model_version": model.version,
        **reply,
        "finish_reason": summary.finish_reason,
        "seed": summary.seed,
        "usage": usage,
        "timing": {
            "queue_ms": round(1000 * summary.queue_seconds, 2),
            "first_token_ms": round(1000 * summary.first_token_seconds, 2),
            "total_ms": round(1000 * summary.total_seconds, 2),
        },
    }


def tokenize_reply(model: ServedDecoder, tokenized: Tokenized, with_pieces: bool) -> Fields:
    ids, starts, ends = tokenized

    def piece(at: int) -> Fields:
        text = model.text.tokenizer.piece(ids[at])
        return {"id": ids[at], "text": text, "start": starts[at], "end": ends[at]}

    reply = {"tokens": piecewise(ids, list), "count": len(ids)}
    reply["max_model_len"] = model.context_length
    return reply | ({"pieces": mapped(range(len(ids)), piece)} if with_pieces else {})


def classify_reply(result: Classified) -> Fields:
    model, outputs = result
    labels, ranked, logits = model.checkpoint.labels, outputs["ranked"], outputs.get("logits")

    def describe(item: int) -> Fields:
        scored = zip(ranked[item].tolist(), outputs["ranked_scores"][item].tolist(), strict=True)
        best, *top = ({"label": labels[i], "index": i, "score": score} for i, score in scored)
        return best | {"top": top} | ({} if logits is None else {"logits": logits[item].tolist()})

    weight = ranked.shape[1] + (0 if logits is None else logits.shape[1])
    results = mapped(range(len(ranked)), describe, weight)
    return {"model": model.name, "model_version": model.version, "results": results}


def _with_rivals(tokenizer: Tokenizer, token: Token) -> Fields:
    assert token.logprobs
    top = [_scored(tokenizer, *rival) for rival in token.logprobs.top]
    return _scored(tokenizer, token.id, token.logprobs.chosen) | {"top": top}


def _scored(tokenizer: Tokenizer, token: int, logprob: float) -> Fields:
    return {"id": token, "text": tokenizer.piece(token), "logprob": logprob}
