"""Encoders and classifiers without a server."""

import os
import re
from collections.abc import Callable, Coroutine, Iterable, Sequence
from functools import partial
from typing import Any, Literal, TypeVar, Unpack

import numpy as np
from numpy.typing import NDArray
from tqdm.auto import tqdm

from pipit_client import (
    Classification,
    ClassifyTextOptions,
    Embeddings,
    EmbedOptions,
    InvalidRequest,
    RankedText,
    RerankOptions,
    Tokenized,
)
from pipit_client.items import classify_fields
from pipit_client.options import OnError, encoder_fields, plain
from pipit_client.results import (
    Model,
    read_classifications,
    read_model,
    read_ranking,
    read_tokenized,
)
from pipit_server.config.options import Dtype
from pipit_server.library.host import Host, client_errors
from pipit_server.service.admission.call import Call
from pipit_server.service.classify import native
from pipit_server.service.classify.inputs import ClassifyOptions, Images, Inputs, Rows, Tables
from pipit_server.service.classify.served import ServedClassifier
from pipit_server.service.embed import tasks
from pipit_server.service.embed.schema import EmbedRequest, RerankRequest
from pipit_server.service.embed.served import EncoderOutputs, ServedEncoder
from pipit_server.service.generate.schema import DetokenizeRequest, TokenizeRequest
from pipit_server.service.tokens import tokenize_with

T = TypeVar("T")
Device = Literal["auto", "cpu", "cuda"]

_TEXTS_AT_ONCE = 512


class Encoder:
    """An embedding model, reranker or text classifier. It gives the bits that the server would.

    The other arguments are the flags of `pipit serve`. Calls from several threads take turns.
    """

    def __init__(
        self,
        source: str | os.PathLike[str],
        *,
        device: Device = "auto",
        dtype: Dtype = "auto",
        threads: int | None = None,
        context_length: int | None = None,
        tokenizer: str | None = None,
        truncate: bool | None = None,
        **flags: Any,
    ) -> None:
        flags |= {"device": device, "dtype": dtype, "threads": threads, "tokenizer": tokenizer}
        flags |= {} if truncate is None else {"truncate": truncate}
        self._host = Host(source, flags | {"context_length": context_length}, ServedEncoder)

    def describe(self) -> Model:
        """As `Client.models` would."""
        return read_model(self._host.model.describe())

    def embed(
        self, texts: str | Iterable[str], *, progress: bool = True, **options: Unpack[EmbedOptions]
    ) -> Embeddings[NDArray[np.float32]]:
        """One vector for each text, however many. `progress` shows a bar if there are many."""
        fields, model = encoder_fields(texts, options, EmbedOptions), self._model_for("embed")

        async def work(part: list[Any], call: Call) -> EncoderOutputs:
            return await tasks.embed(call, model, EmbedRequest.parse(fields | {"texts": part}))

        vectors, were_cut, counts = zip(
            *self._in_parts(fields["texts"], work, progress), strict=True
        )
        cut = np.flatnonzero(np.concatenate(were_cut)).tolist()
        return Embeddings(np.concatenate(vectors), cut, sum(counts), model.name, model.version)

    def rerank(
        self, query: str, texts: Iterable[str], **options: Unpack[RerankOptions]
    ) -> list[RankedText]:
        """The texts, from the best answer to the query to the worst."""
        fields = encoder_fields(texts, options, RerankOptions, query=query)
        model = self._model_for("rerank")
        ranked = self._host.run(lambda call: tasks.rerank(call, model, RerankRequest.parse(fields)))
        return read_ranking(tasks.ranking_reply(model, ranked))

    def classify_texts(
        self,
        texts: str | Iterable[str | Sequence[str]],
        *,
        progress: bool = True,
        **options: Unpack[ClassifyTextOptions],
    ) -> list[Classification]:
        """One result for each text or pair of texts, however many."""
        fields = encoder_fields(texts, options, ClassifyTextOptions)
        model = self._model_for("classify")

        async def work(part: list[Any], call: Call) -> dict[str, Any]:
            return await native.classify_texts(call, model, part, ClassifyOptions.parse(fields))

        replies = self._in_parts(fields.pop("texts"), work, progress)
        return [result for reply in replies for result in read_classifications(reply)]

    def tokenize(
        self, prompt: str, *, pieces: bool = False, add_special_tokens: bool = True
    ) -> Tokenized:
        """All of a text's ids, however many. `pieces` adds each token's text and place."""
        fields = {"prompt": prompt, "pieces": pieces, "add_special_tokens": add_special_tokens}
        with client_errors():
            request = TokenizeRequest.parse(fields)
        reply = self._host.run(lambda call: tokenize_with(call, self._host.model, request))
        return read_tokenized(reply | {"tokens": list(reply["tokens"])})

    def detokenize(self, tokens: Sequence[int]) -> str:
        with client_errors():
            request = DetokenizeRequest.parse({"tokens": plain(tokens)})
        return self._host.run(lambda call: self._host.model.detokenize(call, request))

    def _model_for(self, task: tasks.Task) -> ServedEncoder:
        with client_errors():
            return tasks.require(self._host.model, task)

    def _in_parts(
        self,
        texts: list[Any],
        work: Callable[[list[Any], Call], Coroutine[Any, Any, T]],
        progress: bool,
    ) -> list[T]:
        """The part with the longest text goes first, so that a refusal wastes little work."""
        starts = range(0, max(len(texts), 1), _TEXTS_AT_ONCE)
        parts = {first: texts[first : first + _TEXTS_AT_ONCE] for first in starts}
        results: dict[int, T] = {}
        with tqdm(total=len(texts), unit="text", disable=not progress or len(parts) == 1) as bar:
            for first in sorted(starts, key=lambda at: -max(map(_length, parts[at]), default=0)):
                try:
                    results[first] = self._host.run(partial(work, parts[first]))
                except InvalidRequest as error:
                    raise type(error)(_renumbered(error.message, first), error.param) from None
                bar.update(len(parts[first]))
        return [results[first] for first in starts]


def _length(item: object) -> int:
    """In characters, of a text or a pair that has not been validated yet."""
    return len(item) if isinstance(item, str) else len(str(item))


def _renumbered(message: str, first: int) -> str:
    """The service counts from the start of the part that it was given."""
    return re.sub(r"(?<=^`texts\[)\d+", lambda at: str(first + int(at[0])), message)


class Classifier:
    """A classifier of rows or pictures. The other arguments are the flags of `pipit serve`."""

    def __init__(
        self,
        source: str | os.PathLike[str],
        *,
        device: Device = "auto",
        dtype: Dtype = "auto",
        threads: int | None = None,
        **flags: Any,
    ) -> None:
        flags |= {"device": device, "dtype": dtype, "threads": threads}
        self._host = Host(source, flags, ServedClassifier)

    def describe(self) -> Model:
        """As `Client.models` would."""
        return read_model(self._host.model.describe())

    def classify(
        self,
        items: object,
        *,
        top_k: int = 5,
        logits: bool = False,
        on_error: OnError | None = None,
        encoding: str | None = None,
    ) -> list[Classification]:
        """As `Client.classify`, and within the same limits."""
        fields, model = classify_fields(items), self._host.model
        inputs: Inputs = Rows(fields.get("features", []))
        if "features" not in fields:
            inputs = Images(fields["images"]) if "images" in fields else Tables([fields["csv"]])
        with client_errors():
            given = {"top_k": top_k, "logits": logits, "on_error": on_error, "encoding": encoding}
            options = ClassifyOptions.parse(given)
        result = self._host.run(lambda call: model.classify(call, inputs, options))
        return read_classifications(native.reply(model, result))
