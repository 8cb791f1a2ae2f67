"""Runs one workload against a server."""

import asyncio
import time
from collections.abc import Callable

from pipit_server.bench.client import LoadClient, RecordedReply
from pipit_server.bench.errors import BenchError
from pipit_server.bench.figures import Figures, Percentiles, first_token_waits, gaps_between_tokens
from pipit_server.bench.replies import read_reply
from pipit_server.bench.workloads import WARM_UP, LoadRequest, Workload, rng_for

_EARLIER_CLIENTS = 16


def measure(client: LoadClient, name: str, workload: Workload, seed: int) -> Figures:
    read_reply(asyncio.run(client.record(WARM_UP)))
    rng = rng_for(name, seed)
    drawn = workload.draw(rng)
    earlier, requests = drawn[: workload.earlier_requests], drawn[workload.earlier_requests :]
    asyncio.run(_send_all(client, earlier, _EARLIER_CLIENTS))
    intruder = workload.interrupted_by
    run = _run(client, workload, requests, intruder.draw(rng) if intruder else [])

    started, cpu_before = time.perf_counter(), time.process_time()
    recordings = asyncio.run(run)
    seconds, cpu_seconds = time.perf_counter() - started, time.process_time() - cpu_before

    replies, interruptions = ([read_reply(each) for each in group] for group in recordings)
    gaps = gaps_between_tokens(replies, interruptions)
    if interruptions and not gaps:
        raise BenchError("the streams ended before the long prompts arrived")
    everything = replies + interruptions
    prompt_tokens = sum(reply.prompt_tokens for reply in everything)
    output_tokens = sum(reply.output_tokens for reply in everything)
    return Figures(
        workload=name,
        seed=seed,
        clients=workload.clients,
        requests=len(everything),
        seconds=round(seconds, 4),
        prompt_tokens=prompt_tokens,
        cached_tokens=sum(reply.cached_tokens for reply in everything),
        output_tokens=output_tokens,
        prompt_tokens_per_second=round(prompt_tokens / seconds, 1),
        output_tokens_per_second=round(output_tokens / seconds, 1),
        first_token_ms=Percentiles.of(first_token_waits(interruptions or replies)),
        between_tokens_ms=Percentiles.of(gaps),
        client_cpu_seconds=round(cpu_seconds, 3),
    )


async def _run(
    client: LoadClient, workload: Workload, streams: list[LoadRequest], late: list[LoadRequest]
) -> tuple[list[RecordedReply], list[RecordedReply]]:
    clients, intruder = workload.clients, workload.interrupted_by
    if intruder is None:
        return await _send_all(client, streams, clients), []
    started = asyncio.Semaphore(0)

    async def arrive() -> list[RecordedReply]:
        for _ in range(clients):
            await started.acquire()
        return await _send_all(client, late, intruder.clients)

    async def stream() -> list[RecordedReply]:
        recordings = await _send_all(client, streams, clients, started.release)
        for _ in range(clients):  # a stream without events must not leave `arrive` waiting
            started.release()
        return recordings

    return await asyncio.gather(stream(), arrive())


async def _send_all(
    client: LoadClient,
    requests: list[LoadRequest],
    clients: int,
    on_first_event: Callable[[], None] | None = None,
) -> list[RecordedReply]:
    unsent, recordings = iter(requests), []

    async def send_in_turn() -> None:
        for request in unsent:
            recording = await client.record(request, on_first_event)
            if not recording.was_accepted:
                read_reply(recording)  # raises with the server's words, sparing the rest of the run
            recordings.append(recording)

    await asyncio.gather(*(send_in_turn() for _ in range(clients)))
    return recordings
