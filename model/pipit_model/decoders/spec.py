"""What a decoder computes, as plain values. Model families differ only in these."""

from collections.abc import Callable
from dataclasses import dataclass

from pipit_model.kernels.definitions import Activation, NormKind, Rotation


@dataclass(frozen=True)
class LayerSpec:
    activation: Activation
    attention_scale: float  # what its scores are multiplied by
    rotation: Rotation | None = None
    window: int | None = None  # how many tokens a query sees, counting its own
    is_parallel: bool = False  # the feed-forward reads the layer's input, as attention does
    branch_scale: float = 1  # of what each of the two adds to the residual stream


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
    norm_offset: float = 0  # added to every norm's stored scale
    embedding_scale: float = 1
    logit_scale: float = 1
    # With LongRoPE, the most tokens of a short sequence. A longer one's positions count on from
    # this number, because the rotary tables hold the long angles after the short ones.
    short_length: int | None = None
    overflows_float16: bool = False

    def kv_bytes_per_token(self, head_bytes: Callable[[int], int]) -> int:
        """`head_bytes` is a weight format's `kv_bytes`."""
        return len(self.layers) * self.kv_heads * head_bytes(self.head_dim)
