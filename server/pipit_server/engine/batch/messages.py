"""What goes into the engine and what comes out. The front end shares these, so no torch."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from pipit_model.classifiers.checkpoint import ClassifierCheckpoint


class ClassifierRecipe(NamedTuple):
    checkpoint: ClassifierCheckpoint
    device: str
    dtype: str
    max_running: int


class ClassifierRequest(NamedTuple):
    id: int
    inputs: NDArray[np.float32]  # [N, ...], preprocessed
    caller: str = ""  # callers take turns


class ClassifierReport(NamedTuple):
    started: list[int]  # requests that have left the queue
    at: float  # when, on time.monotonic()
    results: list[tuple[int, NDArray[np.float32]]]  # a request's id and its logits [N, outputs]
    batch_size: int  # items in a batch that this step began
    running: int
