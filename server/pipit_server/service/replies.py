"""The native API's replies, as the plain values that both REST and gRPC send."""

from functools import partial
from typing import Any

import numpy as np

from pipit_model.tokenizer import Tokenizer
from pipit_server.service.calls import Call
from pipit_server.service.classify_inputs import ClassifyOptions
from pipit_server.service.errors import TooLarge
from pipit_server.service.generation import Delta
from pipit_server.service.schema import GenerateRequest
from pipit_server.service.served_classifier import Classified
from pipit_server.service.served_decoder import ServedDecoder
from pipit_server.service.served_model import run_by_size
from pipit_server.service.text_model import Tokenized

Fields = dict[str, Any]

_MOST_SCORES = 1_000_000


def generate_reply(
    call: Call, model: ServedDecoder, request: GenerateRequest, delta: Delta
) -> Fields:
    """A stream's event. A whole reply is a delta that holds everything."""
    reply: Fields = {"text": delta.text, "token_ids": [token.id for token in delta.tokens]}
    if request.prompts is not None:
        reply["index"] = delta.reply
    if request.logprobs is not None:
        tokenizer = model.text.tokenizer
        reply["logprobs"] = [
            _scored(tokenizer, token.id, token.logprobs.chosen)
            | {"top": [_scored(tokenizer, *rival) for rival in token.logprobs.top]}
            for token in delta.tokens
            if token.logprobs
        ]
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


def tokenize_reply(model: ServedDecoder, tokenized: Tokenized) -> Fields:
    ids, pieces = tokenized
    reply: Fields = {"tokens": ids, "count": len(ids), "max_model_len": model.context_length}
    if pieces is not None:
        reply["pieces"] = [piece._asdict() for piece in pieces]
    return reply


async def classify_reply(result: Classified, options: ClassifyOptions) -> Fields:
    listed = min(options.top_k, len(result.model.checkpoint.labels)) + 1
    size = len(result.logits) * listed + (result.logits.size if options.logits else 0)
    if size > _MOST_SCORES:
        raise TooLarge(
            f"the reply would hold {size:,} scores, and the limit is {_MOST_SCORES:,}: "
            "send fewer items, or lower `top_k`"
        )
    return await run_by_size(size, partial(_classify_reply, result, options))


def _classify_reply(result: Classified, options: ClassifyOptions) -> Fields:
    model, logits, scores = result
    labels = model.checkpoint.labels
    ranked = np.argsort(-scores.probabilities, axis=1, kind="stable")
    tops = ranked[:, : min(options.top_k, len(labels))].tolist()
    results = []
    for item, (own, winner) in enumerate(zip(scores.probabilities, scores.winners, strict=True)):
        best, *top = (
            {"label": labels[index], "index": index, "score": float(own[index])}
            for index in (int(winner), *tops[item])
        )
        raw = {"logits": logits[item].tolist()} if options.logits else {}
        results.append(best | {"top": top} | raw)
    return {"model": model.name, "model_version": model.version, "results": results}


def _scored(tokenizer: Tokenizer, token: int, logprob: float) -> Fields:
    return {"id": token, "text": tokenizer.piece(token), "logprob": logprob}
