"""What the sampler reads and writes on the device. Each running sequence has one row."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum

import numpy as np

from pipit_model.kernels.arrays import Array, Arrays, DType
from pipit_model.kernels.sampling import (
    GREEDY_BELOW,
    MAX_LOGIT_BIASES,
    MAX_LOGPROBS,
    SamplingParams,
)


class FloatSetting(IntEnum):
    """The columns of `SamplingState.floats`. kernels.h mirrors them."""

    TEMPERATURE = 0  # 0 is greedy
    TOP_P = 1
    MIN_P = 2
    REPETITION_PENALTY = 3
    PRESENCE_PENALTY = 4
    FREQUENCY_PENALTY = 5


class IntegerSetting(IntEnum):
    """The columns of `SamplingState.integers`. kernels.h mirrors them."""

    SEED = 0
    TOP_K = 1  # 0 is off
    LOGPROBS = 2  # -1 is off, and -2 is ESTIMATED_LOGPROB
    PROMPT_LENGTH = 3
    BIAS_COUNT = 4


class SamplingState:
    """A row holds the sequence's settings and all its tokens.

    Penalties at a position are computed from the tokens before it. So a sequence can sample at
    several positions in one step, and rolling back needs no undoing. The sampler records what
    it draws, so the next step finds its input here without a trip to the host.
    """

    def __init__(self, rows: int, context_length: int, drawable: int, arrays: Arrays) -> None:
        def table(columns: int, dtype: DType) -> Array:
            zeros = arrays.empty((rows, columns), dtype)
            zeros[:] = 0
            return zeros

        self.arrays = arrays
        self.drawable = drawable  # ids from here up only pad the vocabulary
        self.tokens = table(context_length + 1, np.int32)
        self.floats = table(len(FloatSetting), np.float32)
        self.integers = table(len(IntegerSetting), np.int64)
        self.bias_ids = table(MAX_LOGIT_BIASES, np.int32)
        self.bias_values = table(MAX_LOGIT_BIASES, np.float32)

    def assign(
        self, row: int, params: SamplingParams, tokens: Sequence[int], prompt_length: int
    ) -> None:
        """Give `row` to a sequence that has these tokens so far, its prompt first."""
        floats = (
            params.temperature if params.temperature >= GREEDY_BELOW else 0.0,
            params.top_p,
            params.min_p,
            params.repetition_penalty,
            params.presence_penalty,
            params.frequency_penalty,
        )
        integers = (
            params.seed ^ params.prompt_hash,
            params.top_k if 0 < params.top_k < self.drawable else 0,
            -1 if params.logprobs is None else params.logprobs,
            prompt_length,
            len(params.logit_bias),
        )
        self.arrays.write(self.floats[row], floats)
        self.arrays.write(self.integers[row], integers)
        self.write_tokens(row, 0, tokens)
        if params.logit_bias:
            ids, values = zip(*params.logit_bias, strict=True)
            self.arrays.write(self.bias_ids[row, : len(ids)], ids)
            self.arrays.write(self.bias_values[row, : len(ids)], values)

    def write_tokens(self, row: int, position: int, tokens: Sequence[int]) -> None:
        self.arrays.write(self.tokens[row, position : position + len(tokens)], tokens)


@dataclass(frozen=True)
class Draws:
    """The S tokens that a step asks for. One inside the prompt is scored instead of drawn."""

    rows: Array  # [S] int32, the state row
    positions: Array  # [S] int32, the place of the wanted token in its sequence
    # [S, ceil(drawable / 32)] int32. Token t is allowed if bit t % 32 of word t // 32 is set.
    masks: Array | None = None


@dataclass(frozen=True)
class Samples:
    """Logprobs come from the model's own distribution, and only as far as a row asked for them."""

    tokens: Array  # [S] int32, or NO_TOKEN
    logprobs: Array  # [S] float32
    top_ids: Array  # [S, MAX_LOGPROBS] int32, likeliest first, ties by id
    top_logprobs: Array  # [S, MAX_LOGPROBS] float32

    @classmethod
    def empty(cls, count: int, arrays: Arrays) -> "Samples":
        return cls(
            arrays.empty((count,), np.int32),
            arrays.empty((count,), np.float32),
            arrays.empty((count, MAX_LOGPROBS), np.int32),
            arrays.empty((count, MAX_LOGPROBS), np.float32),
        )
