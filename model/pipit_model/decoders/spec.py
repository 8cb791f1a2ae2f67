"""What a decoder computes, as plain values. Model families differ only in these.

A block is a mixer, which lets a token see those before it, and then a feed-forward.
"""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import TypeVar

from pipit_model.kernels.definitions import Activation, DeltaNet, Experts, NormKind, Rotation


@dataclass(frozen=True)
class Attention:
    """A mixer whose state is the KV cache: a key and a value for each token, in pages."""

    heads: int
    kv_heads: int
    head_dim: int
    scale: float  # multiplies the scores
    rotation: Rotation | None = None
    window: int | None = None  # how many tokens a query sees, counting itself
    normalises_values: bool = False  # with an RMS norm over each head, which has no weight
    # An earlier layer whose pages it reads. It then has no keys or values, and keeps no state.
    reads_layer: int | None = None


Mixer = Attention | DeltaNet
M = TypeVar("M", Attention, DeltaNet)


@dataclass(frozen=True)
class FeedForward:
    activation: Activation


@dataclass(frozen=True)
class BlockSpec:
    mixer: Mixer
    feed_forward: FeedForward | Experts
    is_parallel: bool = False  # the feed-forward reads the block's input, as the mixer does
    branch_scale: float = 1  # multiplies what each of the two adds to the residual stream


@dataclass(frozen=True)
class DecoderSpec:
    vocab_size: int
    context_length: int
    width: int
    norm: NormKind
    norm_epsilon: float
    layers: tuple[BlockSpec, ...]
    norm_offset: float = 0  # added to every norm's stored scale
    embedding_scale: float = 1
    logit_scale: float = 1
    logit_cap: float | None = None  # a soft cap: logits become cap * tanh(logit / cap)
    # With LongRoPE, the most tokens of a short sequence. A longer one's positions count on from
    # this number, because the rotary tables hold the long angles after the short ones.
    short_length: int | None = None
    overflows_float16: bool = False

    def mixers(self, kind: type[M]) -> list[M]:
        return [layer.mixer for layer in self.layers if isinstance(layer.mixer, kind)]

    @property
    def attentions(self) -> list[Attention]:
        """The mixers that keep pages in the KV cache."""
        return [mixer for mixer in self.mixers(Attention) if mixer.reads_layer is None]

    @property
    def shared_layers(self) -> list[int]:
        """For each layer that keeps no state, the one whose pages it reads. Those come last."""
        sources = (mixer.reads_layer for mixer in self.mixers(Attention))
        return [source for source in sources if source is not None]

    @property
    def recurrent_bytes(self) -> int:
        """The size of a sequence's recurrent state, which is float32 in every weight format."""
        return 4 * sum(math.prod(s) for mixer in self.mixers(DeltaNet) for s in mixer.slot_shapes)

    @property
    def window(self) -> int | None:
        """The longest sliding window, if any layer has one."""
        return max((mixer.window for mixer in self.attentions if mixer.window), default=None)

    @property
    def has_experts(self) -> bool:
        return any(isinstance(layer.feed_forward, Experts) for layer in self.layers)

    def kv_bytes_per_token(
        self, head_bytes: Callable[[int], int], *, only_in_windows: bool = False
    ) -> int:
        """`head_bytes` is a weight format's `kv_bytes`."""
        counted = (mixer for mixer in self.attentions if mixer.window or not only_in_windows)
        return sum(mixer.kv_heads * head_bytes(mixer.head_dim) for mixer in counted)

    def with_mixers(self, mixers: Iterable[Mixer]) -> "DecoderSpec":
        """For a family whose layers are not all alike."""
        pairs = zip(self.layers, mixers, strict=True)
        return replace(self, layers=tuple(replace(layer, mixer=mixer) for layer, mixer in pairs))
