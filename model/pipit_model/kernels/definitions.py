"""The plain values that specs, the scheduler and the kernels all use."""

from dataclasses import dataclass
from typing import Literal, Protocol

Activation = Literal["gelu_tanh", "gelu", "relu", "silu", "tanh", "sigmoid"]
NormKind = Literal["layer", "rms"]

PAGE_TOKENS = 16
# A GPU shares one sequence's keys among programs only under a wider table of pages than this.
SHORT_TABLE_PAGES = 24

NO_SLOT = -1
MOST_GUESSES = 8  # how many tokens recurrent state can roll back
MOST_SAVES = 8  # how many slots a sequence can write in one step, as in csrc/kernels.h
RECURRENCE_COLUMNS = 2 + 2 * MOST_SAVES  # of `Batch.recurrence`


class Device(Protocol):
    """`CPU`, or a torch.device."""

    @property
    def type(self) -> str: ...


class _Cpu:
    type = "cpu"


CPU: Device = _Cpu()


@dataclass(frozen=True)
class Rotation:
    """It turns a head's first 2 * len(frequencies) dimensions, and leaves any others."""

    frequencies: tuple[float, ...]  # radians per position, for each pair
    magnitude: float = 1  # what the turned dimensions are multiplied by
    # For every position of a sequence that is longer than the decoder's `short_length`.
    long_frequencies: tuple[float, ...] = ()


@dataclass(frozen=True)
class DeltaNet:
    """A mixer whose state is recurrent: a matrix for each value head, whatever the length."""

    key_heads: int
    value_heads: int  # neighbouring ones share a key head
    key_dim: int
    value_dim: int
    taps: int  # of the causal convolution over queries, keys and values

    @property
    def keys(self) -> int:
        return self.key_heads * self.key_dim

    @property
    def values(self) -> int:
        return self.value_heads * self.value_dim

    @property
    def channels(self) -> int:
        """Queries, keys and values."""
        return 2 * self.keys + self.values

    @property
    def inputs(self) -> int:
        """The channels, then each value head's strength of update, then each one's decay."""
        return self.channels + 2 * self.value_heads

    @property
    def slot_shapes(self) -> tuple[tuple[int, int, int], tuple[int, int]]:
        """Of one slot in `RecurrentSlots`."""
        matrices = self.value_heads, self.key_dim, self.value_dim
        return matrices, (self.taps - 1 + MOST_GUESSES, self.inputs)


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_TOKENS)


MOST_EXPERTS = 512  # as in csrc/kernels.h


@dataclass(frozen=True)
class Experts:
    """A mixture of gated feed-forwards, of which a router picks a few for each token."""

    activation: Activation
    count: int
    chosen: int  # for each token
    # Whether the softmax that weighs the chosen experts is over them alone, or over all.
    renormalises: bool
