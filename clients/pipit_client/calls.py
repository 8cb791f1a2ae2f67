"""Each call's arguments, request and result, written once for the blocking and the async client."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from operator import itemgetter
from typing import Any, Generic, TypeVar, Unpack

from pipit_client import results
from pipit_client.errors import InvalidRequest
from pipit_client.items import classify_fields
from pipit_client.options import (
    Chat,
    ClassifyTextOptions,
    EmbedOptions,
    GenerateOptions,
    OnError,
    Prompt,
    RerankOptions,
    encoder_fields,
    generate_fields,
    plain,
    text_fields,
)
from pipit_client.results import (
    Classification,
    Completion,
    Embeddings,
    Fields,
    Model,
    RankedText,
    Tokenized,
)

T = TypeVar("T")


@dataclass(frozen=True)
class Prepared(Generic[T]):
    """A request that has yet to be sent, and how to read its reply."""

    operation: str  # the name of the gRPC method, from which the REST route follows
    fields: Fields
    timeout: float | None
    read: Callable[[Fields], T]


def generate(
    prompt: Prompt,
    *,
    model: str | None = None,
    timeout: float | None = None,
    **options: Unpack[GenerateOptions],
) -> Prepared[Completion]:
    """Continues a text, or a list of token ids."""
    fields = generate_fields(prompt, model, options)
    return Prepared("Generate", fields, timeout, results.read_completion)


def chat(
    messages: Chat,
    *,
    model: str | None = None,
    timeout: float | None = None,
    **options: Unpack[GenerateOptions],
) -> Prepared[Completion]:
    """Answers a chat, through the model's template."""
    if not messages or not all(isinstance(message, Mapping) for message in messages):
        example = '[{"role": "user", "content": "Hello"}]'
        raise InvalidRequest(f"`messages` must be a list such as {example}", "messages")
    fields = generate_fields(messages, model, options)
    return Prepared("Generate", fields, timeout, results.read_completion)


def tokenize(
    prompt: str | Chat,
    *,
    model: str | None = None,
    timeout: float | None = None,
    pieces: bool = False,
    parse_special: bool = True,
    add_special_tokens: bool = True,
    json_schema: Mapping[str, Any] | None = None,
) -> Prepared[Tokenized]:
    """The ids of a text or a chat. `pieces` adds each token's text and place.

    Without `model`, they are the ids that `generate` would read. Name an encoder for its ids.
    """
    special = {"parse_special": parse_special, "add_special_tokens": add_special_tokens}
    fields = text_fields(prompt, model=model, pieces=pieces, json_schema=json_schema, **special)
    return Prepared("Tokenize", fields, timeout, results.read_tokenized)


def detokenize(
    tokens: Sequence[int], *, model: str | None = None, timeout: float | None = None
) -> Prepared[str]:
    """The text that the token ids spell."""
    fields = {"tokens": plain(tokens), "model": model}
    return Prepared("Detokenize", fields, timeout, itemgetter("text"))


def classify(
    items: object,
    *,
    model: str | None = None,
    timeout: float | None = None,
    top_k: int = 5,
    logits: bool = False,
    on_error: OnError | None = None,
    encoding: str | None = None,
) -> Prepared[list[Classification]]:
    """One result for each picture or row, in order. `items` is one of them, or several.

    A picture is a path, a file's bytes, a Pillow image or a uint8 array (height, width,
    channels). A row is a list of cells or a dict keyed by column. A 2-D array, a DataFrame
    and a CSV, .xlsx or Parquet file hold rows. With `on_error="skip"`, a bad item's result has
    an `error`, and the call goes on.
    """
    fields = classify_fields(
        items, model=model, top_k=top_k, logits=logits, on_error=on_error, encoding=encoding
    )
    return Prepared("Classify", fields, timeout, results.read_classifications)


def classify_texts(
    texts: str | Iterable[str | Sequence[str]],
    *,
    model: str | None = None,
    timeout: float | None = None,
    **options: Unpack[ClassifyTextOptions],
) -> Prepared[list[Classification]]:
    """One result for each text or pair of texts, in order."""
    fields = encoder_fields(texts, options, ClassifyTextOptions, model=model)
    return Prepared("Classify", fields, timeout, results.read_classifications)


def embed(
    texts: str | Iterable[str],
    *,
    model: str | None = None,
    timeout: float | None = None,
    **options: Unpack[EmbedOptions],
) -> Prepared[Embeddings[list[list[float]]]]:
    """One vector for each text, in order."""
    fields = encoder_fields(texts, options, EmbedOptions, model=model)
    return Prepared("Embed", fields, timeout, results.read_embeddings)


def rerank(
    query: str,
    texts: Iterable[str],
    *,
    model: str | None = None,
    timeout: float | None = None,
    **options: Unpack[RerankOptions],
) -> Prepared[list[RankedText]]:
    """The texts, from the best answer to the query to the worst."""
    fields = encoder_fields(texts, options, RerankOptions, query=query, model=model)
    return Prepared("Rerank", fields, timeout, results.read_ranking)


def models(*, timeout: float | None = None) -> Prepared[list[Model]]:
    """The models that the server has loaded."""
    return Prepared("ListModels", {}, timeout, results.read_models)


def load_model(name: str, source: str, *, timeout: float | None = None) -> Prepared[Model]:
    """Serves a hub id or a folder of the server's as `name`. Needs the admin key."""
    return Prepared("LoadModel", {"name": name, "source": source}, timeout, results.read_model)


def unload_model(name: str, *, timeout: float | None = None) -> Prepared[None]:
    """Stops serving a model. Needs the admin key."""
    return Prepared("UnloadModel", {"name": name}, timeout, lambda _: None)
