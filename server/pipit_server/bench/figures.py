"""Turns replies into throughput and percentiles."""

import math
from dataclasses import dataclass
from itertools import pairwise

from pipit_server.bench.replies import TimedReply


@dataclass(frozen=True)
class Percentiles:
    """In milliseconds, by nearest rank, so each is a wait that really happened."""

    p50: float
    p90: float
    p99: float
    max: float

    @classmethod
    def of(cls, seconds: list[float]) -> "Percentiles | None":
        if not seconds:
            return None
        ordered = sorted(seconds)
        ranks = (math.ceil(percent * len(ordered) / 100) for percent in (50, 90, 99, 100))
        return cls(*(round(1000 * ordered[rank - 1], 2) for rank in ranks))


@dataclass(frozen=True)
class Figures:
    workload: str
    seed: int
    clients: int
    requests: int
    seconds: float
    prompt_tokens: int
    cached_tokens: int  # of the prompts, as far as the server says
    output_tokens: int
    prompt_tokens_per_second: float
    output_tokens_per_second: float
    first_token_ms: Percentiles | None
    between_tokens_ms: Percentiles | None  # None if no reply came in more than one piece
    client_cpu_seconds: float  # what the load generator itself took


def first_token_waits(replies: list[TimedReply]) -> list[float]:
    return [reply.arrivals[0] - reply.sent_at for reply in replies]


def gaps_between_tokens(replies: list[TimedReply], interruptions: list[TimedReply]) -> list[float]:
    """With `interruptions`, only the gaps during which one of their prompts was pending."""
    pending = [(reply.sent_at, reply.arrivals[0]) for reply in interruptions]
    return [
        after - before
        for reply in replies
        for before, after in pairwise(reply.arrivals)
        if not pending or any(before < end and start < after for start, end in pending)
    ]
