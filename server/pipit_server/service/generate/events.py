"""What a reply is made of. A dialect renders these, and looks at nothing else."""

import struct
from itertools import starmap
from typing import Any, Literal, NamedTuple

from pipit_server.engine.decoder.messages import Logprobs
from pipit_server.service.admission.call import Usage

Cause = Literal["length", "stop_token", "stop_string", "tool_calls"]

_RIVAL = struct.Struct("id")


class PackedLogprobs:
    """Logprobs in a seventh of the memory, since a reply may have millions."""

    __slots__ = ("_top", "chosen")

    def __init__(self, logprobs: Logprobs) -> None:
        self.chosen, self._top = logprobs.chosen, b"".join(starmap(_RIVAL.pack, logprobs.top))

    @property
    def top(self) -> list[tuple[int, float]]:
        return list(_RIVAL.iter_unpack(self._top))


class Token(NamedTuple):
    id: int
    text: str  # what it added, before any stop string was cut
    logprobs: PackedLogprobs | None


class Began(NamedTuple):
    prompt_ids: list[int]
    prompt_logprobs: list[PackedLogprobs]  # from the second token on, if they were asked for


class Reasoning(NamedTuple):
    text: str


class Text(NamedTuple):
    text: str  # of the answer
    tokens: list[Token]  # of the whole delta, reasoning and calls included


class ToolCall(NamedTuple):
    """What one call has gained. Only its first event has the id and the name."""

    number: int
    id: str | None
    name: str | None
    arguments: str

    def fields(self) -> dict[str, Any]:
        """In OpenAI's form, which is ours too."""
        if self.id is None:
            return {"index": self.number, "function": {"arguments": self.arguments}}
        function = {"name": self.name, "arguments": self.arguments}
        return {"index": self.number, "id": self.id, "type": "function", "function": function}


class Finished(NamedTuple):
    cause: Cause
    seed: int
    usage: Usage
    stop_string: str | None
    reasoning_tokens: int

    @property
    def finish_reason(self) -> Literal["stop", "length", "tool_calls"]:
        return self.cause if self.cause in ("length", "tool_calls") else "stop"


# In this order within a delta, which always has one Text.
Event = Began | Reasoning | Text | ToolCall | Finished


class Delta(NamedTuple):
    """What one reply has gained since its last delta. A whole reply is a single delta."""

    reply: int  # its place among the call's replies
    events: list[Event]
