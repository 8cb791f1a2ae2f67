"""POST /classify, and the image classification of Hugging Face's clients."""

import asyncio
import io
import json
from typing import Any

from fastapi import APIRouter, Request, Response
from pydantic import Field, InstanceOf
from pydantic.json_schema import SkipJsonSchema
from starlette.exceptions import HTTPException
from starlette.types import Message

from pipit_server.rest.dialects import Dialect
from pipit_server.rest.exchange import MAX_UPLOAD_BYTES, Exchange, Handled
from pipit_server.rest.openapi import A_ONE, documented
from pipit_server.service.classify_inputs import (
    ClassifyOptions,
    Images,
    Inputs,
    Rows,
    Tables,
    image_bytes,
    is_image,
)
from pipit_server.service.errors import InvalidRequest
from pipit_server.service.long_lists import LongList
from pipit_server.service.replies import classify_reply

router = APIRouter(tags=["Classifiers"])

_FORM_STEP_BYTES = 16 << 10
_A_RED_DOT = (
    "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAIAAACQd1PeAAAADElEQVR4nGP4z8AAAAMBAQDJ/pLvAAAAAElFTkSuQmCC"
)


class _Body(ClassifyOptions):
    features: list[Any] | dict[str, Any] | SkipJsonSchema[InstanceOf[LongList]] | None = Field(
        None, description="Rows or one row, each a list of cells or an object keyed by column."
    )
    images: list[str] | None = Field(None, fail_fast=True, description="Base64, or data: URLs.")


class _HubParameters(Dialect):
    unsupported = {"function_to_apply": ("softmax",)}

    top_k: int | None = None


class _HubBody(Dialect):
    inputs: str
    parameters: _HubParameters = _HubParameters.parse({})


_CLASSIFY = documented(
    {
        "A row, for digits": {"features": [A_ONE], "top_k": 2},
        "A picture in base64": {"images": [_A_RED_DOT], "top_k": 2},
    },
    _Body,
    reply={
        "model": "digits",
        "model_version": "0123456789abcdef",
        "results": [{"label": "1", "index": 1, "score": 0.98, "top": []}],
    },
)


@router.post("/classify", **_CLASSIFY)
async def classify(request: Request) -> Response:
    """Classify rows or pictures.

    The body is JSON, a picture, a CSV file, or a multipart upload of such files. `model`, `top_k`,
    `logits` and `timeout` go in the JSON, the form or the query.
    """
    return Handled(request, "classify", _classify, max_body_bytes=MAX_UPLOAD_BYTES)


async def _classify(exchange: Exchange) -> Any:
    fields, call = _query(exchange), exchange.call
    content_type = exchange.request.headers.get("content-type", "")
    inputs: Inputs
    if content_type.lower().startswith("multipart/form-data"):
        form, files = await _read_form(exchange)
        options = ClassifyOptions.parse(fields | _from_text(form))
        inputs = await call.parse(_sort_files, files)
    elif exchange.looks_like_json:
        raw = await exchange.json(long_lists=["features"])
        if "inputs" in raw:
            return await classify_for_hub(exchange, raw)
        options, inputs = await call.parse(_from_json, fields | raw)
    else:
        options, files = ClassifyOptions.parse(fields), [exchange.body]
        is_picture = content_type.startswith("image/")
        inputs = Images(files) if is_picture else await call.parse(_sort_files, files)
    return classify_reply(await exchange.service.classify(call, inputs, options))


def holds_image(raw: dict[str, Any]) -> bool:
    """Whether `inputs` is a picture in base64, as opposed to a prompt."""
    try:
        return isinstance(raw.get("inputs"), str) and is_image(image_bytes(raw["inputs"]))
    except InvalidRequest:
        return False


async def classify_for_hub(exchange: Exchange, raw: dict[str, Any] | None) -> Any:
    """`raw` is the JSON body, or None if the body is the picture itself."""
    exchange.call.endpoint = "classify"
    fields, images = _query(exchange), Images([exchange.body])
    if raw is not None:
        body = await exchange.call.parse(_HubBody.parse, raw)
        fields |= body.parameters.model_dump(exclude_none=True)
        images = Images([body.inputs])
    options = ClassifyOptions.parse(fields)
    reply = classify_reply(await exchange.service.classify(exchange.call, images, options))
    return [{"label": top["label"], "score": top["score"]} for top in reply["results"][0]["top"]]


def _from_json(fields: dict[str, Any]) -> tuple[ClassifyOptions, Inputs]:
    body = _Body.parse(fields)
    if (body.features is None) == (body.images is None):
        raise InvalidRequest("send one of `features` and `images`")
    if body.features is None:
        return body, Images(body.images or [])
    rows = body.features
    if isinstance(rows, dict) or (rows and not isinstance(rows[0], list | dict | LongList)):
        return body, Rows([rows])
    return body, Rows(rows)


def _query(exchange: Exchange) -> dict[str, Any]:
    request = exchange.request
    return _from_text(dict(request.query_params)) if request.scope["query_string"] else {}


def _from_text(fields: dict[str, str]) -> dict[str, Any]:
    """A query or a form has only text, so read numbers and truth values as JSON spells them."""

    def read(text: str) -> Any:
        try:
            return json.loads(text[:100].lower())
        except ValueError:
            return text

    return {name: text if name == "model" else read(text) for name, text in fields.items()}


def _sort_files(files: list[bytes]) -> Inputs:
    if not any(files):
        raise InvalidRequest("there is nothing to classify: no file was sent, or it has 0 bytes")
    return Images(files) if any(map(is_image, files)) else Tables(files)


async def _read_form(exchange: Exchange) -> tuple[dict[str, str], list[bytes]]:
    body = io.BytesIO(exchange.body)

    async def replay() -> Message:
        """In steps, since the parser runs on the event loop, and at worst byte by byte."""
        await asyncio.sleep(0)
        step = body.read(_FORM_STEP_BYTES)
        return {"type": "http.request", "body": step, "more_body": bool(step)}

    try:
        async with Request(exchange.request.scope, replay).form() as form:
            parts = form.multi_items()
            files = [await value.read() for _, value in parts if not isinstance(value, str)]
            return {name: value for name, value in parts if isinstance(value, str)}, files
    except (HTTPException, ValueError) as error:
        cause = error.detail if isinstance(error, HTTPException) else error
        raise InvalidRequest(f"the multipart body cannot be read: {cause}") from None
