"""A contender while it runs: a server behind HTTP, or a library behind a pipe."""

import contextlib
import http.client
import json
import re
import socket
import subprocess
import tempfile
import time
from abc import ABC, abstractmethod
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import psutil

from benchmarks.compare.installation import child_environment
from pipit_server.bench.client import LoadClient
from pipit_server.bench.driver import measure
from pipit_server.bench.errors import BenchError
from pipit_server.bench.workloads import SAMPLING, WARM_UP, LoadRequest, Workload, rng_for

_READY_TIMEOUT_SECONDS = 180


class Running(ABC):
    def __init__(self, command: list[str], answers_on_pipe: bool) -> None:
        self._log = tempfile.TemporaryFile()  # noqa: SIM115 (closed with the process)
        self.started_at = time.perf_counter()
        self._process = subprocess.Popen(
            command,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE if answers_on_pipe else self._log,
            stderr=self._log,
            env=child_environment(),
        )

    @abstractmethod
    def wait_until_ready(self) -> None: ...

    @abstractmethod
    def version(self) -> str: ...

    @abstractmethod
    def measure(self, name: str, workload: Workload, seed: int) -> dict[str, Any]:
        """At least `seconds`, `prompt_tokens` and `output_tokens`."""

    def peak_memory_bytes(self) -> int:
        """The sum of each process's highest resident size, so shared pages count in each."""
        total = 0
        for process in self._family():
            with contextlib.suppress(FileNotFoundError, ProcessLookupError):
                status = Path(f"/proc/{process.pid}/status").read_text()
                if peak := re.search(r"VmHWM:\s*(\d+) kB", status):
                    total += 1024 * int(peak[1])
        return total

    def close(self) -> None:
        family = self._family()
        self._process.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.communicate(timeout=10)
        for process in family:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        self._process.wait()
        self._log.close()

    def _family(self) -> list[psutil.Process]:
        if self._process.poll() is not None:
            return []
        parent = psutil.Process(self._process.pid)
        return [parent, *parent.children(recursive=True)]

    def _exit_error(self) -> BenchError:
        code = self._process.wait()
        self._log.seek(0)
        last_lines = self._log.read().decode(errors="replace").splitlines()[-5:]
        return BenchError(f"it exited with code {code}: {' | '.join(last_lines)}")


class Server(Running):
    def __init__(self, command: list[str], engine: str) -> None:
        with socket.create_server(("127.0.0.1", 0)) as placeholder:
            self.port = placeholder.getsockname()[1]
        self._engine, self._is_pipit = engine, engine == "pipit"
        super().__init__([*command, "--port", str(self.port)], answers_on_pipe=False)

    def wait_until_ready(self) -> None:
        while self._get("/ready" if self._is_pipit else "/health") is None:
            if self._process.poll() is not None:
                raise self._exit_error()
            if time.perf_counter() - self.started_at > _READY_TIMEOUT_SECONDS:
                raise BenchError(f"it was not ready within {_READY_TIMEOUT_SECONDS} s")
            time.sleep(0.05)

    def version(self) -> str:
        if self._is_pipit:
            return f"Pipit {json.loads(self._get('/info') or '{}').get('version', '')}"
        return f"{self._engine} {json.loads(self._get('/props') or '{}').get('build_info', '')}"

    def measure(self, name: str, workload: Workload, seed: int) -> dict[str, Any]:
        return asdict(measure(LoadClient(f"http://127.0.0.1:{self.port}"), name, workload, seed))

    def _get(self, path: str) -> bytes | None:
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=10)
        with contextlib.closing(connection), contextlib.suppress(OSError):
            connection.request("GET", path)
            response = connection.getresponse()
            if response.status == 200:
                return response.read()
        return None


class Library(Running):
    """The other end is peers/worker.py."""

    def __init__(self, command: list[str]) -> None:
        super().__init__(command, answers_on_pipe=True)
        self._version = ""

    def wait_until_ready(self) -> None:
        self._version = self._receive()["version"]

    def version(self) -> str:
        return self._version

    def measure(self, name: str, workload: Workload, seed: int) -> dict[str, Any]:
        self._run([WARM_UP], clients=1)
        if name == "deep":  # it is judged by its first token, which a library does not report
            workload = replace(workload, output=(1, 1))
        return self._run(workload.draw(rng_for(name, seed)), workload.clients)

    def _run(self, requests: list[LoadRequest], clients: int) -> dict[str, Any]:
        drawn = [asdict(request) for request in requests]
        return self.ask({"requests": drawn, "clients": clients, "sampling": SAMPLING})

    def ask(self, order: Any) -> dict[str, Any]:
        assert self._process.stdin
        with contextlib.suppress(BrokenPipeError):  # `_receive` says why it is gone
            self._process.stdin.write(json.dumps(order).encode() + b"\n")
            self._process.stdin.flush()
        return self._receive()

    def _receive(self) -> dict[str, Any]:
        assert self._process.stdout
        if not (line := self._process.stdout.readline()):
            raise self._exit_error()
        return dict(json.loads(line))
