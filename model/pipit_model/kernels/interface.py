"""What every backend implements. `reference.py` defines the results."""

from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Protocol, TypeVar

from pipit_model.kernels.arrays import Array, Arrays, HostArray
from pipit_model.kernels.batch import Adapters, Batch, Sequences
from pipit_model.kernels.definitions import Activation, DeltaNet, Experts, NormKind
from pipit_model.kernels.formats import ORDINARY, Role, WeightFormat
from pipit_model.kernels.picture_windows import Function, Reduction, Window
from pipit_model.kernels.recording import Recording
from pipit_model.kernels.recurrence import DeltaRule, RecurrentSlots
from pipit_model.kernels.sampling_state import Draws, Samples, SamplingState

Packed = TypeVar("Packed")  # a matrix and its bias, laid out as the backend likes
Pages = Any  # one layer's share of the KV cache, likewise. The engine decides who owns which page
Replay = Literal["graphs", "recordings"] | None


@dataclass(frozen=True)
class Norm:
    kind: NormKind
    weight: Array  # [width] float32
    bias: Array | None  # [width] float32
    epsilon: float


@dataclass(frozen=True)
class Rotary:
    """Dimension d of a head turns with dimension d + pairs. Those from 2 * pairs on stay."""

    cos: Array  # [positions, pairs] float32
    sin: Array  # [positions, pairs] float32
    # RMS norms over each head. Queries and keys get theirs before they turn.
    query_norm: Norm | None = None
    key_norm: Norm | None = None
    value_norm: Norm | None = None


@dataclass(frozen=True)
class SelfAttention:
    """How an encoder's tokens look at each other, in both directions."""

    heads: int
    scale: float
    reach: int  # how many tokens to each side a query sees
    rotary: Rotary | None = None  # of whole heads, without norms
    # [heads, 2 * D + 1] float32. A scaled score gains bias[head, D + key's place - query's place].
    bias: Array | None = None


class LowRank(NamedTuple):
    """What an adapter adds to one matrix: up @ down. Both are float32, on the host."""

    down: HostArray  # [rank, inputs]
    up: HostArray  # [outputs, rank]; block-diagonal if the matrix stacks several adapted tensors


@dataclass(frozen=True)
class Mixture:
    """A mixture of experts. `reference.shares_of` defines how its router chooses among them."""

    spec: Experts
    router: Array  # [experts, width], in float32 whatever the format, since it makes choices
    # Each expert's two packed matrices, without biases. The first has the gate's outputs first.
    matrices: tuple[tuple[Any, Any], ...]


class Convolution(Protocol):
    def __call__(
        self,
        x: Array,
        activation: Activation | None = None,
        residual: Array | None = None,
        rectifies: bool = False,
    ) -> Array:
        """residual + activation(convolution(x)), and then a ReLU if it `rectifies`."""


class Kernels(Arrays, Protocol[Packed]):
    """Every sum is accumulated in float32 or exactly.

    Activations are contiguous [tokens, features] arrays, and pictures are contiguous
    [N, height, width, channels]. No input is overwritten.
    """

    name: str
    weights: WeightFormat
    # Whether a row's bits are the same whatever else is in the batch.
    deterministic: bool
    # Whether a kernel is compiled when it first meets a shape, so it can fail after the self-check.
    compiles_on_demand: bool
    # Whether a first pass is slow or may fail, so that it is better made before any request.
    needs_warm_up: bool
    # How a decoding step can be repeated without the Python between its kernels, if at all.
    replay: Replay
    pace: int  # about how many times as fast as float32 arithmetic its products are

    def recording(self, recording: Recording) -> AbstractContextManager[None]:
        """Inside this, kernels are recorded and not run. Only if `replay` is "recordings"."""

    def pack(self, weight: HostArray, bias: HostArray | None, role: Role = ORDINARY) -> Packed:
        """Take weight [out, in] and bias [out] from the host, in any float type and strides."""

    def adapt(self, layer: Packed, adapter: int, change: LowRank | None) -> None:
        """Give a matrix this adapter's change, from the host. None takes it away."""

    def new_cache(self, layers: int, pages: int, kv_heads: int, head_dim: int) -> list[Pages]:
        """For each layer, not initialised."""

    def new_slots(self, slots: int, sizes: DeltaNet) -> RecurrentSlots:
        """One layer's recurrent state, not initialised."""

    def embed(self, table: Packed, ids: Array, residual: Array | None = None) -> Array:
        """table[ids] + residual. It reads a packed matrix so that a tied head is stored once."""

    def linear(
        self,
        x: Array,
        layer: Packed,
        *,
        activation: Activation | None = None,
        gate: Packed | None = None,
        factor: Array | None = None,
        residual: Array | None = None,
        adapters: Adapters | None = None,
    ) -> Array:
        """residual + activation(layer(x)), or residual + activation(gate(x)) * layer(x).

        With a `factor`, it is activation(layer(x)) * factor.
        """

    def mix_experts(self, x: Array, mixture: Mixture, residual: Array | None = None) -> Array:
        """residual + the weighted sum of each row's chosen experts. No other expert is read."""

    def norm(self, x: Array, norm: Norm) -> Array: ...

    def scale(self, x: Array, factor: float, residual: Array | None = None) -> Array:
        """residual + factor * x, in float32."""

    def rotate_and_store(
        self, qkv: Array, pages: Pages, batch: Batch, rotary: Rotary | None
    ) -> Array:
        """Store the keys and values of qkv [T, (heads + 2 * kv_heads) * head_dim] at their slots.

        Returns the queries [T, heads * head_dim].
        """

    def rotate_queries(
        self, queries: Array, head_dim: int, positions: Array, rotary: Rotary
    ) -> Array:
        """What `rotate_and_store` does to queries [T, heads * head_dim], with nothing to store."""

    def attention(
        self, queries: Array, pages: Pages, batch: Batch, scale: float, window: int | None = None
    ) -> Array:
        """Causal attention over the cache, which already holds the batch's own tokens.

        A query sees `window` tokens at most, counting its own. Earlier pages are not read.
        """

    def delta_rule(self, x: Array, slots: RecurrentSlots, batch: Batch, rule: DeltaRule) -> Array:
        """A gated DeltaNet, from x [T, output gates + inputs] to the heads' outputs [T, values].

        The sequences take effect in order, so one may start from a slot that an earlier one saves.
        """

    def self_attention(
        self, qkv: Array, sequences: Sequences, rows: range, how: SelfAttention
    ) -> Array:
        """From qkv [T, 3 * width] of whole sequences, the results [len(rows), width]."""

    def convolution(
        self, weight: HostArray, bias: HostArray, window: Window, shape: tuple[int, ...]
    ) -> Convolution:
        """Take weight [out, in / groups, h, w] from the host, for items of `shape` [in, H, W]."""

    def pool(self, x: Array, window: Window, reduce: Reduction, counts_padding: bool) -> Array:
        """The window is not dilated, and has equal padding at both ends."""

    def combine(
        self,
        x: Array,
        factor: Array | None = None,
        addend: Array | None = None,
        function: Function | None = None,
        slope: float = 0,
    ) -> Array:
        """function(x * factor + addend), of [N, places, channels]. An operand may have 1 for N or
        for the places. `slope` is a leaky ReLU's."""

    def logits(self, x: Array, head: Packed, cap: float | None) -> Array:
        """head(x) in float32, or with a soft cap, cap * tanh(head(x))."""

    def sample(self, logits: Array, state: SamplingState, draws: Draws) -> Samples:
        """Choose a token for each row of logits [S, vocab], and record it in `state.tokens`."""

    def draw(
        self, x: Array, head: Packed, state: SamplingState, draws: Draws, cap: float | None = None
    ) -> Samples:
        """Samples from `logits`. A backend may skip tokens that are all but sure to lose."""
