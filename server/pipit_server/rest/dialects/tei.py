"""The dialect of Hugging Face's Text Embeddings Inference."""

from typing import Annotated, Any

from pydantic import Tag

from pipit_server.errors import EmptyField, InvalidRequest, ServiceError
from pipit_server.piecewise.long_lists import mapped, piecewise
from pipit_server.rest.dialects.foreign import ForeignBody, pick
from pipit_server.rest.http_call import MAX_UPLOAD_BYTES, HttpCall
from pipit_server.rest.openapi import documented
from pipit_server.rest.routing import Dialect
from pipit_server.service.embed import tasks
from pipit_server.service.embed.schema import (
    EmbedRequest,
    Items,
    RerankRequest,
    ScoreRequest,
    TextOptions,
    Texts,
    VectorOptions,
)
from pipit_server.service.embed.served import EncoderOutputs, ServedEncoder
from pipit_server.service.service import Service
from pipit_server.validation import Text, by_json_type

QUERY, ANSWERS = "What do pipits eat?", ["It rained.", "Pipits eat insects."]  # for /docs

_ERRORS = {
    "invalid_request": (422, "Validation"),
    "too_large": (413, "Validation"),
    "overloaded": (429, "Overloaded"),
    "internal": (424, "Backend"),
    "unavailable": (503, "Unhealthy"),
}

TextOrTexts = Annotated[
    Annotated[Text, Tag("<str>")] | Annotated[Texts, Tag("<list>")],
    by_json_type("a text, or a list of texts"),
]


class EncoderBody(ForeignBody):
    """What other servers' clients send with texts, whatever the task."""

    synonyms = {"truncation": "truncate"}
    unsupported = {
        "truncate_prompt_tokens": (),
        "truncation_side": (),
        "max_length": (),
        "add_special_tokens": (True,),
        "instruction": ("",),
        "use_activation": (True,),
    }


class EmbeddingBody(VectorOptions, EncoderBody):
    synonyms = {
        **EncoderBody.synonyms,
        "output_dimension": "dimensions",
        "normalized": "normalize",
    }
    unsupported = {
        **EncoderBody.unsupported,
        **dict.fromkeys(("output_dtype", "embedding_type"), ("float",)),
        "embedding_types": (["float"],),
        "embed_dtype": ("float32",),
        "endianness": ("little", "native"),
        "task": (),
        "late_chunking": (False,),
        "return_multivector": (False,),
        "modality": ("text",),
    }


class RerankBody(RerankRequest, EncoderBody):
    synonyms = {
        **EncoderBody.synonyms,
        "top_k": "top_n",
        "max_tokens_per_doc": "max_text_tokens",
        "return_documents": "return_text",
    }
    unsupported = {
        **EncoderBody.unsupported,
        "rank_fields": (["text"], []),
        "max_chunks_per_doc": (1,),
        "relevant_spans": (False,),
    }

    return_text: bool = False


class EmbedBody(EmbeddingBody):
    unsupported = {**EmbeddingBody.unsupported, "encoding_format": ("float",)}

    inputs: TextOrTexts


class _PredictBody(TextOptions, EncoderBody):
    inputs: Annotated[
        Annotated[Text, Tag("<str>")] | Annotated[Items, Tag("<list>")],
        by_json_type("a text, a pair of texts, or a list of such lists"),
    ]
    raw_scores: bool = False


def error_format(error: ServiceError) -> tuple[int, Any]:
    status, kind = _ERRORS.get(error.type, (error.http_status, error.type))
    if isinstance(error, EmptyField):
        status, kind = 400, "Empty"
    fields = {"error": error.message, "error_type": kind, "param": error.param}
    return status, fields | error.details


dialect = Dialect("Encoders", error_format, MAX_UPLOAD_BYTES)


def choose(service: Service, call: HttpCall, asked: TextOptions, task: tasks.Task) -> ServedEncoder:
    """Some clients send an empty name where they were given none."""
    call.timeout = asked.timeout
    return tasks.choose(service, call, asked.model or None, task)


def note(call: HttpCall, encoded: EncoderOutputs) -> None:
    """A reply that is a bare list can say these only in its headers."""
    counts = {b"x-compute-tokens": encoded.tokens, b"x-truncated-texts": encoded.truncated.sum()}
    call.extra_headers += ((name, b"%d" % count) for name, count in counts.items())
    call.truncated_texts = encoded.truncated


def labelled(model: ServedEncoder, scored: tasks.Scored, top_k: int | None = None) -> Any:
    """For each text, its labels with their scores, best first."""
    labels, order = model.checkpoint.labels, scored.order[:, :top_k]

    def ranked(at: int) -> list[dict[str, Any]]:
        pairs = zip(order[at].tolist(), scored.scores[at, order[at]].tolist(), strict=True)
        return [{"label": labels[index], "score": score} for index, score in pairs]

    return mapped(range(len(order)), ranked, 2 * order.shape[1] + 1)


@dialect.route(
    "POST /embed",
    "embed",
    documented({"Two texts": {"inputs": ["A bird.", "A plane."]}}, EmbedBody, reply=[[0.04, -0.1]]),
)
async def embed(service: Service, call: HttpCall, request: EmbedBody) -> Any:
    """One vector for each text. The header `x-truncated-texts` counts those that were cut."""
    texts = [request.inputs] if isinstance(request.inputs, str) else request.inputs
    asked = EmbedRequest.model_construct(**dict(request), texts=texts)
    encoded = await tasks.embed(call, choose(service, call, asked, "embed"), asked, "inputs")
    note(call, encoded)
    return piecewise(encoded.values, lambda rows: rows.tolist(), encoded.values.shape[1])


@dialect.route(
    "POST /rerank",
    "rerank",
    documented(
        {"Two texts": {"query": QUERY, "texts": ANSWERS}},
        RerankBody,
        reply=[{"index": 1, "score": 0.99}, {"index": 0, "score": 0.01}],
    ),
)
async def rerank(service: Service, call: HttpCall, request: RerankBody) -> Any:
    """The texts, from the best answer to the query to the worst."""
    ranking = await tasks.rerank(call, choose(service, call, request, "rerank"), request)
    note(call, ranking.encoded)

    def result(at: int) -> dict[str, Any]:
        text = {"text": request.texts[at]} if request.return_text else {}
        mark = {"truncated": True} if ranking.encoded.truncated[at] else {}
        return {"index": at, "score": ranking.scores[at]} | text | mark

    return mapped(ranking.best, result, weight_with(request.texts if request.return_text else []))


@dialect.route(
    "POST /predict",
    "predict",
    documented(
        {"One text": {"inputs": "What a lovely bird!"}},
        _PredictBody,
        reply=[{"label": "POSITIVE", "score": 0.99}, {"label": "NEGATIVE", "score": 0.01}],
    ),
)
async def predict(service: Service, call: HttpCall, request: _PredictBody) -> Any:
    """Every label's score. `["a", "b"]` is one pair, and `[["a"], ["b"]]` is two texts."""
    inputs = request.inputs
    is_one = isinstance(inputs, str) or all(isinstance(item, str) for item in inputs)
    if is_one and isinstance(inputs, list) and len(inputs) > 2:
        raise InvalidRequest(
            f'`inputs` is one pair, but has {len(inputs)} texts: send several as [["a"], ["b"]]',
            "inputs",
        )
    asked = ScoreRequest.model_construct(
        **pick(dict(request), *TextOptions.model_fields),
        texts=[inputs] if is_one else inputs,
        function="none" if request.raw_scores else None,
    )
    model = choose(service, call, asked, "score")
    scored = await tasks.score(call, model, asked, "inputs")
    note(call, scored.encoded)
    return labelled(model, scored)[0] if is_one else labelled(model, scored)


def weight_with(texts: list[str]) -> int:
    """Of a result that repeats one of these texts."""
    return 3 + max(map(len, texts), default=0) // 100
