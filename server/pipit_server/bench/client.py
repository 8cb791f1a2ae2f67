"""Sends a request and records the reply's bytes with their times of arrival.

The load generator may share its cores with the server, so one thread does all the work, and it
parses nothing until the clock has stopped.
"""

import asyncio
import json
import os
import ssl
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from urllib.parse import urlsplit

from pipit_server.bench.errors import BenchError
from pipit_server.bench.workloads import CHAT_SAMPLING, SAMPLING, Chat, LoadRequest


@dataclass
class RecordedReply:
    request: LoadRequest
    sent_at: float
    packets: list[tuple[float, bytes]] = field(default_factory=list)

    @property
    def was_accepted(self) -> bool:
        status_line = b"".join(data for _, data in self.packets[:12])
        return status_line[8:12] == b" 200"


class _Recorder(asyncio.Protocol):
    def __init__(self, recording: RecordedReply, on_first_event: Callable[[], None] | None) -> None:
        self.closed = asyncio.Event()
        self._packets = recording.packets
        self._on_first_event = on_first_event

    def data_received(self, data: bytes) -> None:
        self._packets.append((time.perf_counter(), data))
        if self._on_first_event and b"data:" in b"".join(data for _, data in self._packets):
            self._on_first_event()
            self._on_first_event = None

    def connection_lost(self, exc: Exception | None) -> None:
        self.closed.set()  # a reply that was cut short is noticed when it is read


class LoadClient:
    def __init__(
        self, url: str, model: str | None = None, api_key: str | None = None, timeout: float = 600
    ) -> None:
        """`url` may end in /v1 or /v1/completions. `timeout` is in seconds, for each request."""
        try:
            parts = urlsplit(url)
            port = parts.port
        except ValueError as error:
            raise BenchError(f"{url!r} is not a URL: {error}") from None
        if parts.scheme not in ("http", "https") or not parts.hostname:
            raise BenchError(f"the URL must look like http://HOST:PORT, got {url!r}")
        if api_key and not (api_key.isascii() and api_key.isprintable()):
            raise BenchError("the API key must be printable ASCII")
        self._tls = ssl.create_default_context() if parts.scheme == "https" else None
        self._host, self._port = parts.hostname, port or (443 if self._tls else 80)
        self._model, self._timeout = model, timeout
        self._authority = parts.netloc.rpartition("@")[2]
        self._root = parts.path.rstrip("/").removesuffix("/completions").removesuffix("/v1")
        self._headers = (
            f"Host: {self._authority}\r\n"
            "Content-Type: application/json\r\n"
            "Connection: close\r\n"  # so the end of a reply is seen without parsing it
        ) + (f"Authorization: Bearer {api_key}\r\n" if api_key else "")

    async def record(
        self, request: LoadRequest, on_first_event: Callable[[], None] | None = None
    ) -> RecordedReply:
        message = self._encode(request)
        recording = RecordedReply(request, sent_at=time.perf_counter())
        recorder = _Recorder(recording, on_first_event)
        try:
            async with asyncio.timeout(self._timeout):
                transport = await self._connect(recorder)
                try:
                    transport.write(message)
                    await recorder.closed.wait()
                finally:
                    transport.abort()
        except TimeoutError:
            raise BenchError(
                f"{self._authority} did not finish a request within {self._timeout:g} s"
            ) from None
        return recording

    async def _connect(self, recorder: _Recorder) -> asyncio.Transport:
        try:
            transport, _ = await asyncio.get_running_loop().create_connection(
                lambda: recorder, self._host, self._port, ssl=self._tls
            )
        except OSError as error:
            # asyncio replaces the system's words for a refusal with "Connect call failed".
            is_refusal = isinstance(error, ConnectionError) and error.errno
            cause = os.strerror(error.errno or 0) if is_refusal else error
            raise BenchError(f"cannot connect to {self._authority}: {cause}") from None
        return transport

    def _encode(self, request: LoadRequest) -> bytes:
        fields: dict[str, object]
        if isinstance(chat := request.prompt, Chat):
            turns = {"system": chat.system, "user": chat.user}
            messages = [{"role": role, "content": text} for role, text in turns.items()]
            route, fields = "chat/completions", {"messages": messages, **CHAT_SAMPLING}
        else:
            route = "completions"
            fields = {"prompt": request.prompt, **SAMPLING, "ignore_eos": True}
        fields |= {
            "max_tokens": request.max_tokens,
            "seed": request.seed,
            "stream": True,
            "stream_options": {"include_usage": True},
        }
        body = json.dumps(fields | ({"model": self._model} if self._model else {})).encode()
        head = f"POST {self._root}/v1/{route} HTTP/1.1\r\n{self._headers}"
        return f"{head}Content-Length: {len(body)}\r\n\r\n".encode() + body
