"""Hugging Face's `InferenceClient(url)`, which sends every task to that very URL."""

from functools import partial
from typing import Any, Literal

from pydantic import Field

from pipit_model.inputs.pictures import is_picture
from pipit_server.errors import InvalidRequest
from pipit_server.piecewise.long_lists import piecewise
from pipit_server.rest.dialects import tei, tgi
from pipit_server.rest.dialects.classify import from_text, json_body
from pipit_server.rest.dialects.foreign import ForeignBody, Unsupported, named_model, pick
from pipit_server.rest.http_call import MAX_UPLOAD_BYTES, HttpCall
from pipit_server.rest.routing import Dialect
from pipit_server.service.classify.inputs import ClassifyOptions, Images, image_bytes
from pipit_server.service.classify.native import classify
from pipit_server.service.embed import tasks
from pipit_server.service.embed.entities import find_entities
from pipit_server.service.embed.schema import (
    EmbedRequest,
    EntitiesRequest,
    ScoreRequest,
    TextOptions,
    Texts,
)
from pipit_server.service.embed.served import KINDS, ServedEncoder
from pipit_server.service.service import Service
from pipit_server.validation import Text

at_root = Dialect("TGI", tgi.error_format, MAX_UPLOAD_BYTES)
at_classify = Dialect("Classifiers")

_ONLY_TO_EMBED = {"normalize", "dimensions", "encoding_format", "input_type"}
_ONLY_FOR_ENCODERS = {"prompt_name", "truncate", "truncation_direction"}
# Each asks for a task that Pipit does not do, such as zero-shot classification.
_OF_OTHER_TASKS: Unsupported = dict.fromkeys(
    ("candidate_labels", "aggregation_strategy", "ignore_labels", "stride", "targets"), ()
)


class _PictureParameters(ForeignBody):
    unsupported = {"function_to_apply": ("softmax",), **_OF_OTHER_TASKS}

    top_k: int | None = None


class _PictureBody(ForeignBody):
    model: Text | None = None
    inputs: str
    parameters: _PictureParameters = _PictureParameters.parse({})


class _TextsBody(TextOptions, tei.EncoderBody):
    unsupported = {
        **tei.EncoderBody.unsupported,
        **_OF_OTHER_TASKS,
        "aggregation_strategy": ("first",),
        "ignore_labels": (["O"],),
    }

    inputs: Any
    top_k: int | None = Field(None, ge=1)
    function_to_apply: Literal["softmax", "sigmoid", "none"] | None = None


class _FeaturesBody(tei.EmbedBody):
    unsupported = {**tei.EmbedBody.unsupported, **_OF_OTHER_TASKS}


class _Sentences(ForeignBody):
    source_sentence: Text
    sentences: Texts


class _SimilarityBody(tei.EmbeddingBody):
    unsupported = {**tei.EmbeddingBody.unsupported, "normalize": (True,)}  # these are cosines

    inputs: _Sentences


async def _flattened(call: HttpCall) -> dict[str, Any]:
    """Options come beside `inputs`, under `parameters`, or in the URL from a client without any."""
    body = await call.json()
    if not isinstance(parameters := body.get("parameters") or {}, dict):
        raise InvalidRequest("`parameters` must be an object", "parameters")
    in_url = from_text(pick(call.query, *_ONLY_FOR_ENCODERS))
    return await call.parse(lambda: in_url | body | parameters)


@at_root.route("POST /", "generate", tgi.EXAMPLE)
async def any_task(service: Service, call: HttpCall, request: tgi.Body) -> Any:
    """Generate in TGI's dialect, with the prompt in the text by default."""
    return await tgi.generate(service, call, request, at_root=True)


async def _is_picture(service: Service, call: HttpCall) -> bool:
    if not call.looks_like_json and await call.parse(is_picture, call.body):
        return True
    inputs = (await call.json()).get("inputs")
    try:
        return isinstance(inputs, str) and await call.parse(lambda: is_picture(image_bytes(inputs)))
    except InvalidRequest:  # it is a prompt
        return False


async def _has_inputs(service: Service, call: HttpCall) -> bool:
    return "inputs" in (await json_body(call) or ())


async def _has_texts(service: Service, call: HttpCall) -> bool:
    """Without a text classifier, `inputs` is a picture, however damaged."""
    catalogue, body = service.catalogue, await json_body(call) or {}
    if "inputs" not in body:
        return False
    named = named_model(service, call, body)
    can_classify = catalogue.names_for(*tasks.CLASSIFIERS) or (named and named.kind in KINDS)
    return bool(can_classify) and not await _is_picture(service, call)


async def _is_for_an_encoder(service: Service, call: HttpCall) -> bool:
    """The named model decides, or else the body. One that fits two tasks is refused."""
    catalogue, body = service.catalogue, await call.json()
    if named := named_model(service, call, body):
        return named.kind in KINDS
    encoders, decoders = catalogue.names_for(*KINDS), catalogue.names_for("generate")
    if not (encoders and decoders):
        return bool(encoders)
    fields = await _flattened(call)
    is_hinted = _hinted_task(fields) or body.keys() & _ONLY_FOR_ENCODERS or "truncation" in fields
    if is_hinted or not isinstance(body.get("inputs"), str):
        return True
    parameters = body.get("parameters") or {}
    rivals = catalogue.names_for(*_likely_kinds(body))
    if rivals and not body.get("stream") and parameters.keys() <= {"top_k", "aggregation_strategy"}:
        names = " or ".join(f"?model={name}" for name in (decoders[0], rivals[0]))
        raise InvalidRequest(f"two tasks could be meant: end the URL in {names}", "model")
    return False


def _hinted_task(fields: dict[str, Any]) -> tasks.Task | None:
    if isinstance(fields.get("inputs"), dict) or fields.keys() & _ONLY_TO_EMBED:
        return "embed"
    return "classify" if "function_to_apply" in fields else None


def _likely_kinds(body: dict[str, Any]) -> tuple[str, ...]:
    """The client sends `parameters` to classify or generate, even if empty, but never to embed."""
    return ("text-classifier", "token-classifier") if "parameters" in body else ("embedding",)


@at_classify.route("POST /classify", "classify", claim=_has_texts)
async def classify_texts(service: Service, call: HttpCall) -> Any:
    """With a text classifier loaded, any other `inputs` is a text or a list of them."""
    request = await call.parse(_TextsBody.parse, await _flattened(call))
    texts = [request.inputs] if isinstance(request.inputs, str) else request.inputs
    fields = pick(dict(request), *TextOptions.model_fields)
    model = tei.choose(service, call, request, "classify")
    if model.checkpoint.kind == "token-classifier":
        return await _entities(call, model, request, fields | {"texts": texts})
    fields |= {"texts": texts, "function": request.function_to_apply}
    asked = await call.parse(ScoreRequest.parse, fields, {"texts": "inputs"})
    scored = await tasks.score(call, model, asked, "inputs")
    tei.note(call, scored.encoded)
    return tei.labelled(model, scored, request.top_k)


async def _entities(
    call: HttpCall, model: ServedEncoder, body: _TextsBody, fields: dict[str, Any]
) -> Any:
    for name in ("top_k", "function_to_apply"):
        if getattr(body, name):
            raise InvalidRequest(f"{model.name} finds entities, so leave out `{name}`", name)
    request = await call.parse(EntitiesRequest.parse, fields, {"texts": "inputs"})
    found = await find_entities(call, model, request, "inputs")
    tei.note(call, found.encoded)
    describe = partial(found.of, label="entity_group", text="word")
    return describe(0) if isinstance(body.inputs, str) else found.by_text(describe)


@at_classify.route("POST /classify", "classify", claim=_has_inputs)
@at_root.route("POST /", "classify", claim=_is_picture)
async def classify_picture(service: Service, call: HttpCall) -> Any:
    """A picture in base64 under `inputs` is classified as Hugging Face's clients expect."""
    fields, images = from_text(call.query), Images([call.body])
    if call.looks_like_json:
        body = await call.parse(_PictureBody.parse, await call.json())
        fields |= body.parameters.model_dump(exclude_none=True) | {"model": body.model}
        images = Images([body.inputs])
    options = ClassifyOptions.parse(fields)
    call.timeout = options.timeout
    reply = await classify(service, call, images, options)
    return [{"label": top["label"], "score": top["score"]} for top in reply["results"][0]["top"]]


@at_root.route("POST /", "embed", claim=_is_for_an_encoder)
async def encode(service: Service, call: HttpCall) -> Any:
    """An encoder extracts features, compares sentences or classifies, as its kind allows."""
    body, fields = await call.json(), await _flattened(call)
    if not (task := _hinted_task(fields)):
        catalogue = service.catalogue
        likely = catalogue.names_for(*_likely_kinds(body)) or catalogue.names_for(*KINDS)
        model = named_model(service, call, body) or catalogue.default(likely)
        task = "embed" if model and model.describe()["kind"] == "embedding" else "classify"
    if task == "classify":
        call.endpoint = "classify"
        return await classify_texts(service, call)
    if not isinstance(body.get("inputs"), dict):
        return await tei.embed(service, call, await call.parse(_FeaturesBody.parse, fields))
    return await _compare(service, call, await call.parse(_SimilarityBody.parse, fields))


async def _compare(service: Service, call: HttpCall, body: _SimilarityBody) -> Any:
    def place(at: int) -> str:
        return f"inputs.sentences[{at - 1}]" if at else "inputs.source_sentence"

    texts = [body.inputs.source_sentence, *body.inputs.sentences]
    request = EmbedRequest.model_construct(**dict(body), texts=texts)
    model = tei.choose(service, call, request, "embed")
    encoded = await tasks.embed(call, model, request, "inputs", place)
    tei.note(call, encoded)
    source, others = encoded.values[0], encoded.values[1:]
    return piecewise(others, lambda rows: (rows * source).sum(axis=1, dtype=float).tolist(), 4)
