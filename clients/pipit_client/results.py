"""What calls return. Each reader ignores the fields that a newer server may add."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

Fields = Mapping[str, Any]


@dataclass(frozen=True)
class ScoredToken:
    id: int
    text: str
    logprob: float


@dataclass(frozen=True)
class TokenLogprobs(ScoredToken):
    top: list[ScoredToken]  # the likeliest tokens at its place, best first


@dataclass(frozen=True)
class Usage:
    prompt_tokens: int
    completion_tokens: int
    cached_tokens: int
    truncated_tokens: int


@dataclass(frozen=True)
class Timing:
    """From the request's arrival at the server."""

    queue_ms: float
    first_token_ms: float
    total_ms: float


@dataclass(frozen=True)
class Delta:
    """What a streamed reply has gained. `text` is empty while a character is incomplete."""

    text: str
    token_ids: list[int]
    logprobs: list[TokenLogprobs]


@dataclass(frozen=True)
class Completion:
    text: str
    token_ids: list[int]
    logprobs: list[TokenLogprobs]  # empty unless they were asked for
    finish_reason: Literal["stop", "length"]
    seed: int
    usage: Usage
    timing: Timing
    id: str
    model: str
    model_version: str


@dataclass(frozen=True)
class Piece:
    id: int
    text: str
    start: int  # in characters
    end: int


@dataclass(frozen=True)
class Tokenized:
    tokens: list[int]
    max_model_len: int
    pieces: list[Piece]  # empty unless they were asked for


@dataclass(frozen=True)
class ScoredLabel:
    label: str
    index: int
    score: float


@dataclass(frozen=True)
class Classification(ScoredLabel):
    top: list[ScoredLabel]
    logits: list[float]  # empty unless they were asked for
    model: str
    model_version: str


@dataclass(frozen=True)
class Model:
    name: str
    kind: str  # "decoder", "mlp", "cnn" or "resnet"
    source: str
    version: str
    parameters: int
    dtype: str
    chat: bool
    context_length: int | None  # of a decoder
    columns: list[str]  # of a classifier of rows
    image_shape: list[int]  # of a classifier of pictures: channels, height and width


def read_delta(fields: Fields) -> Delta:
    logprobs = [
        TokenLogprobs(own["id"], own["text"], own["logprob"], list(map(_read_token, own["top"])))
        for own in fields.get("logprobs", ())
    ]
    return Delta(fields["text"], fields["token_ids"], logprobs)


def read_completion(fields: Fields, whole: Delta | None = None) -> Completion:
    """For a stream, `fields` is the last event and `whole` is all the deltas joined."""
    whole, usage, timing = whole or read_delta(fields), fields["usage"], fields["timing"]
    return Completion(
        whole.text,
        whole.token_ids,
        whole.logprobs,
        fields["finish_reason"],
        int(fields["seed"]),  # protobuf spells 64-bit numbers as text
        Usage(
            usage["prompt_tokens"],
            usage["completion_tokens"],
            usage["cached_tokens"],
            usage.get("truncated_tokens", 0),
        ),
        Timing(timing["queue_ms"], timing["first_token_ms"], timing["total_ms"]),
        fields["id"],
        fields["model"],
        fields["model_version"],
    )


def read_tokenized(fields: Fields) -> Tokenized:
    pieces = [Piece(p["id"], p["text"], p["start"], p["end"]) for p in fields.get("pieces", ())]
    return Tokenized(fields["tokens"], fields["max_model_len"], pieces)


def read_classifications(fields: Fields) -> list[Classification]:
    return [
        Classification(
            own["label"],
            own["index"],
            own["score"],
            [ScoredLabel(top["label"], top["index"], top["score"]) for top in own["top"]],
            own.get("logits", []),
            fields["model"],
            fields["model_version"],
        )
        for own in fields["results"]
    ]


def read_model(fields: Fields) -> Model:
    return Model(
        fields["name"],
        fields["kind"],
        fields["source"],
        fields["version"],
        int(fields["parameters"]),
        fields["dtype"],
        fields.get("chat", False),
        fields.get("context_length") or None,
        fields.get("columns", []),
        fields.get("image_shape", []),
    )


def _read_token(fields: Fields) -> ScoredToken:
    return ScoredToken(fields["id"], fields["text"], fields["logprob"])
