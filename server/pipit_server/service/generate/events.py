"""What a reply is made of. A dialect renders these, and looks at nothing else."""

import struct
from itertools import starmap
from typing import Literal, NamedTuple

from pipit_server.engine.decoder.messages import Logprobs
from pipit_server.service.admission.call import Usage

Cause = Literal["length", "stop_token", "stop_string"]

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


class Text(NamedTuple):
    text: str
    tokens: list[Token]


class Finished(NamedTuple):
    cause: Cause
    seed: int
    usage: Usage

    @property
    def finish_reason(self) -> Literal["stop", "length"]:
        return "length" if self.cause == "length" else "stop"


Event = Began | Text | Finished


class Delta(NamedTuple):
    """What one reply has gained since its last delta. A whole reply is a single delta."""

    reply: int  # its place among the call's replies
    events: list[Event]
