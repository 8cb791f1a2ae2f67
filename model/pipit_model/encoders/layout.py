"""What an encoder computes, as plain values, and where each weight is stored."""

from dataclasses import dataclass
from typing import Literal

from pipit_model.checkpoint.parts import Part
from pipit_model.kernels.definitions import Activation, NormKind, Rotation

PoolingMode = Literal["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]


@dataclass(frozen=True)
class EncoderBlock:
    qkv: Part
    attention_out: Part
    attention_norm: Part | None
    ffn_up: Part
    ffn_down: Part
    ffn_norm: Part
    ffn_gate: Part | None = None
    reach: int | None = None  # how many tokens to each side a token sees; None for all
    rotation: Rotation | None = None
    # Gemma also normalises each head's query and key, and each branch before the residual sum.
    query_norm: Part | None = None
    key_norm: Part | None = None
    attention_out_norm: Part | None = None
    ffn_out_norm: Part | None = None


@dataclass(frozen=True)
class EncoderLayout:
    width: int
    heads: int
    context_length: int
    activation: Activation
    norm_epsilon: float
    norms_after: bool  # post-norm, as in BERT: each norm follows its residual sum
    tokens: Part  # for pictures, the matrix that turns a patch into a token
    blocks: tuple[EncoderBlock, ...]
    positions: Part | None = None
    token_types: Part | None = None
    first_norm: Part | None = None
    final_norm: Part | None = None
    class_token: Part | None = None
    distance_bias: Part | None = None  # [buckets, heads]
    # RoBERTa gives its padding token this position, and numbers the others from the next one.
    padding_id: int | None = None
    has_outliers: bool = False  # a few activations are so large that quantisation loses the rest
    overflows_float16: bool = False
    kv_heads: int | None = None  # if several heads share their keys and values
    score_scale: float | None = None  # if it is not one over the root of a head's size
    embedding_scale: float = 1
    norm: NormKind = "layer"
    norm_offset: float = 0  # added to every norm's stored scale

    @property
    def head_dim(self) -> int:
        return self.blocks[0].attention_out.shape[1] // self.heads


@dataclass(frozen=True)
class Dense:
    matrix: Part
    activation: Activation | None = None
    adds_input: bool = False
    shortcut: Part | None = None  # projects the input before it is added


@dataclass(frozen=True)
class LayerNormStep:
    scale: Part
    epsilon: float


@dataclass(frozen=True)
class Normalize:
    """Scales a vector to a length of one."""


@dataclass(frozen=True)
class LogitScore:
    """A language model's logit for a token such as `yes`, less any for one such as `no`."""

    rows: tuple[Part, ...]  # of its head, one for each of those tokens
    scale: float
    cap: float | None


Step = Dense | LayerNormStep | Normalize | LogitScore


@dataclass(frozen=True)
class HeadLayout:
    """From a sequence's states to one row of outputs or, without pooling, to one per token."""

    pooling: tuple[PoolingMode, ...]  # the results of several are concatenated
    steps: tuple[Step, ...] = ()

    def outputs(self, width: int) -> int:
        if any(isinstance(step, LogitScore) for step in self.steps):
            return 1
        sizes = [step.matrix.shape[0] for step in self.steps if isinstance(step, Dense)]
        return sizes[-1] if sizes else len(self.pooling) * width
