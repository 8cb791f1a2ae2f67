"""POST /classify."""

import asyncio
import io
import json
from typing import Any

from fastapi import Request
from pydantic import Field, InstanceOf
from pydantic.json_schema import SkipJsonSchema
from python_multipart.multipart import parse_options_header
from starlette.exceptions import HTTPException
from starlette.types import Message

from pipit_model.inputs.pictures import is_picture
from pipit_server.errors import InvalidRequest
from pipit_server.piecewise.long_lists import LongList
from pipit_server.rest.http_call import MAX_UPLOAD_BYTES, HttpCall
from pipit_server.rest.openapi import A_ONE, documented
from pipit_server.rest.routing import Dialect
from pipit_server.service.classify import native
from pipit_server.service.classify.inputs import (
    ClassifyOptions,
    Images,
    Inputs,
    Rows,
    Tables,
)
from pipit_server.service.embed import tasks
from pipit_server.service.embed.schema import Items
from pipit_server.service.service import Service

dialect = Dialect("Classifiers", max_body_bytes=MAX_UPLOAD_BYTES)

_FORM_STEP_BYTES = 16 << 10
_A_RED_DOT = (
    "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAIAAACQd1PeAAAADElEQVR4nGP4z8AAAAMBAQDJ/pLvAAAAAElFTkSuQmCC"
)


class _FileOptions(ClassifyOptions):
    origins: bool = False


class _ClassifyBody(ClassifyOptions):
    features: list[Any] | dict[str, Any] | SkipJsonSchema[InstanceOf[LongList]] | None = Field(
        None, description="Rows or one row, each a list of cells or an object keyed by column."
    )
    images: list[str] | None = Field(None, fail_fast=True, description="Base64, or data: URLs.")
    texts: Items | None = Field(None, description="Each a text, or a pair of texts.")


_CLASSIFY = documented(
    {
        "A row, for digits": {"features": [A_ONE], "top_k": 2},
        "A picture in base64": {"images": [_A_RED_DOT], "top_k": 2},
        "A text": {"texts": ["What a lovely bird!"]},
    },
    _ClassifyBody,
    reply={
        "model": "digits",
        "model_version": "0123456789abcdef",
        "results": [{"label": "1", "index": 1, "score": 0.98, "top": []}],
    },
)


@dialect.route("POST /classify", "classify", _CLASSIFY)
async def classify(service: Service, call: HttpCall) -> Any:
    """Classify rows, pictures or texts.

    The body is JSON, a picture, a table (CSV, .xlsx or Parquet), or a multipart upload of such
    files. The options go in the JSON, the form or the query.
    """
    fields = from_text(call.query)
    inputs: Inputs
    options: ClassifyOptions
    if (raw := await json_body(call)) is not None:
        options = body = await call.parse(_ClassifyBody.parse, fields | raw)
        if [body.features, body.images, body.texts].count(None) != 2:
            raise InvalidRequest("send one of `features`, `images` and `texts`")
        if body.texts is not None:
            call.timeout = body.timeout
            model = tasks.choose(service, call, body.model, "classify")
            return await native.classify_texts(call, model, body.texts, body)
        inputs = await call.parse(_from_json, body)
    elif _has_type(call, "multipart/form-data"):
        form, files, types = await _read_form(call)
        options = _FileOptions.parse(fields | from_text(form))
        inputs = await call.parse(_sort_files, files, types, options)
    else:
        options, files = _FileOptions.parse(fields), [call.body]
        inputs = Images(files)
        if not _has_type(call, "image/"):
            types = [call.headers.get("content-type")]
            inputs = await call.parse(_sort_files, files, types, options)
    call.timeout = options.timeout
    return await native.classify(service, call, inputs, options)


async def json_body(call: HttpCall) -> dict[str, Any] | None:
    is_json = call.looks_like_json and not _has_type(call, "multipart/form-data")
    return await call.json(long_lists=["features"]) if is_json else None


def _has_type(call: HttpCall, start: str) -> bool:
    return call.headers.get("content-type", "").lower().startswith(start)


def _from_json(body: _ClassifyBody) -> Inputs:
    if (rows := body.features) is None:
        return Images(body.images or [])
    if isinstance(rows, dict) or (rows and not isinstance(rows[0], list | dict | LongList)):
        return Rows([rows])
    return Rows(rows)


def from_text(fields: dict[str, str]) -> dict[str, Any]:
    """A query or a form has only text, so read numbers and truth values as JSON spells them."""

    def read(text: str) -> Any:
        try:
            return json.loads(text[:100].lower())
        except ValueError:
            return text

    return {
        name: text if name in ("model", "encoding") else read(text) for name, text in fields.items()
    }


def _sort_files(files: list[bytes], types: list[str | None], options: _FileOptions) -> Inputs:
    if not any(files):
        raise InvalidRequest("there is nothing to classify: no file was sent, or it has 0 bytes")
    if any(map(is_picture, files)):
        return Images(files)
    charsets = (parse_options_header((kind or "")[:200])[1].get(b"charset", b"") for kind in types)
    return Tables(files, [charset.decode("latin-1") for charset in charsets], options.origins)


async def _read_form(call: HttpCall) -> tuple[dict[str, str], list[bytes], list[str | None]]:
    body = io.BytesIO(call.body)

    async def replay() -> Message:
        """In steps, since the parser runs on the event loop, and at worst byte by byte."""
        await asyncio.sleep(0)
        step = body.read(_FORM_STEP_BYTES)
        return {"type": "http.request", "body": step, "more_body": bool(step)}

    try:
        async with Request(call.request.scope, replay).form() as form:
            parts = form.multi_items()
            uploads = [value for _, value in parts if not isinstance(value, str)]
            fields = {name: value for name, value in parts if isinstance(value, str)}
            return fields, [await x.read() for x in uploads], [x.content_type for x in uploads]
    except (HTTPException, ValueError) as error:
        cause = error.detail if isinstance(error, HTTPException) else error
        raise InvalidRequest(f"the multipart body cannot be read: {cause}") from None
