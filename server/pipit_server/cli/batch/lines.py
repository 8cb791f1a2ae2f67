"""Answers one line, through the very route that a server would take."""

import asyncio
import json
from collections import deque
from typing import Any

from starlette.types import Message

from pipit_server.cli import CommandError
from pipit_server.cli.batch.files import Line
from pipit_server.errors import InvalidRequest, ServiceError, TooLarge, Unavailable
from pipit_server.piecewise.json_text import read_json
from pipit_server.rest.app import create_app
from pipit_server.rest.dialects.tei import CUT_TEXTS
from pipit_server.rest.http_call import MAX_UPLOAD_BYTES
from pipit_server.rest.responses import native_error
from pipit_server.service.generate.prompts import derive_seed
from pipit_server.service.service import Service

Fields = dict[str, Any]

_ROUTES = {"decoder": "/generate", "embedding": "/embed"}
_LISTS = {"/embed": "embeddings", "/rerank": "results"}  # TEI's replies have no place for an id


class Answerer:
    def __init__(self, service: Service, seed: int | None) -> None:
        self._app, self._seed = create_app(service), seed
        self._route = _ROUTES.get(service.catalogue.models[0].describe()["kind"], "/classify")

    async def answer(self, line: Line) -> Fields:
        named: Fields = {}
        try:
            body = _parse(line.number, line.text)
            named = _take_id(body)
            return named | await self._reply(line.position, body)
        except ServiceError as error:
            return {**named, **native_error(error)[1]}

    async def _reply(self, position: int, body: Fields) -> Fields:
        # pandas writes a column of integers that has a gap as floats.
        body |= {key: int(x) for key, x in body.items() if type(x) is float and x.is_integer()}
        route = "/rerank" if self._route == "/classify" and "query" in body else self._route
        if route == "/generate":
            body.pop("stream", None)
            if self._seed is not None and body.get("seed") is None:
                body["seed"] = derive_seed(self._seed, position)
        if route == "/rerank":
            body.setdefault("truncate", None)  # or a line with `documents` is cut, as Cohere's are
        cut: list[int] = []
        status, reply = await self._post(route, json.dumps(body).encode(), cut)
        if status == Unavailable.http_status:  # no fault of this line's
            raise CommandError(f"{_as_native(status, reply)['message']}; run this again to go on")
        if status != 200:
            return {"error": _as_native(status, reply)}
        if isinstance(reply, list):
            return {_LISTS.get(route, "results"): reply} | ({"truncated": cut} if cut else {})
        for own in reply.get("results", [reply]) if route == "/generate" else ():
            # These would differ from run to run.
            for fields, name in (
                (own, "id"),
                (own, "timing"),
                (own.get("usage", {}), "cached_tokens"),
            ):
                fields.pop(name, None)
        return dict(reply)

    async def _post(self, route: str, body: bytes, cut: list[int]) -> tuple[int, Any]:
        """`cut` gains the indices of the texts that were cut."""
        unread = deque[Message]([{"type": "http.request", "body": body}])
        sent: list[Message] = []

        async def receive() -> Message:
            return unread.pop() if unread else await asyncio.Future()  # we never hang up

        async def send(message: Message) -> None:
            sent.append(message)

        scope = {"type": "http", "method": "POST", "path": route, "scheme": "http", CUT_TEXTS: cut}
        await self._app({**scope, "headers": [], "query_string": b""}, receive, send)
        return sent[0]["status"], json.loads(b"".join(own["body"] for own in sent[1:]))


def _parse(number: int, line: str) -> Fields:
    subject = f"line {number}"
    if len(line) >= MAX_UPLOAD_BYTES:
        raise TooLarge(f"{subject} has more than the limit of {MAX_UPLOAD_BYTES:,} characters")
    try:
        body = read_json(line.encode(), subject)
    except UnicodeEncodeError:
        raise InvalidRequest(f"{subject} is not Unicode: save the file as UTF-8") from None
    if not isinstance(body, dict):
        raise InvalidRequest(f"{subject} must be a JSON object, not {type(body).__name__}")
    return body


def _take_id(body: Fields) -> Fields:
    named = {"id": body.pop("id")} if "id" in body else {}
    try:
        json.dumps(named, allow_nan=False)
    except ValueError:
        raise InvalidRequest("`id` holds a number that JSON does not have", "id") from None
    return named


def _as_native(status: int, reply: Fields) -> Fields:
    """TEI's routes give an error as a string."""
    if isinstance(error := reply["error"], dict):
        return error
    kinds = {404: "model_not_found", 413: "too_large", 424: "internal", 504: "deadline_exceeded"}
    return {"message": error, "type": kinds.get(status, InvalidRequest.type), "param": None}
