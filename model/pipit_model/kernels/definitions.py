"""The plain values that specs, the scheduler and the kernels all use. No torch."""

from dataclasses import dataclass
from typing import Literal

Activation = Literal["gelu_tanh", "gelu", "relu", "silu", "tanh"]
NormKind = Literal["layer", "rms"]

PAGE_TOKENS = 16


@dataclass(frozen=True)
class Rotation:
    """It turns a head's first 2 * len(frequencies) dimensions, and leaves any others."""

    frequencies: tuple[float, ...]  # radians per position, for each pair
    magnitude: float = 1  # what the turned dimensions are multiplied by
    # For every position of a sequence that is longer than the decoder's `short_length`.
    long_frequencies: tuple[float, ...] = ()


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_TOKENS)
