"""Locust's extra flags, and the verdict that sets its exit code."""

import argparse
import sys
from collections.abc import Iterator
from typing import Any

from locust import events
from locust.env import Environment
from locust.runners import WorkerRunner

FIRST_TOKEN = "first token"

language_models: set[str] = set()  # those that the users have found on the server


def _add_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("Pipit").add_argument
    add("--max-error-ratio", type=float, default=0, help="share of requests that may fail")
    add("--max-first-token-ms", type=float, default=5000, help="limit on the 95th percentile")
    add("--max-latency-ms", type=float, default=30000, help="the same, for each kind of request")
    parser.set_defaults(stop_timeout="60")  # or the slowest requests would be left uncounted


def _tell_master(data: dict[str, Any], **_: Any) -> None:
    data["language_models"] = list(language_models)


def _hear_worker(data: dict[str, Any], **_: Any) -> None:
    language_models.update(data["language_models"])


def _judge(environment: Environment, **_: Any) -> None:
    if isinstance(environment.runner, WorkerRunner):
        return
    stats = environment.stats
    tokens = sum(row.total_content_length for row in stats.entries.values())
    seconds = (stats.last_request_timestamp or 0) - stats.start_time
    if language_models and seconds > 0:
        print(f"Generated {tokens} tokens: {tokens / seconds:.1f} tokens/s", file=sys.stderr)
    missed = list(_missed(environment))
    for line in missed:
        print(f"Missed: {line}", file=sys.stderr)
    environment.process_exit_code = int(bool(missed))


def _missed(environment: Environment) -> Iterator[str]:
    limits: Any = environment.parsed_options
    total = environment.stats.total
    if not total.num_requests:
        yield "no request was answered"
    rows = environment.stats.entries.values()
    if language_models and not any(row.num_requests for row in rows if row.name == FIRST_TOKEN):
        yield "no generation was completed"
    if environment.runner and environment.runner.exceptions:
        yield "a user raised an exception"
    if total.fail_ratio > limits.max_error_ratio:
        yield f"{total.fail_ratio:.1%} of the requests failed, over --max-error-ratio"
    for (name, transport), row in environment.stats.entries.items():
        if "tokens/s" in name:
            continue
        flag = "max_first_token_ms" if name == FIRST_TOKEN else "max_latency_ms"
        if (p95 := row.get_response_time_percentile(0.95)) > getattr(limits, flag):
            yield f"{transport} {name} took {p95} ms at p95, over --{flag.replace('_', '-')}"


events.init_command_line_parser.add_listener(_add_flags)  # type: ignore[no-untyped-call]
events.report_to_master.add_listener(_tell_master)  # type: ignore[no-untyped-call]
events.worker_report.add_listener(_hear_worker)  # type: ignore[no-untyped-call]
events.quitting.add_listener(_judge)  # type: ignore[no-untyped-call]
