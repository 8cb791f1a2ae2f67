"""What a decoder computes, as plain values. Model families differ only in these."""

from dataclasses import dataclass
from typing import Literal

Activation = Literal["gelu_tanh", "gelu", "relu", "silu"]
NormKind = Literal["layer", "rms"]

PAGE_TOKENS = 16


@dataclass(frozen=True)
class DecoderSpec:
    vocab_size: int
    context_length: int
    width: int
    layers: int
    heads: int
    kv_heads: int
    head_dim: int
    ffn_width: int
    activation: Activation
    norm: NormKind
    norm_epsilon: float
    # What each layer multiplies its attention scores by.
    attention_scales: tuple[float, ...]
    # Radians per position for each pair of a head's dimensions; None for learned positions.
    rotary_frequencies: tuple[float, ...] | None = None

    def kv_bytes_per_token(self, item_bytes: int) -> int:
        return 2 * self.layers * self.kv_heads * self.head_dim * item_bytes


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_TOKENS)
