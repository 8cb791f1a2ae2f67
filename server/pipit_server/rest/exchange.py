"""Runs one HTTP call: reads its body, notices a client that leaves, and sends the reply."""

import asyncio
import json
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import dataclass
from typing import Any

from fastapi import Request, Response
from starlette.types import Receive, Scope, Send

from pipit_server.service.calls import Call
from pipit_server.service.errors import InvalidRequest, ServiceError, TooLarge, TooSlow
from pipit_server.service.nesting import check_nesting
from pipit_server.service.service import Service

MAX_TEXT_BODY_BYTES = 4 << 20
MAX_UPLOAD_BYTES = 32 << 20
SLOWEST_BYTES_PER_SECOND = 16 << 10

STATUS = {
    "invalid_request": 400,
    "unauthenticated": 401,
    "forbidden": 403,
    "model_not_found": 404,
    "too_slow": 408,
    "too_large": 413,
    "overloaded": 429,
    "internal": 500,
    "unavailable": 503,
    "deadline_exceeded": 504,
}

ErrorFormat = Callable[[ServiceError], tuple[int, Any]]  # gives the status and the JSON

# ASCII only, because some clients split lines at U+2028 and U+0085.
_encode = json.JSONEncoder(separators=(",", ":"), allow_nan=False, check_circular=False).encode
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache, no-transform"),
    (b"x-accel-buffering", b"no"),
]


def native_error(error: ServiceError) -> tuple[int, Any]:
    fields = {"message": error.message, "type": error.type, "param": error.param}
    return STATUS[error.type], {"error": fields}


def json_response(content: Any, status: int = 200) -> Response:
    return Response(_encode(content), status, media_type="application/json")


def error_response(error: ServiceError, error_format: ErrorFormat = native_error) -> Response:
    status, content = error_format(error)
    response = json_response(content, status)
    if error.retry_seconds:
        response.headers["retry-after"] = str(error.retry_seconds)
    if status == 401:
        response.headers["www-authenticate"] = "Bearer"
    return response


@dataclass
class Exchange:
    service: Service
    call: Call
    request: Request
    error_format: ErrorFormat  # a handler may change it once it knows the dialect
    body: bytes = b""

    @property
    def looks_like_json(self) -> bool:
        return self.body[:100].lstrip(b"\xef\xbb\xbf \t\r\n").startswith((b"{", b"[["))

    def json(self) -> dict[str, Any]:
        """Whatever the content type says, so that a bare `curl -d` works."""
        check_nesting(self.body, "the body")
        try:
            value = json.loads(self.body)
        except RecursionError:
            raise InvalidRequest("the body is nested too deeply") from None
        except ValueError as error:
            raise InvalidRequest(f"the body is not valid JSON: {error}") from None
        if not isinstance(value, dict):
            raise InvalidRequest(f"the body must be a JSON object, not {type(value).__name__}")
        return value


@dataclass(frozen=True)
class EventStream:
    events: AsyncIterator[Any]
    last_line: bytes = b""


Handler = Callable[[Exchange], Awaitable[Any]]  # gives JSON values, a Response or an EventStream


class Handled(Response):
    """The response is where the work happens, because a stream outlives its route function."""

    def __init__(
        self,
        request: Request,
        endpoint: str,
        handler: Handler,
        error_format: ErrorFormat = native_error,
        max_body_bytes: int = MAX_TEXT_BODY_BYTES,
    ) -> None:
        super().__init__()
        self._request, self._endpoint, self._handler = request, endpoint, handler
        self._error_format, self._max_body_bytes = error_format, max_body_bytes
        self._is_streaming = False
        self._watcher: asyncio.Task[None] | None = None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            # A client that leaves brings this deadline forward, which cancels the work.
            async with asyncio.timeout(None) as patience:
                await self._answer(scope, receive, send, patience)
        except TimeoutError:
            pass
        finally:
            if self._watcher:
                self._watcher.cancel()

    async def _answer(
        self, scope: Scope, receive: Receive, send: Send, patience: asyncio.Timeout
    ) -> None:
        service: Service = self._request.app.state.service
        try:
            with service.calls.track("rest", self._endpoint, self._request.headers) as call:
                exchange = Exchange(service, call, self._request, self._error_format)
                exchange.body = await self._read_body(exchange, receive, patience)
                self._watcher = asyncio.create_task(_watch(receive, patience))
                reply = await self._handler(exchange)
                if isinstance(reply, EventStream):
                    await self._stream(reply, call, send)
                    return
                response = reply if isinstance(reply, Response) else json_response(reply)
        except ServiceError as error:
            if self._is_streaming:
                await send(_chunk(_event(exchange.error_format(error)[1]), is_last=True))
                return
            response = error_response(error, exchange.error_format)
        response.raw_headers.append(_id_header(call))
        await response(scope, receive, send)

    async def _read_body(
        self, exchange: Exchange, receive: Receive, patience: asyncio.Timeout
    ) -> bytes:
        limit, body = self._max_body_bytes, bytearray()
        declared = self._request.headers.get("content-length", "")
        if declared.isdigit() and int(declared) > limit:
            raise TooLarge(f"the body has {int(declared):,} bytes; the limit is {limit:,}")
        seconds = exchange.service.settings.slow_client_seconds
        try:
            async with asyncio.timeout(seconds) as slowness:
                deadline = slowness.when() or 0
                while (message := await receive())["type"] == "http.request":
                    body += message.get("body", b"")
                    if len(body) > limit:
                        raise TooLarge(f"the body has more than the limit of {limit:,} bytes")
                    exchange.service.calls.hold_body(exchange.call, len(body))
                    if not message.get("more_body"):
                        return bytes(body)
                    slowness.reschedule(deadline + len(body) / SLOWEST_BYTES_PER_SECOND)
        except TimeoutError:
            raise TooSlow(
                f"the body stopped at {len(body):,} bytes; the limit is {seconds:g} s, "
                f"and a second more for every {SLOWEST_BYTES_PER_SECOND:,} bytes"
            ) from None
        patience.reschedule(0)
        return await asyncio.Future[bytes]()

    async def _stream(self, stream: EventStream, call: Call, send: Send) -> None:
        async for event in stream.events:
            # Not before the first event, so that an early failure still gets its own status.
            if not self._is_streaming:
                headers = [*_STREAM_HEADERS, _id_header(call)]
                await send({"type": "http.response.start", "status": 200, "headers": headers})
                self._is_streaming = True
            await send(_chunk(_event(event)))
        await send(_chunk(stream.last_line, is_last=True))


def _id_header(call: Call) -> tuple[bytes, bytes]:
    return b"x-request-id", call.request_id.encode()


async def _watch(receive: Receive, patience: asyncio.Timeout) -> None:
    await receive()  # after the body, only a disconnect can come
    patience.reschedule(0)


def _event(value: Any) -> bytes:
    return f"data: {_encode(value)}\n\n".encode()


def _chunk(data: bytes, *, is_last: bool = False) -> dict[str, Any]:
    return {"type": "http.response.body", "body": data, "more_body": not is_last}
