"""What a recurrent mixer keeps for a sequence, and the weights that update it.

A slot holds the state after some number of tokens, and the mixer's inputs around that point: those
before it for the convolution, and those after it in case they were guesses. A step first replays
the guesses that turned out right, so that rolling back copies nothing.
"""

from dataclasses import dataclass

from pipit_model.kernels.arrays import Array
from pipit_model.kernels.definitions import DeltaNet


@dataclass(frozen=True)
class RecurrentSlots:
    """A backend may pad and order a slot as it likes. One never written may hold anything."""

    matrices: Array  # [slots, value_heads, key_dim, value_dim] float32
    inputs: Array  # [slots, taps - 1 + MOST_GUESSES, sizes.inputs] float32


@dataclass(frozen=True)
class DeltaRule:
    """The weights of a gated DeltaNet that lie between its two matrices, all float32."""

    sizes: DeltaNet
    taps: Array  # [taps, channels], oldest first
    decay_rate: Array  # [value_heads], positive
    decay_bias: Array  # [value_heads]
    norm_weight: Array  # [value_dim]
    norm_epsilon: float
