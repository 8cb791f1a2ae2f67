"""What goes into the engine and what comes out. The front end shares these."""

from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from pipit_model.inputs.texts import Texts
from pipit_server.engine.facts import Facts

AnyCheckpoint = TypeVar("AnyCheckpoint")
Floats = NDArray[np.float32]
Items = Floats | Texts  # preprocessed rows or pictures [N, ...], or N texts


class BatchRecipe(NamedTuple, Generic[AnyCheckpoint]):
    """What the worker builds an engine from. The last four are only for transformers."""

    checkpoint: AnyCheckpoint
    device: str
    dtype: str
    max_running: int | None
    threads: int
    deterministic: bool = False
    step_tokens: int | None = None
    context_length: int | None = None
    no_weight_cache: bool = False

    @property
    def shared_as(self) -> None:
        return None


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
    results: list[tuple[int, Floats]]  # a request's id and its outputs [items or tokens, outputs]
    batch_size: int  # items in a batch that this step began
    running: int
