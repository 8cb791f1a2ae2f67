"""The REST transport."""

import base64
import contextlib
import json
import ssl
import struct
import time
from collections.abc import Iterator
from email.utils import parsedate_to_datetime
from typing import Any
from urllib.parse import quote

import httpx2

from pipit_client import errors
from pipit_client.attempts import Attempts
from pipit_client.endpoint import Endpoint
from pipit_client.results import Fields
from pipit_client.streams import STREAMING, AsyncReplies, Replies

_CONNECT_SECONDS = 10
# For error replies that do not come from Pipit, such as a proxy's.
_BY_STATUS: dict[int, type[errors.PipitError]] = {
    401: errors.Unauthenticated,
    403: errors.Forbidden,
    413: errors.TooLarge,
    429: errors.Overloaded,
    502: errors.Unavailable,
    503: errors.Unavailable,
    504: errors.DeadlineExceeded,
}


class RestTransport:
    def __init__(self, endpoint: Endpoint) -> None:
        self._url, self._http = endpoint.url, httpx2.Client(**_settings(endpoint))

    def send(self, operation: str, fields: Fields, attempts: Attempts) -> Replies:
        request = _request(operation, fields, attempts)
        with _typed_errors(self._url, attempts), self._http.stream(**request) as response:
            if operation == STREAMING and response.is_success:
                yield from filter(None, (_event(line, attempts) for line in response.iter_lines()))
            else:
                yield _reply(operation, response, response.read())

    def close(self) -> None:
        self._http.close()


class AsyncRestTransport:
    def __init__(self, endpoint: Endpoint) -> None:
        self._url, self._http = endpoint.url, httpx2.AsyncClient(**_settings(endpoint))

    async def send(self, operation: str, fields: Fields, attempts: Attempts) -> AsyncReplies:
        request = _request(operation, fields, attempts)
        with _typed_errors(self._url, attempts):
            async with self._http.stream(**request) as response:
                if operation == STREAMING and response.is_success:
                    async for line in response.aiter_lines():
                        if event := _event(line, attempts):
                            yield event
                else:
                    yield _reply(operation, response, await response.aread())

    async def close(self) -> None:
        await self._http.aclose()


def _settings(endpoint: Endpoint) -> dict[str, Any]:
    verify: ssl.SSLContext | bool = True
    if endpoint.tls_ca or endpoint.tls_cert:
        verify = ssl.create_default_context(cafile=endpoint.tls_ca)
        if endpoint.tls_cert:
            verify.load_cert_chain(endpoint.tls_cert, endpoint.tls_key)
    return {
        "base_url": endpoint.url,
        "headers": endpoint.headers,
        "verify": verify,
        "trust_env": not endpoint.is_local,
        "limits": httpx2.Limits(max_connections=None),  # requests queue at the server, not here
    }


def _request(operation: str, fields: Fields, attempts: Attempts) -> dict[str, Any]:
    left, rest = attempts.seconds_left(), dict(fields)
    timeout = httpx2.Timeout(left, connect=min(left, _CONNECT_SECONDS))
    request: dict[str, Any] = {"method": "POST", "url": operation.lower(), "timeout": timeout}
    if operation == STREAMING:
        # httpx's timeout starts anew with each read, so the server must end a stream that stalls.
        request["url"], rest["stream"], rest["timeout"] = "generate", True, left
    if operation == "ListModels":
        return request | {"method": "GET", "url": "info"}
    if operation in ("LoadModel", "UnloadModel"):
        request["method"] = "PUT" if operation == "LoadModel" else "DELETE"
        request["url"] = f"admin/models/{quote(rest.pop('name'), safe='')}"
    # These two routes, unlike /embed and /rerank, give typed errors and say which texts were cut.
    if operation == "Embed":
        request["url"] = "v1/embeddings"
        rest |= {"input": rest.pop("texts"), "encoding_format": "base64"}
    if operation == "Rerank":
        request["url"], rest["documents"] = "v1/rerank", rest.pop("texts")
        rest.setdefault("truncate", None)  # the model's setting, and not Cohere's, which is to cut
    if files := [rest.pop("csv")] if "csv" in rest else rest.pop("images", None):
        return request | {"params": rest, "files": [("file", ("file", data)) for data in files]}
    try:
        # Not httpx's encoder, which refuses NaN: the server reads it as a gap, or names the field.
        body = json.dumps(rest)
    except TypeError as error:
        raise errors.InvalidRequest(str(error)) from None
    return request | {"content": body, "headers": {"content-type": "application/json"}}


@contextlib.contextmanager
def _typed_errors(url: str, attempts: Attempts) -> Iterator[None]:
    try:
        yield
    except (httpx2.ReadTimeout, httpx2.WriteTimeout):
        raise attempts.too_late() from None
    except (httpx2.RequestError, ssl.SSLError) as error:
        cause = str(error) or type(error).__name__
        raise errors.ConnectionFailed(f"no answer from {url}: {cause}") from error


def _reply(operation: str, response: httpx2.Response, body: bytes) -> Fields:
    if not response.is_success:
        raise _in_our_terms(operation, _refusal(response))
    with contextlib.suppress(ValueError, LookupError):
        if isinstance(fields := json.loads(body or "{}"), dict):
            return _as_grpc_has_it(operation, fields)
    raise errors.PipitError(f"{response.url} did not answer as a Pipit server does")


def _in_our_terms(operation: str, error: errors.PipitError) -> errors.PipitError:
    """Two of the routes have other names for what the caller knows as `texts`."""
    if (operation, error.param) not in (("Embed", "input"), ("Rerank", "documents")):
        return error
    return type(error)(error.message.replace(f"`{error.param}", "`texts", 1), "texts")


def _as_grpc_has_it(operation: str, fields: dict[str, Any]) -> Fields:
    if operation == "Embed":
        fields |= {"embeddings": fields["data"], "prompt_tokens": fields["usage"]["total_tokens"]}
        for embedding in fields["embeddings"]:
            data = base64.b64decode(embedding.pop("embedding"))
            embedding["values"] = list(struct.unpack(f"<{len(data) // 4}f", data))
    for result in fields["results"] if operation == "Rerank" else ():
        result["score"] = result["relevance_score"]
    return fields


def _event(line: str, attempts: Attempts) -> Fields | None:
    if not line.startswith("data:"):
        return None
    attempts.seconds_left()  # httpx's timeout is for each read, not for the whole stream
    try:
        event: Fields = json.loads(line.removeprefix("data:"))
    except ValueError:
        raise errors.ConnectionFailed("the stream broke off inside an event") from None
    if error := event.get("error"):
        raise errors.error_class(error["type"])(error["message"], error["param"])
    return event


def _refusal(response: httpx2.Response) -> errors.PipitError:
    wait = _retry_after(response.headers.get("retry-after", ""))
    try:
        error = response.json()["error"]
        return errors.error_class(error["type"])(error["message"], error["param"], wait)
    except (ValueError, LookupError, TypeError):
        message = f"{response.url} answered {response.status_code} {response.reason_phrase}"
        return _BY_STATUS.get(response.status_code, errors.PipitError)(message, None, wait)


def _retry_after(header: str) -> float | None:
    """The seconds that a Retry-After header asks for, which holds either seconds or a date."""
    if header.isdecimal():
        return float(header)
    try:
        return max(parsedate_to_datetime(header).timestamp() - time.time(), 0)
    except ValueError:
        return None
