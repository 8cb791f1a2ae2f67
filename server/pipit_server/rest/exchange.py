"""Runs one HTTP call: reads its body, notices a client that leaves, and sends the reply."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Collection, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import Any

from fastapi import Request, Response
from starlette.types import Receive, Scope, Send

from pipit_server.rest.compression import BodyDecoder
from pipit_server.service.calls import Call
from pipit_server.service.errors import InvalidRequest, ServiceError, TooLarge, TooSlow
from pipit_server.service.json_text import HoldsLongList, encode_json, read_json, write_json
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

_Headers = list[tuple[bytes, bytes]]

_CHUNK_BYTES = 256 << 10
_JSON_HEADERS = [(b"content-type", b"application/json")]
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache, no-transform"),
    (b"x-accel-buffering", b"no"),
]


def native_error(error: ServiceError) -> tuple[int, Any]:
    fields = {"message": error.message, "type": error.type, "param": error.param}
    return STATUS[error.type], {"error": fields}


def kserve_error(error: ServiceError) -> tuple[int, Any]:
    return STATUS[error.type], {"error": error.message}


def error_format_at(path: str) -> ErrorFormat:
    """For a request that reaches no route. tritonclient can print only a string."""
    return kserve_error if f"{path}/".startswith("/v2/") else native_error


def json_response(content: Any, status: int = 200) -> Response:
    return Response(encode_json(content), status, media_type="application/json")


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

    async def json(self, long_lists: Collection[str] = ()) -> dict[str, Any]:
        """Whatever the content type says, so that a bare `curl -d` works."""
        call = self.call
        value = await call.parse(read_json, self.body, "the body", None, long_lists, call.check)
        if not isinstance(value, dict):
            raise InvalidRequest(f"the body must be a JSON object, not {type(value).__name__}")
        return value


@dataclass(frozen=True)
class EventStream:
    events: AsyncIterator[Any]
    last_line: bytes = b""


Handler = Callable[[Exchange], Awaitable[Any]]  # gives a Response, an EventStream or JSON values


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
                try:
                    response = reply if isinstance(reply, Response) else json_response(reply)
                except HoldsLongList:
                    await self._send_long(write_json(reply), _JSON_HEADERS, call, send)
                    await send(_chunk(b"", is_last=True))
                    return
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
        limit, body, received = self._max_body_bytes, bytearray(), 0
        decoder = BodyDecoder(self._request.headers.get("content-encoding", ""))
        declared = self._request.headers.get("content-length", "")
        if declared.isdigit() and int(declared) > limit:
            raise TooLarge(f"the body has {int(declared):,} bytes; the limit is {limit:,}")
        seconds = exchange.service.settings.slow_client_seconds
        try:
            async with asyncio.timeout(seconds) as slowness:
                deadline = slowness.when() or 0
                while (message := await receive())["type"] == "http.request":
                    data, is_last = message.get("body", b""), not message.get("more_body")
                    received += len(data)
                    _check_size(received, limit)
                    async for step in decoder.decode(data, is_last):
                        body += step
                        _check_size(len(body), limit)
                        exchange.service.calls.hold_body(exchange.call, len(body))
                    if is_last:
                        return bytes(body)
                    slowness.reschedule(deadline + received / SLOWEST_BYTES_PER_SECOND)
        except TimeoutError:
            raise TooSlow(
                f"the body stopped at {received:,} bytes; the limit is {seconds:g} s, "
                f"and a second more for every {SLOWEST_BYTES_PER_SECOND:,} bytes"
            ) from None
        patience.reschedule(0)
        return await asyncio.Future[bytes]()

    async def _stream(self, stream: EventStream, call: Call, send: Send) -> None:
        async for event in stream.events:
            try:
                data = _event(event)
            except HoldsLongList:
                texts = chain(["data: "], write_json(event), ["\n\n"])
                await self._send_long(texts, _STREAM_HEADERS, call, send)
            else:
                await self._send(data, _STREAM_HEADERS, call, send)
        await send(_chunk(stream.last_line, is_last=True))

    async def _send_long(
        self, texts: Iterator[str], headers: _Headers, call: Call, send: Send
    ) -> None:
        """Each chunk is made only when the client has taken the one before."""
        is_full = True
        while is_full:
            data = await call.lanes.light.run(call.caller, partial(_next_chunk, texts))
            await self._send(data, headers, call, send)
            is_full = len(data) >= _CHUNK_BYTES

    async def _send(self, data: bytes, headers: _Headers, call: Call, send: Send) -> None:
        # Not before the first chunk, so that an early failure still gets its own status.
        if not self._is_streaming:
            headers = [*headers, _id_header(call)]
            await send({"type": "http.response.start", "status": 200, "headers": headers})
            self._is_streaming = True
        await send(_chunk(data))


def _check_size(size: int, limit: int) -> None:
    if size > limit:
        raise TooLarge(f"the body has more than the limit of {limit:,} bytes")


def _next_chunk(texts: Iterator[str]) -> bytes:
    chunk = bytearray()
    for text in texts:
        chunk += text.encode()
        if len(chunk) >= _CHUNK_BYTES:
            break
    return bytes(chunk)


def _id_header(call: Call) -> tuple[bytes, bytes]:
    return b"x-request-id", call.request_id.encode()


async def _watch(receive: Receive, patience: asyncio.Timeout) -> None:
    await receive()  # after the body, only a disconnect can come
    patience.reschedule(0)


def _event(value: Any) -> bytes:
    return f"data: {encode_json(value)}\n\n".encode()


def _chunk(data: bytes, *, is_last: bool = False) -> dict[str, Any]:
    return {"type": "http.response.body", "body": data, "more_body": not is_last}
