"""Where each weight of a decoder is stored. A model family's job is to fill this in."""

from dataclasses import dataclass, replace

from pipit_model.checkpoint.parts import Part, Parts, named_parts
from pipit_model.checkpoint.tensors import StoredTensor, TensorIndex


@dataclass(frozen=True)
class AttentionLayout:
    qkv: Part  # only the queries, if it reads another layer's pages
    out: Part
    query_norm: Part | None = None
    key_norm: Part | None = None
    gate: Part | None = None  # its sigmoid multiplies the heads' results


@dataclass(frozen=True)
class DeltaNetLayout:
    projection: Part  # to the output gates, and then `DeltaNet.inputs`
    convolution: Part  # [channels, 1, taps]
    log_decay_rate: Part
    decay_bias: Part
    norm: Part  # over each head's output; `norm_offset` does not apply to it
    out: Part


MixerLayout = AttentionLayout | DeltaNetLayout


@dataclass(frozen=True)
class FeedForwardLayout:
    up: Part
    down: Part
    gate: Part | None = None

    def feed_forwards(self) -> list["FeedForwardLayout"]:
        return [self]


@dataclass(frozen=True)
class JoinedLayout:
    """A gated feed-forward whose first matrix has the gate's outputs, and then the others."""

    gate_up: Part
    down: Part

    def apart(self) -> FeedForwardLayout:
        wide = self.down.shape[1]
        gate, up = (replace(self.gate_up, rows=range(at, at + wide)) for at in (0, wide))
        return FeedForwardLayout(up, self.down, gate)


@dataclass(frozen=True)
class ExpertsLayout:
    router: Part
    experts: tuple[JoinedLayout, ...]

    def feed_forwards(self) -> list[FeedForwardLayout]:
        return [expert.apart() for expert in self.experts]


AnyFeedForward = FeedForwardLayout | ExpertsLayout


@dataclass(frozen=True)
class LayerInputLayout:
    """A block's third branch, which layer_inputs.py explains."""

    table: Part
    from_embedding: Part
    gate: Part
    out: Part
    out_norm: Part
    stream_scale: Part  # one number


@dataclass(frozen=True)
class BlockLayout:
    mixer_norm: Part
    mixer: MixerLayout
    ffn_norm: Part
    feed_forward: AnyFeedForward
    # Some families also normalise each branch's result, before it joins the residual stream.
    mixer_out_norm: Part | None = None
    ffn_out_norm: Part | None = None
    layer_input: LayerInputLayout | None = None


@dataclass(frozen=True)
class DecoderLayout:
    tokens: Part
    positions: Part | None
    blocks: tuple[BlockLayout, ...]
    final_norm: Part
    head: Part | None  # None: the token table is the head
    layer_input_norm: Part | None = None  # which all the blocks' `layer_input` share
    spare: tuple[StoredTensor, ...] = ()  # stored among the blocks, but no part of the model

    def parts(self) -> Parts:
        return named_parts(self)


def find_tokens_and_head(
    index: TensorIndex,
    tokens_name: str,
    shape: tuple[int, int],
    *,
    tied: bool,
    head_name: str = "lm_head.weight",
) -> tuple[Part, Part | None]:
    """A tied matrix may be stored under either of its names, or under both."""
    if tied and head_name not in index:
        return Part((index.require(tokens_name, *shape),)), None
    head = index.require(head_name, *shape)
    if tied and tokens_name not in index:
        return Part((head,)), None
    tokens = index.require(tokens_name, *shape)
    # Like transformers, believe two different matrices over a config that calls them tied.
    return Part((tokens,)), None if tied and tokens.holds_same_values(head) else Part((head,))
