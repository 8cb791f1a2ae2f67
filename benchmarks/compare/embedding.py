"""all-MiniLM-L6-v2: Pipit through HTTP, beside libraries that run in process."""

import argparse
import base64
import contextlib
import http.client
import json
import random
import statistics
import sys
import time
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.compare.machine import describe_machine
from benchmarks.compare.processes import Library, Server
from pipit_server.bench.passages import PASSAGES

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
PEERS = ("onnxruntime", "openvino", "openvino-streams", "sentence-transformers")

Batches = list[list[str]]

_WORDS = " ".join(PASSAGES).split() * 2
_REST_SECONDS = 0.3  # for the threads of the contender before to stop spinning


def workloads(seed: int) -> dict[str, Batches]:
    rng = random.Random(seed)

    def text(words: int) -> str:
        start = rng.randrange(len(_WORDS) - words)
        return " ".join(_WORDS[start : start + words])

    passages = [text(rng.randint(6, 130)) for _ in range(128)]
    ordered = sorted(passages, key=len)
    return {
        "query": [[text(rng.randint(6, 11))] for _ in range(200)],
        "passages": [passages[at : at + 32] for at in range(0, 128, 32)],
        "sorted": [ordered[at : at + 16] for at in range(0, 128, 16)],
    }


def ask_pipit(port: int, in_base64: bool, batches: Batches) -> dict[str, Any]:
    """One request at a time, from the text to the parsed reply."""
    path, field = ("/v1/embeddings", "input") if in_base64 else ("/embed", "inputs")
    options = {"truncate": True, "encoding_format": "base64" if in_base64 else "float"}
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
        tokens, start = 0, time.perf_counter()
        for texts in batches:
            body = json.dumps({field: texts} | options).encode()
            connection.request("POST", path, body)
            response = connection.getresponse()
            reply = json.loads(response.read())
            if in_base64:
                reply = [base64.b64decode(item["embedding"]) for item in reply["data"]]
            assert len(reply) == len(texts), reply
            tokens += int(response.headers["x-compute-tokens"])
        return {"seconds": time.perf_counter() - start, "tokens": tokens}


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.compare.embedding", description=__doc__
    )
    parser.add_argument("--peer-python", default=sys.executable)
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=PEERS)
    parser.add_argument("--repeats", type=int, default=7)
    args, flags = parser.parse_known_args()  # the others are for `pipit serve`
    print(describe_machine())
    rates = defaultdict[tuple[str, str], list[float]](list)
    with contextlib.ExitStack() as running:
        serve = [sys.executable, "-m", "pipit_server", "serve", MODEL, "--grpc-port", "0", *flags]
        server = running.enter_context(contextlib.closing(Server(serve, "pipit")))
        server.wait_until_ready()
        contenders: dict[str, Callable[[Batches], dict[str, Any]]] = {
            "pipit /v1/embeddings": partial(ask_pipit, server.port, True),
            "pipit /embed": partial(ask_pipit, server.port, False),
        }
        script = str(Path(__file__).with_name("peers") / "embedding_peer.py")
        for name in args.peers:
            peer = running.enter_context(
                contextlib.closing(Library([args.peer_python, script, name]))
            )
            peer.wait_until_ready()
            print(peer.version())
            contenders[name] = peer.ask
        for repeat in range(args.repeats + 1):  # the first only warms up
            for workload, batches in workloads(repeat).items():
                for name, ask in list(contenders.items())[:: -1 if repeat % 2 else 1]:
                    time.sleep(_REST_SECONDS)
                    result = ask(batches)
                    rates[name, workload] += [result["tokens"] / result["seconds"]] * bool(repeat)
    _report(rates, list(contenders), list(workloads(0)))


def _report(
    rates: dict[tuple[str, str], list[float]], names: list[str], columns: list[str]
) -> None:
    medians = {key: statistics.median(runs) for key, runs in rates.items()}
    print("| tokens/s |", " | ".join(columns), "|\n" + "|---" * (len(columns) + 1) + "|")
    for name in names:
        ranges = (f"({min(rates[name, w]):,.0f}-{max(rates[name, w]):,.0f})" for w in columns)
        cells = (f"{medians[name, w]:,.0f} {r}" for w, r in zip(columns, ranges, strict=True))
        print(f"| {name} |", " | ".join(cells), "|")
    for name in names[:2] if names[2:] else ():
        ratios = (medians[name, w] / max(medians[p, w] for p in names[2:]) for w in columns)
        print(f"| {name} to the best peer |", " | ".join(f"{ratio:.2f}" for ratio in ratios), "|")


if __name__ == "__main__":
    main()
