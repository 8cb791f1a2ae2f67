"""The blocking client. async_client.py mirrors it."""

import time
from collections.abc import Generator, Iterable, Mapping, Sequence
from contextlib import closing
from typing import TYPE_CHECKING, Any, Self, Unpack

from pipit_client import results
from pipit_client.base import BaseClient
from pipit_client.errors import PipitError
from pipit_client.items import classify_fields
from pipit_client.options import (
    Chat,
    ClassifyTextOptions,
    EmbedOptions,
    GenerateOptions,
    OnError,
    Operation,
    Prompt,
    RerankOptions,
    encoder_fields,
    generate_fields,
    plain,
    require_chat,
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
from pipit_client.streams import Stream

if TYPE_CHECKING:
    from pipit_client.rest import RestTransport  # noqa: F401
    from pipit_client.rpc import RpcTransport  # noqa: F401


class Client(BaseClient["RestTransport | RpcTransport"]):
    """Calls a Pipit server. Threads may share one.

    The URL's scheme picks the transport: http, https, grpc or grpcs. `timeout` is the seconds that
    a call may take, with its retries. A call that is refused as overloaded or unavailable is tried
    `retries` more times. `tls_ca` replaces the system's authorities, and `tls_cert` and `tls_key`
    identify this client. Without `model`, a call gets the first model that can take its input.
    """

    _transports = "pipit_client.rest:RestTransport", "pipit_client.rpc:RpcTransport"

    def generate(
        self,
        prompt: Prompt,
        *,
        model: str | None = None,
        timeout: float | None = None,
        **options: Unpack[GenerateOptions],
    ) -> Completion:
        """Continues a text, or a list of token ids."""
        fields = generate_fields(prompt, model, options)
        return results.read_completion(self._call("generate", fields, timeout))

    def chat(
        self,
        messages: Chat,
        *,
        model: str | None = None,
        timeout: float | None = None,
        **options: Unpack[GenerateOptions],
    ) -> Completion:
        """Answers a chat, through the model's template."""
        fields = generate_fields(require_chat(messages), model, options)
        return results.read_completion(self._call("generate", fields, timeout))

    def stream(
        self,
        prompt: Prompt | Chat,
        *,
        model: str | None = None,
        timeout: float | None = None,
        **options: Unpack[GenerateOptions],
    ) -> Stream:
        """As `generate` or `chat`, but gives the reply as it grows."""
        return Stream(self._events(generate_fields(prompt, model, options), timeout))

    def tokenize(
        self,
        prompt: str | Chat,
        *,
        model: str | None = None,
        timeout: float | None = None,
        pieces: bool = False,
        parse_special: bool = True,
        add_special_tokens: bool = True,
        json_schema: Mapping[str, Any] | None = None,
    ) -> Tokenized:
        """The ids of a text or a chat. `pieces` adds each token's text and place.

        Without `model`, they are the ids that `generate` would read. Name an encoder for its ids.
        """
        special = {"parse_special": parse_special, "add_special_tokens": add_special_tokens}
        fields = text_fields(prompt, model=model, pieces=pieces, json_schema=json_schema, **special)
        return results.read_tokenized(self._call("tokenize", fields, timeout))

    def detokenize(
        self, tokens: Sequence[int], *, model: str | None = None, timeout: float | None = None
    ) -> str:
        fields = {"tokens": plain(tokens), "model": model}
        return str(self._call("detokenize", fields, timeout)["text"])

    def classify(
        self,
        items: object,
        *,
        model: str | None = None,
        timeout: float | None = None,
        top_k: int = 5,
        logits: bool = False,
        on_error: OnError | None = None,
        encoding: str | None = None,
    ) -> list[Classification]:
        """One result for each picture or row, in order. `items` is one of them, or several.

        A picture is a path, a file's bytes, a Pillow image or a uint8 array (height, width,
        channels). A row is a list of cells or a dict keyed by column. A 2-D array, a DataFrame
        and a CSV, .xlsx or Parquet file hold rows. With `on_error="skip"`, a bad item's result has
        an `error`, and the call goes on.
        """
        fields = classify_fields(
            items, model=model, top_k=top_k, logits=logits, on_error=on_error, encoding=encoding
        )
        return results.read_classifications(self._call("classify", fields, timeout))

    def classify_texts(
        self,
        texts: str | Iterable[str | Sequence[str]],
        *,
        model: str | None = None,
        timeout: float | None = None,
        **options: Unpack[ClassifyTextOptions],
    ) -> list[Classification]:
        """One result for each text or pair of texts, in order."""
        fields = encoder_fields(texts, options, ClassifyTextOptions, model=model)
        return results.read_classifications(self._call("classify", fields, timeout))

    def embed(
        self,
        texts: str | Iterable[str],
        *,
        model: str | None = None,
        timeout: float | None = None,
        **options: Unpack[EmbedOptions],
    ) -> Embeddings[list[list[float]]]:
        """One vector for each text, in order."""
        fields = encoder_fields(texts, options, EmbedOptions, model=model)
        return results.read_embeddings(self._call("embed", fields, timeout))

    def rerank(
        self,
        query: str,
        texts: Iterable[str],
        *,
        model: str | None = None,
        timeout: float | None = None,
        **options: Unpack[RerankOptions],
    ) -> list[RankedText]:
        """The texts, from the best answer to the query to the worst."""
        fields = encoder_fields(texts, options, RerankOptions, query=query, model=model)
        return results.read_ranking(self._call("rerank", fields, timeout))

    def models(self, *, timeout: float | None = None) -> list[Model]:
        reply = self._call("models", {}, timeout)
        return [results.read_model(model) for model in reply["models"]]

    def load_model(self, name: str, source: str, *, timeout: float | None = None) -> Model:
        """Serves a hub id or a folder of the server's as `name`. Needs the admin key."""
        return results.read_model(self._call("load", {"name": name, "source": source}, timeout))

    def unload_model(self, name: str, *, timeout: float | None = None) -> None:
        """Needs the admin key."""
        self._call("unload", {"name": name}, timeout)

    def close(self) -> None:
        self._transport.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _call(self, operation: Operation, fields: Fields, timeout: float | None) -> Fields:
        attempts = self._attempts.afresh(timeout)
        while True:
            try:
                return self._transport.call(operation, fields, attempts)
            except PipitError as error:
                time.sleep(attempts.pause_after(error))

    def _events(self, fields: Fields, timeout: float | None) -> Generator[Fields, None, None]:
        attempts = self._attempts.afresh(timeout)
        while True:
            try:
                with closing(self._transport.stream(fields, attempts)) as events:
                    for event in events:
                        attempts.forbid_retries()
                        yield event
                return
            except PipitError as error:
                time.sleep(attempts.pause_after(error))
