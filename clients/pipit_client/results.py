"""What calls return. Each reader ignores the fields that a newer server may add."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Generic, Literal, TypeVar

from pipit_client.options import Message

T = TypeVar("T")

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
class ToolCall:
    """In a delta, `arguments` is what has been added, and only the first has an id and a name."""

    index: int
    id: str
    name: str
    arguments: str  # an object, as JSON text


@dataclass(frozen=True)
class Delta:
    """What a streamed reply has gained. `text` is empty while a character is incomplete."""

    text: str
    token_ids: list[int]
    logprobs: list[TokenLogprobs]
    reasoning: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)


@dataclass(frozen=True)
class Completion:
    text: str
    token_ids: list[int]
    logprobs: list[TokenLogprobs]  # empty unless they were asked for
    finish_reason: Literal["stop", "length", "tool_calls"]
    seed: int
    usage: Usage
    timing: Timing
    id: str
    model: str
    model_version: str
    reasoning: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)

    @property
    def message(self) -> Message:
        """The reply as the next turn of its chat."""
        calls = [
            {"id": call.id, "function": {"name": call.name, "arguments": call.arguments}}
            for call in self.tool_calls
        ]
        return Message(
            role="assistant", content=self.text, reasoning=self.reasoning, tool_calls=calls
        )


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
class Entity:
    label: str
    score: float
    text: str
    start: int  # in characters
    end: int


@dataclass(frozen=True)
class Classification(ScoredLabel):
    top: list[ScoredLabel]
    logits: list[float]  # empty unless they were asked for
    model: str
    model_version: str
    truncated: bool = False  # a text was cut to fit
    warnings: list[str] = field(default_factory=list)  # about cells unlike those of training
    notes: list[str] = field(default_factory=list)  # about the item's whole file
    error: str | None = None  # why it was skipped; then its label is empty and its index -1
    # A token classifier gives these in place of a label, which is then empty too.
    entities: list[Entity] = field(default_factory=list)


@dataclass(frozen=True)
class Embeddings(Generic[T]):
    vectors: T  # one for each text: lists from a client, and a float32 array from the library
    truncated: list[int]  # the texts that were cut to fit
    prompt_tokens: int
    model: str
    model_version: str


@dataclass(frozen=True)
class RankedText:
    index: int  # its place in the request
    score: float
    truncated: bool
    model: str
    model_version: str


@dataclass(frozen=True)
class Column:
    name: str
    type: str  # number, date or category
    example: str  # a cell that it accepts
    categories: list[str]
    least: float | None  # of the numbers that it was trained on
    most: float | None


@dataclass(frozen=True)
class Model:
    name: str
    kind: str  # decoder, mlp, cnn, resnet, vit, embedding, reranker, text- or token-classifier
    source: str
    version: str
    parameters: int
    dtype: str
    chat: bool
    context_length: int | None  # of a model of text
    columns: list[str]  # of a classifier of rows
    image_shape: list[int]  # of a classifier of pictures: channels, height and width
    dimensions: int | None = None  # of an embedding model
    column_details: list[Column] = field(default_factory=list)  # one for each of `columns`
    text_column: str | None = None  # that held the texts, if Pipit trained it on them
    truncate: bool = False  # an encoder cuts a text that is too long, unless a call says not to
    # A language model's sampling, where a call with a prompt, or with a chat, sets nothing.
    prompt_defaults: dict[str, float] = field(default_factory=dict)
    chat_defaults: dict[str, float] = field(default_factory=dict)
    draft: str | None = None  # the model that guesses tokens for it
    draft_acceptance: float | None = None  # the share of guessed tokens that were right
    on_demand: bool = False  # its first request loads it, and it is never a default
    loaded: bool = True


def read_delta(fields: Fields) -> Delta:
    logprobs = [
        _read(TokenLogprobs, token, top=_read_all(ScoredToken, token["top"]))
        for token in fields.get("logprobs", ())
    ]
    calls = [
        _read(ToolCall, {"id": "", "name": "", **call, **call["function"]})
        for call in fields.get("tool_calls", ())
    ]
    return _read(Delta, fields, logprobs=logprobs, tool_calls=calls)


def read_completion(fields: Fields, whole: Delta | None = None) -> Completion:
    """For a stream, `fields` is the last event and `whole` is all the deltas joined."""
    usage = _read(Usage, {"truncated_tokens": 0, **fields["usage"]})
    seed = int(fields["seed"])  # protobuf spells 64-bit numbers as text
    joined = {**fields, **vars(whole or read_delta(fields))}
    return _read(Completion, joined, seed=seed, usage=usage, timing=_read(Timing, fields["timing"]))


def read_tokenized(fields: Fields) -> Tokenized:
    return _read(Tokenized, fields, pieces=_read_all(Piece, fields.get("pieces", ())))


def read_classifications(fields: Fields) -> list[Classification]:
    shared = {name: fields[name] for name in ("model", "model_version")}
    shared["notes"] = list(fields.get("notes", ()))

    def read(result: Fields) -> Classification:
        if error := result.get("error"):
            return Classification("", -1, 0, [], [], **shared, error=error["message"])
        if not (result.get("label") or result.get("score")):  # protobuf sends them empty
            entities = [_read(Entity, entity) for entity in result.get("entities", ())]
            was_cut = result.get("truncated", False)
            return Classification("", -1, 0, [], [], **shared, truncated=was_cut, entities=entities)
        top = [ScoredLabel(x["label"], x["index"], x["score"]) for x in result["top"]]
        return _read(Classification, {"logits": [], **result, **shared}, top=top)

    return list(map(read, fields["results"]))


def read_embeddings(fields: Fields) -> Embeddings[list[list[float]]]:
    vectors = [embedding["values"] for embedding in fields["embeddings"]]
    cut = [at for at, embedding in enumerate(fields["embeddings"]) if embedding["truncated"]]
    return _read(Embeddings, fields, vectors=vectors, truncated=cut)


def read_ranking(fields: Fields) -> list[RankedText]:
    return [_read(RankedText, {**fields, **result}) for result in fields["results"]]


def read_models(fields: Fields) -> list[Model]:
    return list(map(read_model, fields["models"]))


def read_model(fields: Fields) -> Model:
    """REST leaves out what does not apply to a model's kind, and gRPC sends it as 0 or empty."""
    known = {"chat": False, "columns": [], "image_shape": [], **fields}
    known |= {name: dict(fields.get(name, {})) for name in ("prompt_defaults", "chat_defaults")}
    optional = "context_length", "dimensions", "text_column", "draft"
    unset = {name: fields.get(name) or None for name in optional}
    plain: Fields = {"categories": [], "least": None, "most": None}
    details = [_read(Column, {**plain, **column}) for column in fields.get("column_details", ())]
    return _read(Model, known | unset, parameters=int(fields["parameters"]), column_details=details)


def _read(kind: type[T], fields: Fields, /, **given: Any) -> T:
    """Builds a dataclass. `given` beats `fields`, and the class's defaults fill any gaps."""
    names = kind.__dataclass_fields__  # type: ignore[attr-defined]
    return kind(**{name: fields[name] for name in names if name in fields} | given)


def _read_all(kind: type[T], items: Iterable[Fields]) -> list[T]:
    return [_read(kind, item) for item in items]
