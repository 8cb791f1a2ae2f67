"""What uvicorn lacks on one connection: limits on slow peers and long headers, and ignoring an
offer to upgrade. This leans on its internals, so pyproject.toml bounds its version.
"""

import asyncio
from http import HTTPStatus
from itertools import chain
from typing import Any

import httptools
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from pipit_server.errors import InvalidRequest, ServiceError, TooLarge, TooSlow
from pipit_server.rest.http_call import HAS_ARRIVED, ON_LEAVING
from pipit_server.rest.responses import error_response

MAX_HEADER_BYTES = 64 << 10


class _HeadWithBody:
    """uvicorn writes a reply's head and body apart, which costs a packet and a system call."""

    def __init__(self, transport: asyncio.Transport) -> None:
        self._transport = transport
        self.is_closing, self.close = transport.is_closing, transport.close
        self._head: bytes | None = None  # empty once it has gone

    def write(self, data: bytes) -> None:
        if self._head is not None:
            self._transport.write(self._head + data)
            self._head = b""
        elif data.startswith(b"HTTP/1.1 100"):  # the client waits for this
            self._transport.write(data)
        else:
            self._head = data


class GuardedConnection(HttpToolsProtocol):
    def __init__(self, slow_seconds: float, **arguments: Any) -> None:
        super().__init__(**arguments)
        self._slow_seconds = slow_seconds
        self._read_timer: asyncio.TimerHandle | None = None
        self._write_timer: asyncio.TimerHandle | None = None
        self._header_bytes: int | None = None  # None unless headers or trailers are being read
        self._plain_head: bytes | None = None  # of a request that offers an upgrade, without it
        self._refusal: ServiceError | None = None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._await_headers()

    def connection_lost(self, exc: Exception | None) -> None:
        for timer in (self._read_timer, self._write_timer):
            if timer:
                timer.cancel()
        super().connection_lost(exc)
        if self.cycle and (leave := self.cycle.scope.get(ON_LEAVING)):
            leave()  # type: ignore[operator]

    def data_received(self, data: bytes) -> None:
        if self._header_bytes is not None:
            self._header_bytes += len(data)
        self._unset_keepalive_if_required()
        try:
            self._parse(memoryview(data))
        except httptools.HttpParserError:
            self.logger.warning("Invalid HTTP request received.")
            self._refuse(self._refusal or InvalidRequest("the request is not valid HTTP/1.1"))
            return
        if (self._header_bytes or 0) > MAX_HEADER_BYTES:
            self._refuse(_too_long())
        elif self.cycle is None or self.cycle.response_complete:
            self._await_headers()  # this also ends the endless body of a refused request

    def _parse(self, data: memoryview) -> None:
        """The parser takes all that follows `Upgrade` for the new protocol, even the body.

        Java and `curl --http2` offer h2c, so such a request is parsed anew without that header.
        """
        while data:
            try:
                self.parser.feed_data(data)
                return
            except httptools.HttpParserUpgrade as upgrade:
                data = data[upgrade.args[0] :]
            head, self._plain_head = self._plain_head, None
            if head:
                # The old parser reads nothing more if the request said `Connection: close`.
                self.parser = httptools.HttpRequestParser(self)
                self.parser.set_dangerous_leniencies(lenient_data_after_close=True)  # as uvicorn's
                self.parser.feed_data(head)

    def on_message_begin(self) -> None:
        super().on_message_begin()
        self._header_bytes = 0

    def on_headers_complete(self) -> None:
        self._header_bytes = None
        if self._read_timer:
            self._read_timer.cancel()
            self._read_timer = None
        if len(self.url) + sum(map(len, chain(*self.headers))) > MAX_HEADER_BYTES:
            self._refusal = _too_long()
            raise self._refusal  # the parser stops, with an error of its own
        if self.parser.should_upgrade() and (method := self.parser.get_method()) != b"CONNECT":
            lines = [b"%b %b HTTP/%b" % (method, self.url, self.parser.get_http_version().encode())]
            lines += [b": ".join(header) for header in self.headers if header[0] != b"upgrade"]
            self._plain_head = b"\r\n".join([*lines, b"", b""])
        else:
            super().on_headers_complete()
            if self.scope["method"] != "HEAD":
                self.cycle.transport = _HeadWithBody(self.transport)  # type: ignore[assignment]

    def on_chunk_header(self) -> None:
        self._header_bytes = 0  # trailers follow, if this is the last chunk

    def on_body(self, body: bytes) -> None:
        self._header_bytes = None
        super().on_body(body)

    def on_message_complete(self) -> None:
        self._header_bytes = None
        if self._plain_head is None:
            self.scope[HAS_ARRIVED] = True  # type: ignore[literal-required]
            super().on_message_complete()
            if not self.pipeline:
                self.flow.resume_reading()  # a large body has paused it, which hides a disconnect

    def pause_writing(self) -> None:
        super().pause_writing()
        self._write_timer = self.loop.call_later(self._slow_seconds, self.transport.abort)

    def resume_writing(self) -> None:
        super().resume_writing()
        if self._write_timer:
            self._write_timer.cancel()

    def _await_headers(self) -> None:
        if self._read_timer is None:
            self._read_timer = self.loop.call_later(self._slow_seconds, self._give_up)

    def _give_up(self) -> None:
        if self._header_bytes is not None:
            limit = f"the limit of {self._slow_seconds:g} s"
            self._refuse(TooSlow(f"the headers did not arrive within {limit}"))
        self.transport.close()

    def _refuse(self, error: ServiceError) -> None:
        if self.transport.is_closing():
            return
        # In the middle of another reply, an error would be read as part of that.
        if self.cycle is None or self.cycle.response_complete or not self.cycle.response_started:
            response = error_response(error)
            status = HTTPStatus(response.status_code)
            lines = [f"HTTP/1.1 {status.value} {status.phrase}".encode(), b"connection: close"]
            lines += [b": ".join(header) for header in response.raw_headers]
            self.transport.write(b"\r\n".join([*lines, b"", response.body]))
        self.transport.close()


def _too_long() -> ServiceError:
    return TooLarge(f"the URL and headers have more than the limit of {MAX_HEADER_BYTES:,} bytes")
