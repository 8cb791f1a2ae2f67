"""What goes into the engine and what comes out. The front end shares these, so no torch."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from pipit_model.classifiers.checkpoint import ClassifierCheckpoint
from pipit_model.encoders.checkpoint import EncoderCheckpoint
from pipit_model.encoders.vit_checkpoint import VitCheckpoint
from pipit_model.inputs.texts import Texts
from pipit_server.engine.facts import Facts

Floats = NDArray[np.float32]
Items = Floats | Texts  # preprocessed rows or pictures [N, ...], or N texts


class ClassifierRecipe(NamedTuple):
    checkpoint: ClassifierCheckpoint
    device: str
    dtype: str
    max_running: int | None
    threads: int


class EncoderRecipe(NamedTuple):
    checkpoint: EncoderCheckpoint | VitCheckpoint
    device: str
    dtype: str
    max_running: int | None
    threads: int
    deterministic: bool
    step_tokens: int | None
    context_length: int


@dataclass(frozen=True)
class BatchFacts(Facts):
    kernels: str
    deterministic: bool
    room: int  # in one batch: tokens, or a classifier's items


class BatchRequest(NamedTuple):
    id: int
    inputs: Items
    caller: str = ""  # callers take turns


class BatchReport(NamedTuple):
    started: list[int]  # requests that have left the queue
    at: float  # when, on time.monotonic()
    results: list[tuple[int, Floats]]  # a request's id and its outputs [N, outputs]
    batch_size: int  # items in a batch that this step began
    running: int
