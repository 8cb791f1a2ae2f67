"""A server on loopback, and what one request does to it."""

import contextlib
import http.client
import io
import re
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple, Self

import grpc
import psutil

from benchmarks.request_cost.cases import WARM_READERS, WARM_UP, Request
from tests.support.servers import serving

# Past either, the server is killed and started again.
CAP_SECONDS = 40
CAP_MB = 2000

_VERDICTS = {
    **dict.fromkeys(("200", "OK"), "served"),
    **dict.fromkeys(("400", "413", "422", "INVALID_ARGUMENT"), "refused"),
    "504": "late",
}


class Cost(NamedTuple):
    status: str
    seconds: float
    delay: float  # the longest that /health took
    # All its processes together, above the server as it was once warm.
    peak_mb: float
    kept_mb: float  # before this request
    reply_mb: float

    @property
    def verdict(self) -> str:
        return _VERDICTS.get(self.status, "failed")


class Subject:
    def __init__(self, arguments: list[str]) -> None:
        self._arguments, self._stack = arguments, contextlib.ExitStack()

    def __enter__(self) -> Self:
        self.restart()
        return self

    def __exit__(self, *exception: object) -> None:
        with contextlib.redirect_stdout(io.StringIO()):  # `serving` prints the log
            self._stack.close()

    def restart(self) -> None:
        self.__exit__()
        self._server = self._stack.enter_context(serving(*self._arguments))
        options = [("grpc.max_receive_message_length", -1), ("grpc.enable_http_proxy", 0)]
        channel = grpc.insecure_channel(self._server.grpc_address, options)
        self._channel = self._stack.enter_context(channel)
        for request in WARM_UP + WARM_READERS:
            self._send(request)
        self._warm_mb = self._memory("VmRSS")

    def measure(self, request: Request) -> Cost:
        for small in WARM_READERS:
            self._send(small)
        for process in self._processes():
            with contextlib.suppress(OSError):  # it has ended
                Path(f"/proc/{process.pid}/clear_refs").write_text("5")  # resets its peak
        kept = self._memory("VmRSS") - self._warm_mb
        peak, cap, done = 0.0, "", threading.Event()
        with ThreadPoolExecutor(2) as pool:
            probing, start = pool.submit(self._probe, done), time.monotonic()
            sending = pool.submit(self._send, request)
            while not (done.is_set() or cap):
                if sending.done() and (time.monotonic() > sending.result()[2] + request.linger):
                    done.set()
                time.sleep(0.02)
                peak = max(peak, self._memory("VmHWM") - self._warm_mb)
                cap = "over the memory cap" if peak > CAP_MB else ""
                cap = "over the time cap" if time.monotonic() > start + CAP_SECONDS else cap
            if cap:
                done.set()
                for process in self._processes():
                    process.kill()
        status, reply_bytes, ended = sending.result()
        if cap or self._server.metric("engine_restarts_total"):
            status = cap or "worker restarted"
            self.restart()
        return Cost(status, ended - start, probing.result(), peak, kept, reply_bytes / 1e6)

    def _connect(self) -> contextlib.closing[http.client.HTTPConnection]:
        port = self._server.http.base_url.port
        return contextlib.closing(http.client.HTTPConnection("127.0.0.1", port))

    def _send(self, request: Request) -> tuple[str, int, float]:
        """The status, the reply's size, and when it ended. It parses nothing, to spare the GIL."""
        size = 0
        try:
            if request.is_rpc:
                replies = self._channel.unary_stream(request.path)(request.body)
                status, size = "OK", sum(map(len, replies))
            else:
                with self._connect() as link:
                    link.request("POST", request.path, request.body, request.headers)
                    response = link.getresponse()
                    while data := response.read(1 << 20):
                        size += len(data)
                    status = str(response.status)
        except grpc.RpcError as error:
            status = error.code().name
        except (OSError, http.client.HTTPException) as error:
            status = type(error).__name__
        return status, size, time.monotonic()

    def _probe(self, done: threading.Event) -> float:
        worst = 0.0
        with self._connect() as link:
            while not done.wait(0.01 if worst else 0):
                start = time.monotonic()
                with contextlib.suppress(OSError, http.client.HTTPException):  # it was killed
                    link.request("GET", "/health")
                    link.getresponse().read()
                worst = max(worst, time.monotonic() - start)
        return worst

    def _processes(self) -> list[psutil.Process]:
        front_end = psutil.Process(self._server.process.pid)
        return [front_end, *front_end.children(recursive=True)]

    def _memory(self, field: str) -> float:
        total = 0.0
        for process in self._processes():
            with contextlib.suppress(OSError):
                status = Path(f"/proc/{process.pid}/status").read_text()
                if found := re.search(rf"{field}:\s*(\d+)", status):
                    total += int(found[1]) * 1024 / 1e6
        return total
