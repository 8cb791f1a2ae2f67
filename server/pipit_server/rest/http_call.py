"""One HTTP call: its body on the way in, and a long or streamed reply on the way out."""

import asyncio
import json
import zlib
from collections.abc import AsyncIterator, Collection, Iterable, Iterator
from functools import cached_property, partial
from itertools import chain
from typing import Any

from fastapi import Request
from starlette.requests import empty_receive, empty_send
from starlette.types import Receive, Scope, Send

from pipit_model.checkpoint.summaries import format_bytes
from pipit_server.errors import InvalidRequest, TooLarge, TooSlow
from pipit_server.piecewise.json_text import HoldsLongList, encode_json, read_object, write_json
from pipit_server.service.admission.call import Call
from pipit_server.service.service import Service

MAX_TEXT_BODY_BYTES = 4 << 20
MAX_UPLOAD_BYTES = 32 << 20
SLOWEST_BYTES_PER_SECOND = 16 << 10
HAS_ARRIVED = "pipit.has_arrived"  # a scope's key, set once the whole body has been received
ON_LEAVING = "pipit.on_leaving"  # a scope's key for what to call when the connection is lost
MODEL_IN_PATH = "pipit.model_in_path"  # a scope's key for the NAME of /models/NAME/...

_CHUNK_BYTES = 256 << 10
_JSON_HEADERS = [(b"content-type", b"application/json")]
_UNBUFFERED = [(b"cache-control", b"no-cache, no-transform"), (b"x-accel-buffering", b"no")]
_STREAM_HEADERS = [(b"content-type", b"text/event-stream; charset=utf-8"), *_UNBUFFERED]
_LINES_HEADERS = [(b"content-type", b"application/x-ndjson"), *_UNBUFFERED]


def headers_of(scope: Scope) -> dict[str, str]:
    """The first value of each header, as a dict. Starlette's searches a list on every lookup."""
    if "pipit.headers" not in scope:
        pairs = reversed(scope["headers"])
        scope["pipit.headers"] = {k.decode("latin-1"): v.decode("latin-1") for k, v in pairs}
    headers: dict[str, str] = scope["pipit.headers"]
    return headers


class HttpCall(Call):
    body = b""
    has_begun_reply = has_left = False
    truncated_texts: Iterable[Any] = ()  # for each text of an encoder: was it cut?
    names_events = False  # if true, a streamed event has its `type` in an `event:` line
    _reply_headers, _event_start, _event_end = _STREAM_HEADERS, "data: ", "\n\n"
    _json: dict[str, Any] | None = None

    def __init__(
        self, endpoint: str, scope: Scope, receive: Receive = empty_receive, send: Send = empty_send
    ) -> None:
        super().__init__("rest", endpoint, headers_of(scope))
        self._scope, self._receive, self._send = scope, receive, send
        self.extra_headers: list[tuple[bytes, bytes]] = []  # for the reply; a route may add some
        if scope["query_string"] or MODEL_IN_PATH in scope:
            in_url = scope.get(MODEL_IN_PATH), self.query.get("model")
            self.url_models = [name for name in in_url if name]

    @property
    def request(self) -> Request:
        return Request(self._scope)

    @property
    def added_headers(self) -> list[tuple[bytes, bytes]]:
        usual = [(name.encode(), value.encode()) for name, value in self.reply_headers]
        return usual + self.extra_headers

    @property
    def query(self) -> dict[str, str]:
        return dict(self.request.query_params) if self._scope["query_string"] else {}

    @cached_property
    def looks_like_json(self) -> bool:
        start = self.body[:100].decode(json.detect_encoding(self.body), "replace")
        return start.lstrip().startswith(("{", "[["))

    async def json(self, long_lists: Collection[str] = ()) -> dict[str, Any]:
        """The body as JSON, whatever its content type says, so that a bare `curl -d` works."""
        if self._json is None:
            options = None, long_lists, self.check
            self._json = await self.parse(read_object, self.body, "the body", *options)
        return self._json

    async def read_body(self, service: Service, limit: int) -> None:
        """Reads and decompresses the body. From here on, a client that leaves cancels the call."""
        self._scope[ON_LEAVING] = partial(self._leave, asyncio.current_task())
        self.cleanup.callback(self._scope.pop, ON_LEAVING)
        declared = self.headers.get("content-length", "")
        if declared.isdigit() and int(declared) > limit:
            size, most = format_bytes(int(declared)), format_bytes(limit)
            raise TooLarge(f"the body has {size}, which is more than the limit of {most}")
        if HAS_ARRIVED in self._scope:  # which spares a timer
            self.body = await self._read_to_end(service, limit, bytearray(), None)
        else:
            body, seconds = bytearray(), service.settings.slow_client_seconds
            try:
                async with asyncio.timeout(seconds) as slowness:
                    self.body = await self._read_to_end(service, limit, body, slowness)
            except TimeoutError:
                raise TooSlow(
                    f"the body stopped at {len(body):,} bytes; the limit is {seconds:g} s, "
                    f"and a second more for every {SLOWEST_BYTES_PER_SECOND:,} bytes"
                ) from None
        if encoding := self.headers.get("content-encoding"):
            self.body = await self.run(limit, _decompressed, self.body, encoding, limit)
            service.tracker.hold_body(self, len(self.body))

    async def _read_to_end(
        self, service: Service, limit: int, body: bytearray, slowness: asyncio.Timeout | None
    ) -> bytes:
        while (message := await self._receive())["type"] == "http.request":
            body += (data := message.get("body", b""))
            _check_size(len(body), limit)
            service.tracker.hold_body(self, len(body))
            if not message.get("more_body"):
                return bytes(body)
            if slowness and (deadline := slowness.when()):
                slowness.reschedule(deadline + len(data) / SLOWEST_BYTES_PER_SECOND)
        self.has_left = True
        raise asyncio.CancelledError

    def _leave(self, task: asyncio.Task[Any] | None) -> None:
        self.has_left = task is not None and task.cancel()

    def stream_as_lines(self) -> None:
        """Each event becomes a bare line of JSON, and not a server-sent event."""
        self._reply_headers, self._event_start, self._event_end = _LINES_HEADERS, "", "\n"

    async def send_events(self, events: AsyncIterator[Any], last_line: bytes) -> None:
        async for event in events:
            try:
                data = self._event(event)
            except HoldsLongList:
                texts = chain([self._heading(event)], write_json(event), [self._event_end])
                await self._send_texts(texts)
            else:
                await self._send_chunk(data)
        await self._send_chunk(last_line, is_last=True)

    async def send_last_event(self, event: Any) -> None:
        await self._send_chunk(self._event(event), is_last=True)

    async def send_json(self, value: Any) -> None:
        try:
            body = encode_json(value).encode()
            self._reply_headers = [*_JSON_HEADERS, (b"content-length", b"%d" % len(body))]
        except HoldsLongList:
            body, self._reply_headers = b"", _JSON_HEADERS
            await self._send_texts(write_json(value))
        await self._send_chunk(body, is_last=True)

    def _heading(self, event: Any) -> str:
        name = f"event: {event.get('type', 'error')}\n" if self.names_events else ""
        return name + self._event_start

    def _event(self, event: Any) -> bytes:
        return f"{self._heading(event)}{encode_json(event)}{self._event_end}".encode()

    async def _send_texts(self, texts: Iterator[str]) -> None:
        """Each chunk is made only when the client has taken the one before."""
        is_full = True
        while is_full:
            data = await self.lanes.light.run(self.caller, partial(_next_chunk, texts))
            await self._send_chunk(data)
            is_full = len(data) >= _CHUNK_BYTES

    async def _send_chunk(self, data: bytes, *, is_last: bool = False) -> None:
        # Not before the first chunk, so that an early failure still gets its own status.
        if not self.has_begun_reply:
            headers = [*self._reply_headers, *self.added_headers]
            await self._send({"type": "http.response.start", "status": 200, "headers": headers})
            self.has_begun_reply = True
        await self._send({"type": "http.response.body", "body": data, "more_body": not is_last})


def _check_size(size: int, limit: int) -> None:
    if size > limit:
        raise TooLarge(f"the body has more than the limit of {format_bytes(limit)}")


def _decompressed(body: bytes, encoding: str, limit: int) -> bytes:
    encoding = encoding.strip().lower()
    if encoding in ("br", "zstd", "compress") or "," in encoding:
        raise InvalidRequest(f"the body is in {encoding!r:.40}; Pipit decodes gzip and deflate")
    if encoding not in ("gzip", "x-gzip", "deflate"):  # some clients put a charset in this header
        return body
    inflater = zlib.decompressobj(zlib.MAX_WBITS | 32)  # which takes either format
    try:
        body = inflater.decompress(body, limit + 1)
    except zlib.error as error:
        raise InvalidRequest(f"the body is not valid {encoding}: {error}") from None
    _check_size(len(body), limit)
    if inflater.unused_data or not inflater.eof:
        cause = "goes on after its end" if inflater.eof else "is cut short"
        raise InvalidRequest(f"the body is not valid {encoding}: it {cause}")
    return body


def _next_chunk(texts: Iterator[str]) -> bytes:
    chunk = bytearray()
    for text in texts:
        chunk += text.encode()
        if len(chunk) >= _CHUNK_BYTES:
            break
    return bytes(chunk)
