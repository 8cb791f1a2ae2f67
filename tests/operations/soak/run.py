"""Runs the soak, and judges it."""

import asyncio
import base64
import random
import time
from pathlib import Path

import psutil

from tests.operations.soak.clients import Caller, Tally, connections
from tests.support.servers import serving

RUNNING, WAITING = 8, 8
KEYS = ["first-key", "second-key"]
_CNN = Path(__file__).parents[2] / "model/classifiers/data/version-1/cnn"
_WORDS = "the pipit is a small brown bird that walks in open country and sings as it falls"
_GROWTH_MIB = 16  # of the front end, or from one worker to another


def soak(model, seconds, *, kills, threads=1):
    """The figures, and the list of what went wrong."""
    with serving(
        *(f"text={model}", "digits", f"cnn={_CNN}", "--threads", threads, "--public-metrics"),
        *("--max-running", RUNNING, "--max-waiting", WAITING),
        *("--kv-cache-tokens", 512),  # too few for a full batch, so that some are preempted
        *(f"--api-key={key}" for key in KEYS),
    ) as server:
        server.http.headers["authorization"] = f"Bearer {KEYS[0]}"
        texts = [(request, server.post("/generate", request)) for request in _text_requests()]
        items = [(request, server.post("/classify", request)) for request in _item_requests()]
        before, tally = _counters(server), Tally()
        at_kills = asyncio.run(_load(server, texts, items, tally, seconds, kills))
        server.wait_until_idle()  # nothing is running or waiting, and no page is held
        counted = {name: value - before[name] for name, value in _counters(server).items()}
        faults = tally.faults[:20] + _discrepancies(counted, tally, kills)
        if "Traceback" in server.log:
            faults.append("the log has a traceback")
    front_end, workers, streams = zip(*at_kills, strict=True)
    for name, sizes in (("the front end", front_end), ("the worker", workers)):
        settled = sizes[len(sizes) > 2 :]  # the first reading is taken while it still warms up
        if max(settled) > settled[0] + _GROWTH_MIB:
            faults.append(f"{name} grew: {sizes} MiB")
    figures = {
        "requests": tally.outcomes.total(),
        "answered, equal to the solo run": tally.count("ok"),
        "abandoned by the client": tally.count("left"),
        "refused as overload": tally.count("overloaded"),
        "refused as bad input": tally.count("invalid_request", "model_not_found"),
        "lost or wrong": len(tally.faults),
        "tokens received": tally.tokens,
        "preemptions": counted["preemptions_total"],
        "engine restarts": counted["engine_restarts_total"],
        "streams under way at each kill": streams,
        "longest request, s": round(tally.longest_seconds, 1),
        "front end at each kill, MiB": front_end,
        "worker at each kill, MiB": workers,
    }
    return figures, faults


def _text_requests():
    draw, words = random.Random(0), _WORDS.split()
    shared = " ".join(draw.choices(words, k=40))
    variants = [
        {},
        {"temperature": 0.0, "repetition_penalty": 1.3},
        {"top_p": 0.9, "logprobs": 1},
        {"stop": ["qu", "zz"], "frequency_penalty": 0.5},
        {"regex": "[a-z ]{20,300}"},
    ]
    for seed in range(30):
        own = " ".join(draw.choices(words, k=draw.randint(1, 30)))
        prompt = f"{shared} {own}" if seed % 2 else own
        yield {"prompt": prompt, "seed": seed, "max_tokens": draw.randint(8, 96)} | variants[
            seed % 5
        ]


def _item_requests():
    draw = random.Random(0)
    picture = base64.b64encode(_CNN.with_suffix(".png").read_bytes()).decode()
    for count in range(1, 5):
        rows = [[draw.randint(0, 16) for _ in range(64)] for _ in range(count)]
        yield {"model": "digits", "features": rows}
        yield {"model": "cnn", "images": [picture] * count}


async def _load(server, texts, items, tally, seconds, kills):
    until = time.monotonic() + seconds
    async with connections(server) as (http, channel), asyncio.TaskGroup() as tasks:
        for number in range(2 * (RUNNING + WAITING)):
            caller = Caller(http, channel, KEYS[number % 2], number, tally)
            tasks.create_task(caller.keep_calling(caller.generate, texts, until))
            tasks.create_task(caller.keep_calling(caller.classify, items, until))
        at_kills = []
        for left in range(kills, 0, -1):
            await asyncio.sleep(until - (left - 0.5) * seconds / kills - time.monotonic())
            while not tally.open_replies and time.monotonic() < until:  # noqa: ASYNC110
                await asyncio.sleep(0.001)
            processes = (psutil.Process(server.process.pid), server.worker)
            at_kills.append((*(p.memory_info().rss >> 20 for p in processes), tally.open_replies))
            processes[1].kill()
    return at_kills


_SERIES = ["engine_restarts_total", "preemptions_total", "prompt_tokens_total"]
_SERIES += ["generated_tokens_total", "time_to_first_token_seconds_count", "requests_total"]
_OUTCOMES = ["ok", "cancelled", "overloaded", "invalid_request", "model_not_found"]


def _counters(server):
    return {name: int(server.metric(name)) for name in _SERIES} | {
        (transport, outcome): int(
            server.metric("requests_total", transport=transport, outcome=outcome)
        )
        for transport in ("rest", "grpc")
        for outcome in _OUTCOMES
    }


def _discrepancies(counted, tally, kills):
    """Between the server's metrics and the clients' own counts."""
    expected = {
        "engine_restarts_total": kills,
        "requests_total": tally.outcomes.total(),
        "prompt_tokens_total": tally.prompt_tokens,
        "time_to_first_token_seconds_count": tally.replies,
    } | {key: tally.outcomes[key] for key in counted if key[1] in _OUTCOMES[2:]}
    bounds = {name: (value, value) for name, value in expected.items()}
    # An abandoned stream may have run on, or even ended, before the server heard.
    bounds["generated_tokens_total"] = (tally.tokens, tally.tokens + tally.tokens_not_read)
    for transport in ("rest", "grpc"):
        ok, left = (tally.outcomes[transport, outcome] for outcome in ("ok", "left"))
        bounds[transport, "cancelled"] = (0, left)
        bounds[transport, "ok"] = (ok + left - counted[transport, "cancelled"],) * 2
    return [
        f"{name} is {counted[name]}, but the clients counted {low} to {high}"
        for name, (low, high) in bounds.items()
        if not low <= counted[name] <= high
    ]
