"""What the front end and the worker say to each other, and how it is framed.

The two ends are a parent and its child on a private socket pair, so pickle is safe here.
"""

import pickle
import struct
from typing import NamedTuple

from pipit_server.engine.contract import EngineRequest, Recipe
from pipit_server.engine.facts import Facts
from pipit_server.kinds import Kind

HEADER = struct.Struct("<Q")  # the length of the pickle that follows


# To the worker. `model` is a handle that the front end picks for one version of one model, so a
# request stays on the version that it started on.


class Load(NamedTuple):
    model: int
    kind: Kind
    recipe: Recipe


class Unload(NamedTuple):
    model: int


class Measure(NamedTuple):
    """Asks for the device and its free memory, before any model is loaded."""

    model: int  # as if it were a load, so that it can fail as one
    device: str


class Ping(NamedTuple):
    """The thread that steps answers this, between two steps."""


class AddRequest(NamedTuple):
    model: int
    request: EngineRequest  # of the kind that this model's engine takes


class Abort(NamedTuple):
    model: int
    request_id: int


Command = Load | Unload | Measure | Ping | AddRequest | Abort


# To the front end.


class Loaded(NamedTuple):
    model: int
    facts: Facts


class LoadFailed(NamedTuple):
    model: int
    reason: str


class Measured(NamedTuple):
    model: int
    device: str
    free_bytes: int


class AddFailed(NamedTuple):
    request_id: int


class Pong(NamedTuple):
    pass


class Stepped(NamedTuple):
    model: int
    report: object  # one for all the model's requests together
    seconds: float = 0  # of the worker's time, since the model's last report


Event = Loaded | LoadFailed | Measured | AddFailed | Pong | Stepped


def frame(message: list[Command] | Event) -> bytes:
    body = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
    return HEADER.pack(len(body)) + body
