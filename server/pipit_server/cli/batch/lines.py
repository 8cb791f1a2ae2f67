"""Answers one line of a batch, by calling the function of the route that a server would use."""

import json
from typing import Any

from pipit_server.cli import CommandError
from pipit_server.cli.batch.files import Line
from pipit_server.errors import InvalidRequest, ServiceError, TooLarge, Unavailable
from pipit_server.piecewise.json_text import read_object, write_json
from pipit_server.rest.dialects import ROUTES
from pipit_server.rest.dialects.openai.routes import error_format as openai_error
from pipit_server.rest.http_call import MAX_UPLOAD_BYTES, HttpCall
from pipit_server.rest.responses import native_error
from pipit_server.rest.routing import choose_route
from pipit_server.service.generate.prompts import derive_seed
from pipit_server.service.service import Service

Fields = dict[str, Any]

_OPENAI_PATHS = ("/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/embeddings")


async def answer_line(service: Service, seed: int | None, line: Line) -> Fields:
    named: Fields = {}
    try:
        body = _parse(line.text)
        line_seed = None if seed is None else derive_seed(seed, line.position)
        if "custom_id" in body and "body" in body:
            named = _take(body, "custom_id")
            return named | await _openai_reply(service, body, line_seed, line.number)
        named = _take(body, "id")
        return named | await _native_reply(service, body, line_seed)
    except Unavailable as error:  # no fault of this line's
        raise CommandError(f"{error}; run this again to go on") from None
    except ServiceError as error:
        return named | {"error": native_error(error)[1]["error"] | {"line": line.number}}


async def _native_reply(service: Service, body: Fields, seed: int | None) -> Fields:
    if (path := service.catalogue.models[0].route) in ("/classify", "/rerank"):
        path = "/rerank" if "query" in body else "/classify"
    if path == "/generate":
        body |= {"stream": None, "seed": seed if body.get("seed") is None else body["seed"]}
    if path == "/rerank":
        body.setdefault("truncate", None)  # or a line with `documents` is cut, as Cohere's are
    reply, cut = await _call_route(service, path, body)
    if isinstance(reply, list):  # TEI's replies have no place for an id
        key = "embeddings" if path == "/embed" else "results"
        return {key: reply} | ({"truncated": cut} if cut else {})
    for result in reply.get("results", [reply]) if path == "/generate" else ():
        for name in ("id", "timing"):  # these and `cached_tokens` would differ from run to run
            result.pop(name, None)
        result.get("usage", {}).pop("cached_tokens", None)
    return dict(reply)


async def _openai_reply(service: Service, line: Fields, seed: int | None, number: int) -> Fields:
    """For a line of OpenAI's Batch API. The command names the model, whatever the line says."""
    status, failure = 200, None
    try:
        if line.get("url") not in _OPENAI_PATHS or not isinstance(body := line["body"], dict):
            paths = ", ".join(_OPENAI_PATHS)
            raise InvalidRequest(f"`url` must be one of {paths}, and `body` an object", "url")
        seed = seed if body.get("seed") is None else body["seed"]
        body |= {"model": None, "stream": None, "seed": seed}
        reply, _ = await _call_route(service, line["url"], body)
    except Unavailable:
        raise
    except ServiceError as error:
        status, reply = openai_error(error)
        failure = reply["error"] | {"line": number}
    response = {"status_code": status, "request_id": f"line_{number}", "body": reply}
    return {"id": f"batch_req_{number}", "response": response, "error": failure}


async def _call_route(service: Service, path: str, body: Fields) -> tuple[Any, list[int]]:
    """The reply, and the indices of the texts that an encoder truncated."""
    # pandas writes a column of integers that has a gap as floats.
    body |= {key: int(x) for key, x in body.items() if type(x) is float and x.is_integer()}
    call = HttpCall("", {"type": "http", "headers": [], "query_string": b""})
    call.body = json.dumps(body).encode()
    with service.tracker.track(call):
        service.tracker.hold_body(call, len(call.body))
        route = await choose_route(service, ROUTES[f"POST {path}"], call)
        reply = json.loads("".join(write_json(await route.reply(service, call))))
    return reply, [at for at, was_cut in enumerate(call.truncated_texts) if was_cut]


def _parse(line: str) -> Fields:
    if len(line) >= MAX_UPLOAD_BYTES:
        raise TooLarge(f"the line has more than the limit of {MAX_UPLOAD_BYTES:,} characters")
    try:
        return read_object(line.encode(), "the line")
    except UnicodeEncodeError:
        raise InvalidRequest("the line is not Unicode: save the file as UTF-8") from None


def _take(body: Fields, key: str) -> Fields:
    """Removes the line's id from its body, to be repeated in the reply."""
    named = {key: body.pop(key)} if key in body else {}
    try:
        json.dumps(named, allow_nan=False)
    except ValueError:
        raise InvalidRequest(f"`{key}` holds a number that JSON does not have", key) from None
    return named
