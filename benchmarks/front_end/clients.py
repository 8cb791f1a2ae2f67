"""Clients that do next to nothing with a reply, so that a few of them can fill a server."""

import asyncio
import contextlib
import json
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any

import grpc
from google.protobuf.message import Message

Ask = Callable[[], Awaitable[int]]  # sends one request, and gives the number of its reply's events

_LAST_CHUNK = b"\r\n0\r\n\r\n"


class _HttpConnection(asyncio.Protocol):
    """Only a reply's head is parsed. An event is known by the blank line that ends it."""

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        assert hasattr(transport, "write")
        self._write = transport.write

    def ask(self, request: bytes) -> asyncio.Future[int]:
        self._reply = asyncio.Future[int]()
        self._head, self._tail, self._events = b"", b"", 0
        self._unread: int | None = None  # bytes of a body whose length is known
        self._write(request)
        return self._reply

    def data_received(self, data: bytes) -> None:
        if not self._head:
            self._head, _, data = data.partition(b"\r\n\r\n")
            if length := self._head.partition(b"content-length:")[2]:
                self._unread = int(length.split()[0])
        if not self._head.startswith(b"HTTP/1.1 200") or b'{"error":' in data:
            self._reply.set_exception(RuntimeError(f"a request failed: {self._head + data!r}"))
        elif self._unread is None:
            self._events += (self._tail[-1:] + data).count(b"\n\n")
            self._tail = (self._tail + data)[-len(_LAST_CHUNK) :]
            if self._tail == _LAST_CHUNK:
                self._reply.set_result(self._events)
        else:
            self._unread -= len(data)
            if not self._unread:
                self._reply.set_result(1)

    def connection_lost(self, exc: Exception | None) -> None:
        if hasattr(self, "_reply") and not self._reply.done():
            self._reply.set_exception(ConnectionError("the server closed a connection"))


@contextlib.asynccontextmanager
async def http_clients(
    url: str, count: int, path: str, body: Any = None
) -> AsyncIterator[list[Ask]]:
    """Each has its own connection. Without a body, the request is a GET."""
    host, port = url.removeprefix("http://").split(":")
    content = json.dumps(body).encode() if body else b""
    head = f"{'POST' if body else 'GET'} {path} HTTP/1.1\r\nHost: {host}\r\n"
    request = f"{head}Content-Length: {len(content)}\r\n\r\n".encode() + content
    connect = asyncio.get_running_loop().create_connection
    opened = [await connect(_HttpConnection, host, int(port)) for _ in range(count)]

    def asker(connection: _HttpConnection) -> Ask:
        return lambda: connection.ask(request)

    try:
        yield [asker(connection) for _, connection in opened]
    finally:
        for transport, _ in opened:
            transport.close()


@contextlib.asynccontextmanager
async def grpc_clients(
    address: str, count: int, method: str, message: Message
) -> AsyncIterator[list[Ask]]:
    """They share one channel, as gRPC's callers usually do."""
    async with grpc.aio.insecure_channel(address, [("grpc.enable_http_proxy", 0)]) as channel:
        # On the wire, one reply is a stream of one.
        call: Any = channel.unary_stream(f"/pipit.v1.Inference/{method}")
        request = message.SerializeToString()

        async def ask() -> int:
            return len([None async for _ in call(request)])

        await channel.channel_ready()
        yield [ask] * count


async def repeat(clients: list[Ask], requests: int) -> int:
    """Each client sends so many, one after the other. Gives the number of events."""

    async def run(ask: Ask) -> int:
        return sum([await ask() for _ in range(requests)])

    return sum(await asyncio.gather(*map(run, clients)))
