"""A generated reply as a series of deltas, which is all that a dialect needs to render it."""

import struct
from itertools import starmap
from typing import Any, Literal, NamedTuple

from pipit_server.engine.decoder.messages import Logprobs
from pipit_server.service.admission.call import ReplyUsage

Cause = Literal["length", "stop_token", "stop_string", "tool_calls"]

_ID_AND_LOGPROB = struct.Struct("id")


class PackedLogprobs:
    """Logprobs in a seventh of the memory, since a reply may have millions."""

    __slots__ = ("_top", "chosen")

    def __init__(self, logprobs: Logprobs) -> None:
        self.chosen, self._top = (
            logprobs.chosen,
            b"".join(starmap(_ID_AND_LOGPROB.pack, logprobs.top)),
        )

    @property
    def top(self) -> list[tuple[int, float]]:
        return list(_ID_AND_LOGPROB.iter_unpack(self._top))


class Token(NamedTuple):
    id: int
    text: str  # what it added to the reply, before any stop string was removed
    logprobs: PackedLogprobs | None


class Began(NamedTuple):
    prompt_ids: list[int]
    prompt_logprobs: list[PackedLogprobs]  # from the second token on, if they were asked for


class CallDelta(NamedTuple):
    """What one tool call has gained. Only its first delta has the id and the name."""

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
    usage: ReplyUsage
    stop_string: str | None
    reasoning_tokens: int

    @property
    def finish_reason(self) -> Literal["stop", "length", "tool_calls"]:
        return self.cause if self.cause in ("length", "tool_calls") else "stop"


class ReplyDelta(NamedTuple):
    """What one reply has gained since its last delta. An unstreamed reply is a single delta."""

    reply: int  # its place among the request's replies
    began: Began | None  # only in the first delta
    reasoning: str
    text: str
    calls: list[CallDelta]
    tokens: list[Token]  # of the reasoning, the text and the calls together
    finished: Finished | None  # only in the last delta
