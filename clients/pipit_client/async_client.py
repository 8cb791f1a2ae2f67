"""The client for asyncio. It mirrors client.py."""

# ruff: noqa: ASYNC109
# `timeout` is as in the blocking client: it also limits retries, and gRPC sends it to the server.

import asyncio
from collections.abc import AsyncGenerator, Iterable, Mapping, Sequence
from contextlib import aclosing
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
from pipit_client.streams import AsyncStream

if TYPE_CHECKING:
    from pipit_client.rest import AsyncRestTransport  # noqa: F401
    from pipit_client.rpc import AsyncRpcTransport  # noqa: F401


class AsyncClient(BaseClient["AsyncRestTransport | AsyncRpcTransport"]):
    """`Client` for asyncio. Cancelling a task cancels its request on the server."""

    _transports = "pipit_client.rest:AsyncRestTransport", "pipit_client.rpc:AsyncRpcTransport"

    async def generate(
        self,
        prompt: Prompt,
        *,
        model: str | None = None,
        timeout: float | None = None,
        **options: Unpack[GenerateOptions],
    ) -> Completion:
        """Continues a text, or a list of token ids."""
        fields = generate_fields(prompt, model, options)
        return results.read_completion(await self._call("generate", fields, timeout))

    async def chat(
        self,
        messages: Chat,
        *,
        model: str | None = None,
        timeout: float | None = None,
        **options: Unpack[GenerateOptions],
    ) -> Completion:
        """Answers a chat, through the model's template."""
        fields = generate_fields(require_chat(messages), model, options)
        return results.read_completion(await self._call("generate", fields, timeout))

    def stream(
        self,
        prompt: Prompt | Chat,
        *,
        model: str | None = None,
        timeout: float | None = None,
        **options: Unpack[GenerateOptions],
    ) -> AsyncStream:
        """As `generate` or `chat`, but gives the reply as it grows."""
        return AsyncStream(self._events(generate_fields(prompt, model, options), timeout))

    async def tokenize(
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
        return results.read_tokenized(await self._call("tokenize", fields, timeout))

    async def detokenize(
        self, tokens: Sequence[int], *, model: str | None = None, timeout: float | None = None
    ) -> str:
        fields = {"tokens": plain(tokens), "model": model}
        return str((await self._call("detokenize", fields, timeout))["text"])

    async def classify(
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
        """One result for each picture or row. `Client.classify` lists what `items` can be."""
        # On a thread, since it may read files and encode pictures.
        fields = await asyncio.to_thread(
            classify_fields,
            items,
            model=model,
            top_k=top_k,
            logits=logits,
            on_error=on_error,
            encoding=encoding,
        )
        return results.read_classifications(await self._call("classify", fields, timeout))

    async def classify_texts(
        self,
        texts: str | Iterable[str | Sequence[str]],
        *,
        model: str | None = None,
        timeout: float | None = None,
        **options: Unpack[ClassifyTextOptions],
    ) -> list[Classification]:
        """One result for each text or pair of texts, in order."""
        fields = encoder_fields(texts, options, ClassifyTextOptions, model=model)
        return results.read_classifications(await self._call("classify", fields, timeout))

    async def embed(
        self,
        texts: str | Iterable[str],
        *,
        model: str | None = None,
        timeout: float | None = None,
        **options: Unpack[EmbedOptions],
    ) -> Embeddings[list[list[float]]]:
        """One vector for each text, in order."""
        fields = encoder_fields(texts, options, EmbedOptions, model=model)
        return results.read_embeddings(await self._call("embed", fields, timeout))

    async def rerank(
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
        return results.read_ranking(await self._call("rerank", fields, timeout))

    async def models(self, *, timeout: float | None = None) -> list[Model]:
        reply = await self._call("models", {}, timeout)
        return [results.read_model(model) for model in reply["models"]]

    async def load_model(self, name: str, source: str, *, timeout: float | None = None) -> Model:
        """Serves a hub id or a folder of the server's as `name`. Needs the admin key."""
        return results.read_model(
            await self._call("load", {"name": name, "source": source}, timeout)
        )

    async def unload_model(self, name: str, *, timeout: float | None = None) -> None:
        """Needs the admin key."""
        await self._call("unload", {"name": name}, timeout)

    async def close(self) -> None:
        await self._transport.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()

    async def _call(self, operation: Operation, fields: Fields, timeout: float | None) -> Fields:
        attempts = self._attempts.afresh(timeout)
        while True:
            try:
                return await self._transport.call(operation, fields, attempts)
            except PipitError as error:
                await asyncio.sleep(attempts.pause_after(error))

    async def _events(self, fields: Fields, timeout: float | None) -> AsyncGenerator[Fields, None]:
        attempts = self._attempts.afresh(timeout)
        while True:
            try:
                async with aclosing(self._transport.stream(fields, attempts)) as events:
                    async for event in events:
                        attempts.forbid_retries()
                        yield event
                return
            except PipitError as error:
                await asyncio.sleep(attempts.pause_after(error))
