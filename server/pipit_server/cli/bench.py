"""`pipit bench`: throughput and latency of any OpenAI-style server."""

import argparse
import json
import random
from dataclasses import asdict

from pipit_server.bench.client import LoadClient
from pipit_server.bench.driver import measure
from pipit_server.bench.errors import BenchError
from pipit_server.bench.figures import Figures, Percentiles
from pipit_server.bench.workloads import WORKLOADS
from pipit_server.cli.remote import key_from_environment

_DEFAULT_WORKLOADS = ("solo", "crowd", "long", "prefix", "natural")
_ROW = "{:<9}{:>8}{:>9}{:>14}{:>14}{:>28}{:>31}"
_COLUMNS = (
    "workload",
    "clients",
    "seconds",
    "output tok/s",
    "prompt tok/s",
    "first token ms p50/90/99",
    "between tokens ms p50/90/99",
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    listed = (f"  {name:<9}{workload.summary}" for name, workload in WORKLOADS.items())
    parser.epilog = "\n".join(["workloads, sent to /v1/completions as streams:", *listed])
    parser.formatter_class = argparse.RawDescriptionHelpFormatter
    add = parser.add_argument
    add("workloads", nargs="*", metavar="WORKLOAD", help=f"default: {' '.join(_DEFAULT_WORKLOADS)}")
    add("--url", required=True, help="the server, such as http://127.0.0.1:8000")
    add("--model", help="the model to name in each request")
    add("--seed", type=int, help="default: a new one, so that no prefix cache knows the prompts")
    add("--clients", type=_positive, metavar="N", help="concurrent clients, in every workload")
    add("--requests", type=_positive, metavar="N", help="default: in proportion to the clients")
    add("--api-key", metavar="KEY", help="a bearer token; default: the first in $PIPIT_API_KEY")
    add("--timeout", type=_positive, default=600, metavar="SECONDS", help="for each request")
    add("--json", action="store_true", help="print one JSON object for each workload")
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> None:
    names = args.workloads or _DEFAULT_WORKLOADS
    for name in names:
        if name not in WORKLOADS:
            raise BenchError(f"unknown workload {name!r}; choose from {', '.join(WORKLOADS)}")
    seed = random.randrange(10**6) if args.seed is None else args.seed
    api_key = args.api_key or key_from_environment()
    client = LoadClient(args.url, args.model, api_key, args.timeout)
    for index, name in enumerate(names):
        workload = WORKLOADS[name].resized(args.clients, args.requests)
        figures = measure(client, name, workload, seed)
        if index == 0 and not args.json:
            print(f"seed {seed}\n{_ROW.format(*_COLUMNS)}")
        print(json.dumps(asdict(figures)) if args.json else _row(figures), flush=True)


def _row(figures: Figures) -> str:
    return _ROW.format(
        figures.workload,
        figures.clients,
        f"{figures.seconds:.2f}",
        figures.output_tokens_per_second,
        figures.prompt_tokens_per_second,
        _waits(figures.first_token_ms),
        _waits(figures.between_tokens_ms),
    )


def _waits(waits: Percentiles | None) -> str:
    return f"{waits.p50:.1f} / {waits.p90:.1f} / {waits.p99:.1f}" if waits else "-"


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be a whole number of at least 1, got {text!r}")
    return int(text)
