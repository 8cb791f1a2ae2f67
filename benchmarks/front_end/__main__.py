"""The main process's processor time for a token, an event and a request, and how it behaves as
the engine outruns it. Linux only."""

import argparse
import asyncio
import contextlib
import io
import statistics
import sys
import tempfile
import time
from collections.abc import Iterator
from fnmatch import fnmatch
from pathlib import Path

import psutil
import uvloop

from benchmarks.front_end.cases import CONTEXT_TOKENS, Case, cases, generating
from benchmarks.front_end.clients import http_clients, repeat
from tests.support.servers import Server, serving

_MODELS = ("gpt2", "sentence-transformers/all-MiniLM-L6-v2", "digits")
_TEMPLATE = "{% for turn in messages %}{{ turn.role }}: {{ turn.content }}\n{% endfor %}assistant:"
_MOST_CLIENTS = 256
_SECONDS_AT_A_RATE = 2
_PROBE_SECONDS = 0.02
_BARE_TARGETS = ("/generate", "Generate", "GenerateStream")


@contextlib.contextmanager
def stand_in_server(command: list[str]) -> Iterator[Server]:
    with tempfile.NamedTemporaryFile("w") as template, contextlib.ExitStack() as running:
        print(_TEMPLATE, end="", file=template, flush=True)
        flags = "--threads", 1, "--max-running", _MOST_CLIENTS, "--chat-template", template.name
        hook = {"PYTHONPATH": str(Path(__file__).with_name("stand_in"))}
        yield running.enter_context(serving(*_MODELS, *flags, command=command, environment=hook))
        with contextlib.redirect_stdout(io.StringIO()):  # the log is of use only after a failure
            running.close()


def _processor_seconds(server: Server) -> float:
    """Of all the main process's threads. The id is clock_getcpuclockid's, which Python lacks."""
    return time.clock_gettime(~server.process.pid << 3 | 2)


async def _spent(server: Server, case: Case) -> tuple[float, int]:
    """The seconds, and how many of the case's units they were for."""
    async with case.connect(server) as clients:
        before = _processor_seconds(server)
        events = await repeat(clients, case.requests)
        seconds = _processor_seconds(server) - before
    return seconds, events * case.tokens if case.unit == "token" else events


async def microseconds(server: Server, case: Case) -> float:
    """For each unit. A token or an event costs what it adds to a reply of one token."""
    seconds, units = await _spent(server, case)
    if case.unit != "request":
        body = generating(1, 0, stream=case.unit == "event")[case.target]
        least_seconds, least_units = await _spent(server, case._replace(body=body, tokens=1))
        seconds, units = seconds - least_seconds, units - least_units
    return 1e6 * seconds / units


async def compare_costs(servers: list[Server], chosen: list[Case], pairs: int) -> None:
    """The servers take turns, and the ratio is the median of the pairs' ratios."""
    print(f"{'':34}{'µs':>8}{'a second':>11}" + f"{'other µs':>10}  ratio" * (len(servers) - 1))
    for case in chosen:
        costs: dict[Server, list[float]] = {server: [] for server in servers}
        for server in servers:  # to warm up
            await _spent(server, case._replace(clients=2, requests=1))
        for pair in range(pairs):
            for server in servers[:: -1 if pair % 2 else 1]:
                costs[server].append(await microseconds(server, case))
        ours, *others = costs.values()
        line = (
            f"{case.title:34}{statistics.median(ours):8.1f}{1e6 / statistics.median(ours):11,.0f}"
        )
        for theirs in others:
            ratios = [a / b for a, b in zip(ours, theirs, strict=True)]
            line += f"{statistics.median(theirs):10.1f}{statistics.median(ratios):7.2f}"
            line += f" ({min(ratios):.2f}-{max(ratios):.2f})"
        print(line, flush=True)


async def stream_at(server: Server, target: str, rate: int) -> str:
    """Offers so many tokens a second to all the streams, while `/health` is asked."""
    tokens = min(_SECONDS_AT_A_RATE * rate // _MOST_CLIENTS, CONTEXT_TOKENS)
    body = generating(tokens, rate, stream=True)[target]
    case, process = (
        Case("event", target, _MOST_CLIENTS, body, 1),
        psutil.Process(server.process.pid),
    )
    waits, sizes, events, written = [], [], 0, 0
    async with case.connect(server) as streams, http_clients(server.url, 1, "/health") as [probe]:
        start = time.perf_counter()
        while time.perf_counter() < start + 0.9 * _SECONDS_AT_A_RATE:
            replies = asyncio.create_task(repeat(streams, 1))
            while not replies.done():
                asked = time.perf_counter()
                await probe()
                waits.append(time.perf_counter() - asked)
                sizes.append(process.memory_info().rss)
                await asyncio.wait([replies], timeout=_PROBE_SECONDS)
            events, written = events + replies.result(), written + _MOST_CLIENTS * tokens
        passed_on = written / (time.perf_counter() - start)
    health = f"{1e3 * statistics.median(waits):.0f} / {1e3 * max(waits):.0f}"
    megabytes = max(sizes) / 1e6
    return f"{rate:10,}{passed_on:11,.0f}{written / events:17.1f}{health:>22}{megabytes:8.0f}"


async def find_capacity(servers: list[Server], rates: list[int]) -> None:
    for target in ("/generate", "GenerateStream"):
        print(f"\n{_MOST_CLIENTS} streams of {target}, in tokens a second")
        print("   offered  passed on  tokens an event  /health ms p50 / max      MB")
        for rate in rates:
            for server in servers:
                other = "" if server is servers[0] else "  the other"
                print(await stream_at(server, target, rate) + other, flush=True)


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.front_end", description=__doc__)
    add = parser.add_argument
    add("cases", nargs="*", default=["*"], help="patterns of titles, such as 'event /generate *'")
    add("--against", metavar="PYTHON", help="the interpreter of another installation of Pipit")
    add("--bare", action="store_true", help="beside uvicorn and gRPC with nothing behind them")
    add("--clients", type=int, nargs="*", default=[1, 32, _MOST_CLIENTS])
    add("--pairs", type=int, default=3, help="trials of each case on each server")
    add("--rates", type=int, nargs="*", default=[10_000, 50_000, 170_000, 400_000, 1_000_000])
    arguments = parser.parse_args()
    every = (case for clients in arguments.clients for case in cases(clients))
    chosen = [case for case in every if any(fnmatch(case.title, p) for p in arguments.cases)]
    pythons = filter(None, [sys.executable, arguments.against])
    commands = [[python, "-m", "pipit_server"] for python in pythons]
    if arguments.bare:
        commands.append([sys.executable, str(Path(__file__).with_name("bare.py"))])
        chosen = [case for case in chosen if case.unit != "token" and case.target in _BARE_TARGETS]
        arguments.rates = []
    with contextlib.ExitStack() as running:
        servers = [running.enter_context(stand_in_server(command)) for command in commands]
        if chosen:
            uvloop.run(compare_costs(servers, sorted(chosen, key=lambda c: c[:2]), arguments.pairs))
        if arguments.rates:
            uvloop.run(find_capacity(servers, arguments.rates))


if __name__ == "__main__":
    main()
