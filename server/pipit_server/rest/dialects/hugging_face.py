"""Hugging Face's `InferenceClient(url)`, which sends every task to that very URL."""

from typing import Any

from pipit_server.errors import InvalidRequest
from pipit_server.rest.dialects import tgi
from pipit_server.rest.dialects.classify import from_text, json_body
from pipit_server.rest.dialects.foreign import ForeignBody
from pipit_server.rest.http_call import MAX_UPLOAD_BYTES, HttpCall
from pipit_server.rest.openapi import documented
from pipit_server.rest.routing import Dialect
from pipit_server.service.classify.inputs import ClassifyOptions, Images, image_bytes, is_image
from pipit_server.service.classify.native import classify
from pipit_server.service.service import Service

at_root = Dialect("TGI", tgi.error_format, MAX_UPLOAD_BYTES)
at_classify = Dialect("Classifiers")

_ANY_TASK = documented(tgi.EXAMPLE, reply=[{"generated_text": "Hello, my name is John."}])


class _Parameters(ForeignBody):
    unsupported = {"function_to_apply": ("softmax",)}

    top_k: int | None = None


class _PictureBody(ForeignBody):
    inputs: str
    parameters: _Parameters = _Parameters.parse({})


@at_root.route("POST /", "generate", _ANY_TASK)
async def any_task(service: Service, call: HttpCall, request: tgi.Body) -> Any:
    """Generate in TGI's dialect, with the prompt in the text by default."""
    return await tgi.generate(service, call, request, at_root=True)


async def _is_picture(call: HttpCall) -> bool:
    if not call.looks_like_json and await call.parse(is_image, call.body):
        return True
    inputs = (await call.json()).get("inputs")
    try:
        return isinstance(inputs, str) and await call.parse(lambda: is_image(image_bytes(inputs)))
    except InvalidRequest:  # it is a prompt
        return False


async def _has_inputs(call: HttpCall) -> bool:
    return "inputs" in (await json_body(call) or ())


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
