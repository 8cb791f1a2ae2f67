"""What can be asked of an encoder. `param` is the caller's own name for the texts."""

from collections.abc import Callable, Collection
from functools import partial
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from pipit_model.classifiers.scores import softmax_scores
from pipit_model.encoders.layout import Normalize
from pipit_server.engine.batch.messages import Floats
from pipit_server.errors import InvalidRequest, TooLarge
from pipit_server.piecewise.long_lists import mapped
from pipit_server.service.admission.call import Call
from pipit_server.service.embed.schema import EmbedRequest, RerankRequest, ScoreRequest
from pipit_server.service.embed.served import EncoderOutputs, Place, ServedEncoder
from pipit_server.service.one_pass import MOST_SCORES
from pipit_server.service.service import Service

Task = Literal["embed", "rerank", "classify", "score"]
Fields = dict[str, Any]

CLASSIFIERS = "text-classifier", "token-classifier", "reranker"
_NEEDS: dict[Task, tuple[str, tuple[str, ...]]] = {
    "embed": ("an embedding model", ("embedding",)),
    "rerank": ("a reranker", ("reranker",)),
    "classify": ("a text classifier", CLASSIFIERS),
    "score": ("a classifier of whole texts", ("text-classifier", "reranker")),
}
_QUERY_PROMPTS = ("query", "search_query")
_DOCUMENT_PROMPTS = ("document", "passage", "corpus", "search_document")
_PREFIX_ADVICE = "put any prefix that the model needs into the text"


class Ranking(NamedTuple):
    encoded: EncoderOutputs
    best: list[int]  # the texts, best first
    scores: list[float]  # in the order of the request


class Scored(NamedTuple):
    encoded: EncoderOutputs  # the logits
    scores: NDArray[np.float64]  # [N, labels]
    order: NDArray[np.intp]  # [N, labels] the labels, best first


def choose(service: Service, call: Call, name: str | None, task: Task) -> ServedEncoder:
    """Without a name, a reranker classifies only if nothing else does."""
    noun, kinds = _NEEDS[task]
    catalogue = service.catalogue
    model = catalogue.choose(call, ServedEncoder, name, catalogue.names_for(*kinds), noun)
    return require(model, task)


def require(model: ServedEncoder, task: Task) -> ServedEncoder:
    noun, kinds = _NEEDS[task]
    if model.checkpoint.kind not in kinds:
        raise InvalidRequest(f"this needs {noun}, and {model.name} is not one", "model")
    return model


async def embed(
    call: Call,
    model: ServedEncoder,
    request: EmbedRequest,
    param: str = "texts",
    place: Place | None = None,
) -> EncoderOutputs:
    outputs, steps = model.checkpoint.outputs, model.checkpoint.head.steps
    if (dimensions := request.dimensions or model.dimensions) > outputs:
        message = f"`dimensions` is {dimensions:,}, but {model.name} has only {outputs:,}"
        raise InvalidRequest(message, "dimensions")
    is_unit = dimensions == outputs and steps[-1:] == (Normalize(),)

    async def finish(part: slice, tokens: object, vectors: Floats) -> Floats:
        kept = vectors[:, :dimensions]
        return unit_vectors(kept) if request.normalize and not is_unit else kept

    how = model.reading(request)
    if request.input_type:
        how = how._replace(prompt=_prompt_for_type(model, request))
    return await model.encode(
        call, request.texts, request, param, finish=finish, width=dimensions, how=how, place=place
    )


def has_search_prompts(names: Collection[str]) -> bool:
    return any(name in names for name in _QUERY_PROMPTS + _DOCUMENT_PROMPTS)


def _prompt_for_type(model: ServedEncoder, request: EmbedRequest) -> str:
    """Many models have a prefix for their queries, and none for their documents."""
    if request.prompt_name is not None:
        raise InvalidRequest("send only one of `input_type` and `prompt_name`", "input_type")
    prompts = model.checkpoint.chain.prompts
    if not has_search_prompts(prompts):
        others = f"set `prompt_name` to one of {', '.join(prompts)}"
        raise InvalidRequest(
            f"{model.name} declares no prefix for queries or documents, so `input_type` has "
            f"nothing to choose: leave it out, and {others if prompts else _PREFIX_ADVICE}",
            "input_type",
        )
    names = _QUERY_PROMPTS if request.input_type in _QUERY_PROMPTS else _DOCUMENT_PROMPTS
    # sentence-transformers saves an empty `document` prompt even beside a real `passage` one.
    declared = [prompts[name] for name in names if name in prompts]
    return next(filter(None, declared), "") if declared else model.prompt(None)


def unit_vectors(vectors: Floats) -> Floats:
    lengths = np.linalg.norm(vectors.astype(np.float64), axis=1, keepdims=True)
    scaled: Floats = (vectors / np.maximum(lengths, 1e-12)).astype(np.float32)
    return scaled


async def rerank(
    call: Call, model: ServedEncoder, request: RerankRequest, param: str = "texts"
) -> Ranking:
    """By logit, since the sigmoids of large ones tie."""
    pairs, limit = [(request.query, text) for text in request.texts], request.max_text_tokens
    how = model.reading(request)._replace(second_limit=limit, first_name="the query")
    encoded = await model.encode(call, pairs, request, param, how=how)
    best = np.argsort(-encoded.values[:, 0], kind="stable")[: request.top_n]
    scores = _FUNCTIONS["none" if request.raw_scores else "sigmoid"](encoded.values)
    return Ranking(encoded, best.tolist(), scores[:, 0].tolist())


async def score(
    call: Call,
    model: ServedEncoder,
    request: ScoreRequest,
    param: str = "texts",
    errors: dict[int, str] | None = None,
) -> Scored:
    if (count := len(request.texts) * model.checkpoint.outputs) > MOST_SCORES:
        message = f"this asks for {count:,} scores, and the limit is {MOST_SCORES:,}"
        raise TooLarge(f"{message}: send fewer texts", param)
    function = _FUNCTIONS[request.function or model.checkpoint.score_function]
    encoded = await model.encode(call, request.texts, request, param, errors=errors)
    order = partial(np.argsort, -encoded.values, axis=1, kind="stable")
    return await call.run(count // 16, lambda: Scored(encoded, function(encoded.values), order()))


def identity(model: ServedEncoder, encoded: EncoderOutputs) -> Fields:
    """What gRPC's and the library's replies begin with."""
    return {"model": model.name, "model_version": model.version, "prompt_tokens": encoded.tokens}


def ranking_reply(model: ServedEncoder, ranking: Ranking) -> Fields:
    def result(at: int) -> Fields:
        was_cut = bool(ranking.encoded.truncated[at])
        return {"index": at, "score": ranking.scores[at], "truncated": was_cut}

    return identity(model, ranking.encoded) | {"results": mapped(ranking.best, result, 3)}


_FUNCTIONS: dict[str, Callable[[Floats], NDArray[np.float64]]] = {
    "softmax": lambda logits: softmax_scores(logits).probabilities,
    "sigmoid": lambda logits: np.exp(-np.logaddexp(0, -logits.astype(np.float64))),
    "none": lambda logits: logits.astype(np.float64),
}
