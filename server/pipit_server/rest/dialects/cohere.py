"""Cohere's rerank, which Jina's clients speak too."""

from typing import Any

from pipit_server.errors import ServiceError
from pipit_server.piecewise.long_lists import mapped
from pipit_server.rest.dialects import tei
from pipit_server.rest.dialects.foreign import has_field
from pipit_server.rest.http_call import MAX_UPLOAD_BYTES, HttpCall
from pipit_server.rest.openapi import documented
from pipit_server.rest.responses import native_error
from pipit_server.rest.routing import Dialect
from pipit_server.service.embed import tasks
from pipit_server.service.service import Service
from pipit_server.validation import MAX_TEXTS

_NAMES = {
    "texts": "documents",
    "max_text_tokens": "max_tokens_per_doc",
    "return_text": "return_documents",
}
_DOCS = documented(
    {"Two documents": {"query": tei.QUERY, "documents": tei.ANSWERS}},
    reply={"results": [{"index": 1, "relevance_score": 0.99, "truncated": False}]},
)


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
@dialect.route("POST /v2/rerank", "rerank", _DOCS)
@dialect.route("POST /v1/rerank", "rerank", _DOCS)
async def rerank_documents(service: Service, call: HttpCall) -> Any:
    """A body with `documents` is answered in Cohere's dialect, which cuts long texts."""
    request = await call.parse(_translate, await call.json())
    model = tei.choose(service, call, request.model, "rerank")
    encoded, best, scores = await tasks.rerank(call, model, request, "documents")
    tei.note(call, encoded)

    def result(at: int) -> dict[str, Any]:
        document = {"document": {"text": request.texts[at]}} if request.return_text else {}
        was_cut = bool(encoded.truncated[at])
        return {"index": at, "relevance_score": scores[at], "truncated": was_cut} | document

    meta: dict[str, Any] = {"tokens": {"input_tokens": encoded.tokens}}
    if cut := int(encoded.truncated.sum()):
        meta["warnings"] = [f"{cut} of the documents, or the query beside them, had to be cut"]
    weight = tei.weight_with(request.texts if request.return_text else [])
    return {
        "id": call.id,
        "model": model.name,
        "model_version": model.version,
        "results": mapped(best, result, weight),
        "meta": meta,
        "usage": {"total_tokens": encoded.tokens},
    }
