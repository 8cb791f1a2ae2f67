"""The dialect of Hugging Face's Text Generation Inference."""

from collections.abc import Iterator
from typing import Any, Literal

from pydantic import Field

from pipit_model.kernels.sampling import MAX_LOGPROBS, MAX_SEED
from pipit_model.text.tokenizer import Tokenizer
from pipit_server.errors import ServiceError
from pipit_server.piecewise.long_lists import mapped
from pipit_server.rest.dialects.foreign import ForeignBody, grammar_fields, has_field, pick
from pipit_server.rest.http_call import HttpCall
from pipit_server.rest.openapi import example
from pipit_server.rest.routing import Dialect
from pipit_server.service.generate.deltas import Finished, ReplyDelta, Token
from pipit_server.service.generate.native import choose_decoder
from pipit_server.service.generate.schema import GenerateRequest
from pipit_server.service.service import Service
from pipit_server.validation import Text

_NAMES = {"prompt": "inputs", "max_tokens": "max_new_tokens"} | dict.fromkeys(
    ("json_schema", "regex"), "grammar"
)
_ERRORS = {
    "invalid_request": (422, "validation"),
    "too_large": (413, "validation"),
    "internal": (424, "generation"),
}
_FINISH = {"length": "length", "stop_token": "eos_token", "stop_string": "stop_sequence"}
EXAMPLE = example(inputs="Hello, my name is", parameters={"max_new_tokens": 8})


class _TgiGrammar(ForeignBody):
    type: Literal["json", "regex", "json_schema"]
    value: Any


class _TgiParameters(ForeignBody):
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
    grammar: _TgiGrammar | None = None

    @property
    def samples(self) -> bool:
        """TGI samples only if a setting reshapes the distribution."""
        return (
            self.do_sample
            or self.temperature not in (None, 1)
            or self.top_k not in (None, 0)
            or self.top_p not in (None, 1)
        )


class Body(ForeignBody):
    model: Text | None = None
    inputs: Text
    parameters: _TgiParameters = _TgiParameters.parse({"do_sample": True})
    stream: bool = False

    def translate(self) -> GenerateRequest:
        given, stream = self.parameters, self.stream
        fields = pick(dict(given), "max_new_tokens", "temperature", "top_k", "top_p", "stop")
        fields |= pick(dict(given), "repetition_penalty", "frequency_penalty")
        if not given.samples:
            fields["temperature"] = 0
        if given.seed is not None:
            fields["seed"] = given.seed & MAX_SEED
        if stream or given.details or given.decoder_input_details:
            fields["logprobs"] = given.top_n_tokens
        if given.grammar:
            fields |= grammar_fields(given.grammar.type, given.grammar.value, "grammar")
        return GenerateRequest.translated(
            fields | {"prompt": self.inputs},
            _NAMES,
            default_max_tokens=None,
            keep_last=given.truncate,
            score_prompt=given.decoder_input_details and not stream,
        )


def error_format(error: ServiceError) -> tuple[int, Any]:
    status, kind = _ERRORS.get(error.type, (error.http_status, error.type))
    return status, {"error": error.message, "error_type": kind}


dialect = Dialect("TGI", error_format)


@dialect.route("POST /generate_stream", "generate", EXAMPLE)
async def generate_stream(service: Service, call: HttpCall, request: Body) -> Any:
    """One server-sent event for each token."""
    return await generate(service, call, request.model_copy(update={"stream": True}))


@dialect.route("POST /generate", "generate", claim=has_field("inputs"))
async def generate(service: Service, call: HttpCall, request: Body, at_root: bool = False) -> Any:
    """A body with `inputs` is answered in TGI's dialect."""
    given, translated = request.parameters, await call.parse(request.translate)
    model = choose_decoder(service, call, request.model or None)
    replies = await model.generate(call, translated)
    with_prompt = at_root if given.return_full_text is None else given.return_full_text
    writer = _TgiWriter(model.text.tokenizer, given, request.inputs if with_prompt else "")
    if request.stream:
        return (event async for delta in replies.stream() for event in writer.token_events(delta))
    reply = writer.whole(*await replies.wait())
    return [reply] if at_root else reply


class _TgiWriter:
    """TGI leaves a stop string in the text, so this joins the tokens' own texts."""

    def __init__(self, tokenizer: Tokenizer, parameters: _TgiParameters, prefix: str) -> None:
        self._tokenizer, self._parameters, self._prefix = tokenizer, parameters, prefix
        self._tokens: list[Token] = []

    def whole(self, delta: ReplyDelta) -> dict[str, Any]:
        assert delta.began and delta.finished
        given, self._tokens = self._parameters, delta.tokens
        if not (given.details or given.decoder_input_details):
            return {"generated_text": self._joined()}
        details, (ids, logprobs) = self._details(delta.finished), delta.began
        chosen = [None, *(entry.chosen for entry in logprobs)]
        prefill = list(zip(ids, chosen, strict=True)) if given.decoder_input_details else []
        details["prefill"] = mapped(prefill, lambda scored: self._entry(*scored))
        details["tokens"] = mapped(self._tokens, self._token)
        if given.top_n_tokens:
            details["top_tokens"] = mapped(self._tokens, self._top_tokens, given.top_n_tokens)
        return {"generated_text": self._joined(), "details": details}

    def token_events(self, delta: ReplyDelta) -> Iterator[dict[str, Any]]:
        """Gives one event for each token. The last also has the whole text."""
        ending = delta.finished
        for token in delta.tokens:
            self._tokens.append(token)
            sent: dict[str, Any] = {"index": len(self._tokens), "token": self._token(token)}
            sent |= {"generated_text": None, "details": None}
            if self._parameters.top_n_tokens:
                sent["top_tokens"] = self._top_tokens(token)
            if ending and len(self._tokens) == ending.usage.completion_tokens:
                sent["generated_text"] = self._joined()
                if self._parameters.details:
                    lengths = {"input_length": ending.usage.prompt_tokens}
                    sent["details"] = self._details(ending) | lengths
            yield sent

    def _joined(self) -> str:
        return self._prefix + "".join(token.text for token in self._tokens)

    def _details(self, finished: Finished) -> dict[str, Any]:
        given = self._parameters
        return {
            "finish_reason": _FINISH[finished.cause],
            "generated_tokens": finished.usage.completion_tokens,
            "seed": (given.seed or finished.seed) if given.samples else None,
        }

    def _entry(self, token: int, logprob: float | None) -> dict[str, Any]:
        is_special = token in self._tokenizer.special_ids
        text = self._tokenizer.piece(token)
        return {"id": token, "text": text, "logprob": logprob, "special": is_special}

    def _token(self, token: Token) -> dict[str, Any]:
        entry = self._entry(token.id, token.logprobs.chosen if token.logprobs else None)
        return entry if entry["special"] else entry | {"text": token.text}

    def _top_tokens(self, token: Token) -> list[dict[str, Any]]:
        return [self._entry(*pair) for pair in (token.logprobs.top if token.logprobs else [])]
