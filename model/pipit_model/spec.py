"""What a decoder computes, as plain values. Model families differ only in these."""

from dataclasses import dataclass
from typing import Literal

Activation = Literal["gelu_tanh", "gelu", "relu", "silu", "tanh"]
NormKind = Literal["layer", "rms"]

PAGE_TOKENS = 16


@dataclass(frozen=True)
class LayerSpec:
    activation: Activation
    attention_scale: float  # what its scores are multiplied by
    # Radians per position for each pair of a head's dimensions; None for no rotation.
    rotary_frequencies: tuple[float, ...] | None = None


@dataclass(frozen=True)
class DecoderSpec:
    """The heads are alike in all layers, because a page of the cache holds every layer."""

    vocab_size: int
    context_length: int
    width: int
    heads: int
    kv_heads: int
    head_dim: int
    norm: NormKind
    norm_epsilon: float
    layers: tuple[LayerSpec, ...]

    def kv_bytes_per_token(self, item_bytes: int) -> int:
        return 2 * len(self.layers) * self.kv_heads * self.head_dim * item_bytes


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_TOKENS)
