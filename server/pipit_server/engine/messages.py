"""What the front end and the worker say to each other, and how it is framed.

The two ends are a parent and its child on a private socket pair, so pickle is safe here.
"""

import pickle
import struct
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from pipit_model.checkpoint.decoders import DecoderCheckpoint
from pipit_server.engine.limits import EngineLimits, EngineOptions

HEADER = struct.Struct("<Q")  # the length of the pickle that follows


@dataclass(frozen=True)
class DecoderRecipe:
    checkpoint: DecoderCheckpoint
    options: EngineOptions
    drawable: int
    version: str
    tokenizer_folder: Path
    eos_token_ids: frozenset[int]


@dataclass(frozen=True)
class DecoderFacts:
    """What is known only once the model is on its device."""

    device: str
    kernels: str
    deterministic: bool
    dtype: str
    limits: EngineLimits


# To the worker. `model` is a handle that the front end picks for one version of one model, so a
# request stays on the version that it started on.


class Load(NamedTuple):
    model: int
    recipe: DecoderRecipe


class Add(NamedTuple):
    model: int
    request: Any  # of the kind that this model's engine takes


class Abort(NamedTuple):
    model: int
    request_id: int


Command = Load | Add | Abort


# To the front end.


class Loaded(NamedTuple):
    model: int
    facts: Any


class LoadFailed(NamedTuple):
    model: int
    reason: str


class Stepped(NamedTuple):
    model: int
    report: Any  # one for all the model's requests together


Event = Loaded | LoadFailed | Stepped


def frame(message: Command | Event) -> bytes:
    body = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
    return HEADER.pack(len(body)) + body
