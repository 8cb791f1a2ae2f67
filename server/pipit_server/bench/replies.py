"""Reads a recorded reply: when each piece of text came, and whether all of it did."""

import http.client
import io
import json
import socket
from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, cast

from pipit_server.bench.client import RecordedReply
from pipit_server.bench.errors import BenchError
from pipit_server.bench.workloads import Chat


@dataclass(frozen=True)
class TimedReply:
    sent_at: float
    arrivals: list[float]  # of the events that carry tokens; one event may carry several
    prompt_tokens: int
    output_tokens: int
    cached_tokens: int


class _Replay(io.BufferedReader):
    """Stands in for the socket, and for the file that http.client makes of it."""

    def makefile(self, mode: str) -> "_Replay":
        return self

    def close(self) -> None:
        """It stays open, since its position tells when the last line arrived."""


def read_reply(recording: RecordedReply) -> TimedReply:
    """Fails unless the server produced exactly the tokens that were asked for. A chat may end."""
    arrivals: list[float] = []
    usage: dict[str, Any] = {}
    for now, event in _events(recording):
        if event.get("error"):
            raise BenchError(f"the stream ended in an error: {_message_of(event)}")
        usage = event.get("usage") or usage
        if _has_tokens(event, is_first=not arrivals):
            arrivals.append(now)
    if "completion_tokens" not in usage:
        raise BenchError(
            "a stream ended without a token count: it was cut short, "
            "or the server ignores stream_options.include_usage"
        )
    asked, produced = recording.request.max_tokens, usage["completion_tokens"]
    if produced != asked and not isinstance(recording.request.prompt, Chat):
        raise BenchError(
            f"asked for {asked} tokens and got {produced}; the server must honour "
            "max_tokens and ignore_eos, and have room for them in its context"
        )
    if not arrivals:
        raise BenchError(f"the server counted {produced} tokens but streamed none")
    cached = (usage.get("prompt_tokens_details") or {}).get("cached_tokens") or 0
    return TimedReply(recording.sent_at, arrivals, usage.get("prompt_tokens", 0), produced, cached)


def _has_tokens(event: dict[str, Any], is_first: bool) -> bool:
    """Some servers open a chat with only its role, and close with only the finish reason."""
    if not (choices := event.get("choices")):
        return False
    if "delta" in choices[0]:
        return bool(choices[0]["delta"].get("content"))
    return is_first or bool(choices[0].get("text"))


def _events(recording: RecordedReply) -> Iterator[tuple[float, dict[str, Any]]]:
    packets = recording.packets
    ends = list(accumulate(len(data) for _, data in packets))
    replay = _Replay(io.BytesIO(b"".join(data for _, data in packets)))
    response = http.client.HTTPResponse(cast(socket.socket, replay))
    try:
        response.begin()
        if response.status != 200:
            raise BenchError(f"HTTP {response.status}: {_explain(response.read())}")
        if "text/event-stream" not in (kind := response.getheader("Content-Type", "untyped")):
            raise BenchError(f"asked for a stream of events and got {kind}")
        for line in response:
            if line.startswith(b"data:") and (data := line[5:].strip()) != b"[DONE]":
                arrival, _ = packets[bisect_left(ends, replay.tell())]
                yield arrival, _parse_event(data)
    except http.client.HTTPException as error:
        raise BenchError(f"the reply was cut short or is not HTTP: {error!r:.200}") from None


def _parse_event(data: bytes) -> dict[str, Any]:
    try:
        event = json.loads(data)
    except ValueError:
        event = None
    if not isinstance(event, dict):
        raise BenchError(f"an event is not a JSON object: {data[:100]!r}")
    return event


def _explain(body: bytes) -> str:
    try:
        return _message_of(json.loads(body))
    except (ValueError, KeyError, TypeError):
        return _one_line(body.decode(errors="replace"))


def _message_of(body: dict[str, Any]) -> str:
    error = body["error"]
    return _one_line(str(error.get("message", error) if isinstance(error, dict) else error))


def _one_line(text: str) -> str:
    return " ".join(text.split())[:300]
