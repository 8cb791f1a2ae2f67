"""Hugging Face's `InferenceClient(url)`, which sends every task to that very URL."""

from typing import Any, Literal

from pydantic import Field

from pipit_model.inputs.pictures import is_picture
from pipit_server.errors import InvalidRequest
from pipit_server.piecewise.long_lists import piecewise
from pipit_server.rest.dialects import tei, tgi
from pipit_server.rest.dialects.classify import from_text, json_body
from pipit_server.rest.dialects.foreign import ForeignBody
from pipit_server.rest.http_call import MAX_UPLOAD_BYTES, HttpCall
from pipit_server.rest.openapi import documented
from pipit_server.rest.routing import Dialect
from pipit_server.service.classify.inputs import ClassifyOptions, Images, image_bytes
from pipit_server.service.classify.native import classify
from pipit_server.service.embed import tasks
from pipit_server.service.embed.schema import EmbedRequest, ScoreRequest, Texts
from pipit_server.service.embed.served import ServedEncoder
from pipit_server.service.generate.served import ServedDecoder
from pipit_server.service.service import Service
from pipit_server.validation import Text

at_root = Dialect("TGI", tgi.error_format, MAX_UPLOAD_BYTES)
at_classify = Dialect("Classifiers")

_ONLY_TO_EMBED = {"normalize", "prompt_name", "truncate", "truncation_direction", "dimensions"}
_ANY_TASK = documented(tgi.EXAMPLE, reply=[{"generated_text": "Hello, my name is John."}])


class _Parameters(ForeignBody):
    unsupported = {"function_to_apply": ("softmax",)}

    top_k: int | None = None


class _PictureBody(ForeignBody):
    inputs: str
    parameters: _Parameters = _Parameters.parse({})


class _TextParameters(ForeignBody):
    top_k: int | None = Field(None, ge=1)
    function_to_apply: Literal["softmax", "sigmoid", "none"] | None = None


class _TextsBody(ForeignBody):
    inputs: Any
    parameters: _TextParameters = _TextParameters.parse({})


class _Sentences(ForeignBody):
    source_sentence: Text
    sentences: Texts


class _SimilarityBody(ForeignBody):
    inputs: _Sentences


@at_root.route("POST /", "generate", _ANY_TASK)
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
    can_classify = any(own.checkpoint.labels for own in service.catalogue.all_of(ServedEncoder))
    return (
        can_classify and await _has_inputs(service, call) and not await _is_picture(service, call)
    )


async def _is_for_an_encoder(service: Service, call: HttpCall) -> bool:
    """The named model decides. Else a body that could be a prompt goes to a language model."""
    catalogue, body = service.catalogue, await call.json()
    if name := call.query.get("model"):
        return isinstance(catalogue.find(name), ServedEncoder)
    could_generate = isinstance(body.get("inputs"), str) and not _hinted_task(body)
    has_rival = could_generate and catalogue.all_of(ServedDecoder)
    return bool(catalogue.all_of(ServedEncoder)) and not has_rival


def _hinted_task(body: dict[str, Any]) -> tasks.Task | None:
    if isinstance(body.get("inputs"), dict) or body.keys() & _ONLY_TO_EMBED:
        return "embed"
    parameters = body.get("parameters")
    return (
        "classify" if isinstance(parameters, dict) and "function_to_apply" in parameters else None
    )


@at_classify.route("POST /classify", "classify", claim=_has_texts)
async def classify_texts(service: Service, call: HttpCall, request: _TextsBody) -> Any:
    """With a text classifier loaded, any other `inputs` is a text or a list of them."""
    texts = [request.inputs] if isinstance(request.inputs, str) else request.inputs
    fields = {"texts": texts, "function": request.parameters.function_to_apply}
    own = await call.parse(ScoreRequest.parse, fields, {"texts": "inputs"})
    model = tei.choose(service, call, None, "classify")
    scored = await tasks.score(call, model, own, "inputs")
    tei.note(call, scored.encoded)
    return tei.labelled(model, scored, request.parameters.top_k)


@at_classify.route("POST /classify", "classify", claim=_has_inputs)
@at_root.route("POST /", "classify", claim=_is_picture)
async def classify_picture(service: Service, call: HttpCall) -> Any:
    """A picture in base64 under `inputs` is classified as Hugging Face's clients expect."""
    fields, images = from_text(call.query), Images([call.body])
    if call.looks_like_json:
        body = await call.parse(_PictureBody.parse, await call.json())
        fields |= body.parameters.model_dump(exclude_none=True)
        images = Images([body.inputs])
    reply = await classify(service, call, images, ClassifyOptions.parse(fields))
    return [{"label": top["label"], "score": top["score"]} for top in reply["results"][0]["top"]]


@at_root.route("POST /", "embed", claim=_is_for_an_encoder)
async def encode(service: Service, call: HttpCall) -> Any:
    """An encoder extracts features, compares sentences or classifies, as its kind allows."""
    body, name = await call.json(), call.query.get("model")
    encoders = service.catalogue.all_of(ServedEncoder)
    model = next(own for own in encoders if not name or own is service.catalogue.find(name))
    if (_hinted_task(body) or ("classify" if model.checkpoint.labels else "embed")) == "classify":
        call.endpoint = "classify"
        return await classify_texts(service, call, await call.parse(_TextsBody.parse, body))
    if not isinstance(body.get("inputs"), dict):
        return await tei.embed(service, call, await call.parse(tei.EmbedBody.parse, body))
    own = (await call.parse(_SimilarityBody.parse, body)).inputs
    request = EmbedRequest.model_construct(texts=[own.source_sentence, *own.sentences])
    encoded = await tasks.embed(call, tei.choose(service, call, None, "embed"), request, "inputs")
    tei.note(call, encoded)
    source, others = encoded.values[0], encoded.values[1:]
    return piecewise(others, lambda rows: (rows * source).sum(axis=1, dtype=float).tolist(), 4)
