"""The dialect of Hugging Face's Text Generation Inference."""

from collections.abc import AsyncIterator
from typing import Any, Literal

from fastapi import APIRouter, Request, Response
from pydantic import Field

from pipit_model.sampling import MAX_LOGPROBS, MAX_SEED
from pipit_server.rest.dialects import Dialect, pick, reworded
from pipit_server.rest.exchange import STATUS, EventStream, Exchange, Handled
from pipit_server.rest.grammar_fields import grammar_fields
from pipit_server.rest.openapi import documented
from pipit_server.service.errors import ServiceError
from pipit_server.service.generation import Delta, Generation, Summary, Token
from pipit_server.service.long_lists import mapped
from pipit_server.service.orders import Extras
from pipit_server.service.schema import GenerateRequest, TokenizeRequest
from pipit_server.service.text_model import TextModel
from pipit_server.service.validation import Text

router = APIRouter(tags=["TGI"])

_NAMES = {"prompt": "inputs", "max_tokens": "max_new_tokens"} | dict.fromkeys(
    ("json_schema", "regex"), "grammar"
)
_ERRORS = {
    "invalid_request": (422, "validation"),
    "too_large": (413, "validation"),
    "internal": (424, "generation"),
}
_FINISH = {"length": "length", "stop_token": "eos_token", "stop_string": "stop_sequence"}
EXAMPLE = {"Greedy": {"inputs": "Hello, my name is", "parameters": {"max_new_tokens": 8}}}


class _Grammar(Dialect):
    type: Literal["json", "regex", "json_schema"]
    value: Any


class _Parameters(Dialect):
    unsupported = {
        "best_of": (1,),
        "typical_p": (1,),
        "watermark": (False,),
        "adapter_id": (),
    }
    synonyms = {"stop_sequences": "stop"}

    # Those typed Any are validated as the native fields that they become.
    max_new_tokens: Any = None
    temperature: Any = None
    top_k: Any = None
    top_p: Any = None
    repetition_penalty: Any = None
    frequency_penalty: Any = None
    stop: Any = None
    do_sample: bool = False
    seed: int | None = Field(None, ge=0, lt=2**64)
    truncate: int | None = Field(None, ge=1)
    return_full_text: bool | None = None
    details: bool = False
    decoder_input_details: bool = False
    top_n_tokens: int = Field(0, ge=0, le=MAX_LOGPROBS)
    grammar: _Grammar | None = None

    @property
    def samples(self) -> bool:
        """TGI samples only if a setting reshapes the distribution."""
        return (
            self.do_sample
            or self.temperature not in (None, 1)
            or self.top_k not in (None, 0)
            or self.top_p not in (None, 1)
        )


class _Body(Dialect):
    inputs: Text
    parameters: _Parameters = _Parameters.parse({"do_sample": True})
    stream: bool = False

    def translate(self, stream: bool) -> tuple[GenerateRequest, Extras]:
        own = self.parameters
        fields = pick(dict(own), "max_new_tokens", "temperature", "top_k", "top_p", "stop")
        fields |= pick(dict(own), "repetition_penalty", "frequency_penalty")
        if not own.samples:
            fields["temperature"] = 0
        if own.seed is not None:
            fields["seed"] = own.seed & MAX_SEED
        if stream or own.details or own.decoder_input_details:
            fields["logprobs"] = own.top_n_tokens
        if own.grammar:
            fields |= grammar_fields(own.grammar.type, own.grammar.value, "grammar")
        extras = Extras(
            default_max_tokens=None,
            keep_last=own.truncate,
            score_prompt=own.decoder_input_details and not stream,
        )
        return GenerateRequest.parse(fields | {"prompt": self.inputs}), extras


def error_format(error: ServiceError) -> tuple[int, Any]:
    status, kind = _ERRORS.get(error.type, (STATUS[error.type], error.type))
    return status, {"error": reworded(error, _NAMES)[0], "error_type": kind}


@router.post("/generate_stream", **documented(EXAMPLE, reply={"token": {"text": " John"}}))
async def generate_stream(request: Request) -> Response:
    """One server-sent event for each token."""
    return Handled(request, "generate", _stream, error_format)


async def _stream(exchange: Exchange) -> Any:
    return await generate(exchange, await exchange.json(), always_stream=True)


async def generate(
    exchange: Exchange, raw: dict[str, Any], *, always_stream: bool = False, at_root: bool = False
) -> Any:
    exchange.error_format = error_format
    body = await exchange.call.parse(_Body.parse, raw)
    own, stream = body.parameters, always_stream or body.stream
    request, extras = await exchange.call.parse(body.translate, stream)
    model = exchange.service.decoder(exchange.call, exchange.request.query_params.get("model"))
    job = await model.generate(exchange.call, request, extras)
    with_prompt = at_root if own.return_full_text is None else own.return_full_text
    writer = _Writer(model.text, own, body.inputs if with_prompt else "")
    if stream:
        return EventStream(writer.events(job.deltas()))
    reply = writer.whole((await job.results())[0], job.replies[0])
    return [reply] if at_root else reply


async def tokenize(exchange: Exchange, raw: dict[str, Any]) -> Any:
    exchange.error_format = error_format
    body = await exchange.call.parse(_Body.parse, raw)
    model = exchange.service.decoder(exchange.call, exchange.request.query_params.get("model"))
    request = TokenizeRequest.parse({"prompt": body.inputs, "pieces": True})
    ids, starts, ends = await model.tokenize(exchange.call, request)

    def piece(at: int) -> dict[str, Any]:
        start, end = starts[at], ends[at]
        return {"id": ids[at], "text": body.inputs[start:end], "start": start, "stop": end}

    return mapped(range(len(ids))[-(body.parameters.truncate or 0) :], piece)


class _Writer:
    """TGI leaves a stop string in the text, so this joins the tokens' own texts."""

    def __init__(self, text: TextModel, parameters: _Parameters, prefix: str) -> None:
        self._tokenizer, self._parameters, self._prefix = text.tokenizer, parameters, prefix

    def whole(self, delta: Delta, generation: Generation) -> dict[str, Any]:
        own = self._parameters
        reply: dict[str, Any] = {"generated_text": self._joined(delta.tokens)}
        if delta.summary and (own.details or own.decoder_input_details):
            scores = [None, *(entry.chosen for entry in generation.prompt_logprobs)]
            prefill = []
            if own.decoder_input_details:
                prefill = list(zip(generation.prompt_ids, scores, strict=True))
            reply["details"] = details = self._details(delta.summary) | {
                "prefill": mapped(prefill, lambda scored: self._entry(*scored)),
                "tokens": mapped(delta.tokens, self._token),
            }
            if own.top_n_tokens:
                details["top_tokens"] = mapped(delta.tokens, self._rivals, own.top_n_tokens)
        return reply

    async def events(self, deltas: AsyncIterator[Delta]) -> AsyncIterator[Any]:
        tokens: list[Token] = []
        async for delta in deltas:
            for token in delta.tokens:
                tokens.append(token)
                event: dict[str, Any] = {"index": len(tokens), "token": self._token(token)}
                event |= {"generated_text": None, "details": None}
                if self._parameters.top_n_tokens:
                    event["top_tokens"] = self._rivals(token)
                if (summary := delta.summary) and len(tokens) == summary.completion_tokens:
                    event["generated_text"] = self._joined(tokens)
                    if self._parameters.details:
                        lengths = {"input_length": summary.prompt_tokens}
                        event["details"] = self._details(summary) | lengths
                yield event

    def _joined(self, tokens: list[Token]) -> str:
        return self._prefix + "".join(token.text for token in tokens)

    def _details(self, summary: Summary) -> dict[str, Any]:
        own = self._parameters
        return {
            "finish_reason": _FINISH[summary.ended_by],
            "generated_tokens": summary.completion_tokens,
            "seed": (own.seed or summary.seed) if own.samples else None,
        }

    def _entry(self, token: int, logprob: float | None) -> dict[str, Any]:
        is_special = token in self._tokenizer.special_ids
        text = self._tokenizer.piece(token)
        return {"id": token, "text": text, "logprob": logprob, "special": is_special}

    def _token(self, token: Token) -> dict[str, Any]:
        entry = self._entry(token.id, token.logprobs.chosen if token.logprobs else None)
        return entry if entry["special"] else entry | {"text": token.text}

    def _rivals(self, token: Token) -> list[dict[str, Any]]:
        return [self._entry(*rival) for rival in (token.logprobs.top if token.logprobs else [])]
