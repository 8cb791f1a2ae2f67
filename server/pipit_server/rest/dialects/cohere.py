"""Cohere's embed, and its rerank, which Jina's clients speak too."""

from collections.abc import Collection
from functools import partial
from typing import Any, Literal

from pydantic import Field

from pipit_server.errors import ServiceError
from pipit_server.piecewise.long_lists import mapped, piecewise
from pipit_server.rest.dialects import tei
from pipit_server.rest.dialects.foreign import ForeignBody, has_field, pick
from pipit_server.rest.dialects.openai.embeddings import encode_vector
from pipit_server.rest.http_call import MAX_UPLOAD_BYTES, HttpCall
from pipit_server.rest.openapi import example
from pipit_server.rest.responses import native_error
from pipit_server.rest.routing import Dialect
from pipit_server.service.embed import tasks
from pipit_server.service.embed.schema import EmbedRequest, TextOptions, Texts
from pipit_server.service.embed.served import EncoderOutputs
from pipit_server.service.service import Service
from pipit_server.validation import MAX_TEXTS, Text

_NAMES = {
    "texts": "documents",
    "max_text_tokens": "max_tokens_per_doc",
    "return_text": "return_documents",
}
_RERANK = example(query=tei.QUERY, documents=tei.ANSWERS)


def _error(error: ServiceError) -> tuple[int, Any]:
    status, content = native_error(error)
    return status, {"message": error.message} | content


dialect = Dialect("Cohere", _error, MAX_UPLOAD_BYTES)


def _translate(body: dict[str, Any]) -> tei.RerankBody:
    texts = body.get("documents")
    if isinstance(texts, list) and len(texts) <= MAX_TEXTS:
        texts = [item.get("text", item) if isinstance(item, dict) else item for item in texts]
    # Cohere's protocol cuts. A `truncate` of null leaves it to the model, as the other routes do.
    cuts = {} if "truncation" in body else {"truncate": True}
    return tei.RerankBody.parse(cuts | body | {"texts": texts}, _NAMES)


@dialect.route("POST /rerank", "rerank", claim=has_field("documents"))
@dialect.route("POST /v2/rerank", "rerank", _RERANK)
@dialect.route("POST /v1/rerank", "rerank", _RERANK)
async def rerank_documents(service: Service, call: HttpCall) -> Any:
    """A body with `documents` is answered in Cohere's dialect, which cuts long texts."""
    request = await call.parse(_translate, await call.json())
    model = tei.choose(service, call, request, "rerank")
    encoded, best, scores = await tasks.rerank(call, model, request, "documents")

    def result(at: int) -> dict[str, Any]:
        document = {"document": {"text": request.texts[at]}} if request.return_text else {}
        was_cut = bool(encoded.truncated[at])
        return {"index": at, "relevance_score": scores[at], "truncated": was_cut} | document

    weight = tei.weight_with(request.texts if request.return_text else [])
    return {
        "id": call.id,
        "model": model.name,
        "model_version": model.version,
        "results": mapped(best, result, weight),
        "meta": _meta(call, encoded, "the documents, or the query beside them,"),
        "usage": {"total_tokens": encoded.tokens},
    }


_InputType = Literal["search_query", "search_document", "classification", "clustering"]


class EmbedTextsBody(ForeignBody):
    unsupported = {"images": ([],), "inputs": ([],), "max_tokens": ()}

    model: Text | None = None
    texts: Texts
    input_type: _InputType | None = None
    embedding_types: list[Literal["float", "base64"]] = Field([], max_length=2)
    output_dimension: Any = None
    truncate: Literal["NONE", "START", "END"] = "END"
    timeout: Any = None

    def translate(self, prompts: Collection[str]) -> EmbedRequest:
        """Cohere's clients must send `input_type`, so a model that has no use for it ignores it."""
        fields = pick(dict(self), "texts", "timeout") | {
            "dimensions": self.output_dimension,
            "truncate": self.truncate != "NONE",
            "truncation_direction": "left" if self.truncate == "START" else "right",
        }
        if self.input_type in ("search_query", "search_document"):
            fields["input_type"] = self.input_type if tasks.has_search_prompts(prompts) else None
        else:
            named = (name for name in prompts if name.lower() == self.input_type)
            fields["prompt_name"] = next(named, None)
        return EmbedRequest.parse(fields, {"dimensions": "output_dimension"})


@dialect.route("POST /v1/embed", "embed", is_listed=False)
@dialect.route("POST /v2/embed", "embed", example(texts=[tei.QUERY], input_type="search_query"))
async def embed_texts(service: Service, call: HttpCall, request: EmbedTextsBody) -> Any:
    """Cohere's embed, which cuts long texts unless `truncate` is NONE."""
    options = TextOptions.parse(pick(dict(request), "model", "timeout"))
    model = tei.choose(service, call, options, "embed")
    asked = await call.parse(request.translate, model.checkpoint.chain.prompts)
    encoded = await tasks.embed(call, model, asked)
    kinds, vectors = request.embedding_types or ["float"], encoded.values
    by_type = {
        kind: mapped(vectors, partial(encode_vector, kind), vectors.shape[1]) for kind in kinds
    }
    is_bare = not request.embedding_types and call.request.scope["path"].endswith("/v1/embed")
    return {
        "id": call.id,
        "response_type": "embeddings_floats" if is_bare else "embeddings_by_type",
        "embeddings": by_type["float"] if is_bare else by_type,
        "texts": piecewise(request.texts, list, tei.weight_with(request.texts)),
        "meta": _meta(call, encoded, "the texts"),
    }


def _meta(call: HttpCall, encoded: EncoderOutputs, subject: str) -> dict[str, Any]:
    tei.note(call, encoded)
    meta: dict[str, Any] = {"tokens": {"input_tokens": encoded.tokens}}
    if cut := int(encoded.truncated.sum()):
        meta["warnings"] = [f"{cut} of {subject} had to be cut"]
    return meta
