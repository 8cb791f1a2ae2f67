"""What the harness asks of a peer that runs in process, and what such a peer provides."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Protocol


@dataclass(frozen=True)
class Request:
    prompt: list[int]
    max_tokens: int
    seed: int


@dataclass(frozen=True)
class Job:
    requests: list[Request]
    clients: int  # at most so many requests may be under way at once
    temperature: float
    top_k: int
    top_p: float

    def static_batches(self) -> Iterator[list[Request]]:
        for start in range(0, len(self.requests), self.clients):
            yield self.requests[start : start + self.clients]


class Peer(Protocol):
    version: str

    def generate(self, job: Job) -> list[list[int]]:
        """The new tokens of each request, in order."""
        ...
