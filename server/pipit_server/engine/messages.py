"""What the front end and the worker say to each other, and how it is framed.

The two ends are a parent and its child on a private socket pair, so pickle is safe here.
"""

import pickle
import struct
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

from pipit_server.engine.limits import EngineLimits, EngineOptions

if TYPE_CHECKING:
    from pipit_model.checkpoint.decoders import DecoderCheckpoint
    from pipit_model.classifiers.checkpoint import ClassifierCheckpoint

HEADER = struct.Struct("<Q")  # the length of the pickle that follows


@dataclass(frozen=True)
class DecoderRecipe:
    checkpoint: "DecoderCheckpoint"
    options: EngineOptions
    drawable: int
    version: str
    pickled_tokenizer: bytes  # the worker needs it only for grammars
    eos_token_ids: frozenset[int]


@dataclass(frozen=True)
class ClassifierRecipe:
    checkpoint: "ClassifierCheckpoint"
    device: str
    dtype: str
    max_running: int


Recipe = DecoderRecipe | ClassifierRecipe


@dataclass(frozen=True)
class ModelFacts:
    """What is known only once the model is on its device."""

    device: str
    dtype: str

    @property
    def promises(self) -> tuple[object, ...]:
        """What a second load must give again, for requests to go on where they were."""
        return self.device, self.dtype


@dataclass(frozen=True)
class DecoderFacts(ModelFacts):
    kernels: str
    deterministic: bool
    limits: EngineLimits

    @property
    def promises(self) -> tuple[object, ...]:
        return self.device, self.dtype, self.kernels, self.limits.context_length


# To the worker. `model` is a handle that the front end picks for one version of one model, so a
# request stays on the version that it started on.


class Load(NamedTuple):
    model: int
    recipe: Recipe


class Unload(NamedTuple):
    model: int


class Ping(NamedTuple):
    """The thread that steps answers this, between two steps."""


class Add(NamedTuple):
    model: int
    request: Any  # of the kind that this model's engine takes


class Abort(NamedTuple):
    model: int
    request_id: int


Command = Load | Unload | Ping | Add | Abort


# To the front end.


class Loaded(NamedTuple):
    model: int
    facts: Any


class LoadFailed(NamedTuple):
    model: int
    reason: str


class AddFailed(NamedTuple):
    request_id: int


class Pong(NamedTuple):
    pass


class Stepped(NamedTuple):
    model: int
    report: Any  # one for all the model's requests together


Event = Loaded | LoadFailed | AddFailed | Pong | Stepped


def frame(message: list[Command] | Event) -> bytes:
    body = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
    return HEADER.pack(len(body)) + body
