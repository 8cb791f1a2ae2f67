"""The kernel interface on top of the C extension."""

import contextlib
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

from pipit_model.kernels.arrays import Array
from pipit_model.kernels.batch import Adapters, Batch, Sequences
from pipit_model.kernels.cpu import _native, filters
from pipit_model.kernels.cpu.arrays import NumpyArrays
from pipit_model.kernels.cpu.memory import Slabs, aligned_empty
from pipit_model.kernels.cpu.packing import CpuPacker, PackedMatrix, make_row_major, pack_change
from pipit_model.kernels.cpu.pages import Stored, new_cache
from pipit_model.kernels.definitions import Activation, DeltaNet
from pipit_model.kernels.formats import GROUP, ORDINARY, Role, WeightFormat
from pipit_model.kernels.interface import (
    Convolution,
    LowRank,
    Mixture,
    Norm,
    Replay,
    Rotary,
    SelfAttention,
)
from pipit_model.kernels.picture_windows import Function, Reduction, Window
from pipit_model.kernels.recording import Recording
from pipit_model.kernels.recurrence import DeltaRule, RecurrentSlots
from pipit_model.kernels.sampling_state import Draws, Samples, SamplingState

# In the order of csrc/kernels.h.
_FUNCTIONS = (
    *(None, "gelu_tanh", "gelu", "relu", "silu", "tanh"),
    *("sigmoid", "relu6", "leaky_relu", "hardsigmoid", "hardswish", "step", "step_inclusive"),
)
_ACTIVATIONS = {name: number for number, name in enumerate(_FUNCTIONS)}
_WEIGHTED_SUM, _LARGEST, _MEAN, _MEAN_WITH_PADDING = range(4)

variants = _native.variants  # the instruction sets that this processor can run, fastest first


class CpuKernels(NumpyArrays):
    deterministic = True
    compiles_on_demand = needs_warm_up = False
    replay: Replay = "recordings"

    def __init__(self, weights: WeightFormat, threads: int, variant: str) -> None:
        self.name, self.weights = f"c-{variant}", weights
        self.pace = 2 if weights.bits == 4 or (weights.bits and variant.endswith("vnni")) else 1
        self._on = (variants().index(variant), threads)
        super().__init__(partial(_native.convert, *self._on))
        self._packer = CpuPacker(partial(_native.quantise, *self._on), self._convert)
        self._recording: Recording | None = None

    @contextlib.contextmanager
    def recording(self, recording: Recording) -> Iterator[None]:
        self._recording = recording
        try:
            yield
        finally:
            self._recording = None

    def pack(self, weight: Array, bias: Array | None, role: Role = ORDINARY) -> PackedMatrix:
        float_bias = None if bias is None else self.from_host(bias, np.float32)
        packed = self._packer.pack(self.weights, weight, role)
        rough = None
        if role.is_drawn_from and packed.bits >= 8 and self.weights.extra_head_bytes(*weight.shape):
            packed = make_row_major(packed)
            rough = self._packer.integers(weight, 4, role.input_sizes())
        return PackedMatrix(packed, len(weight), float_bias, rough=rough)

    def adapt(self, layer: PackedMatrix, adapter: int, change: LowRank | None) -> None:
        if change is None:
            layer.changes.pop(adapter, None)
        else:
            dtype = np.float32 if self.weights.name == "float32" else np.float16
            layer.changes[adapter] = pack_change(change, self, dtype)

    def new_cache(self, layers: int, pages: int, kv_heads: int, head_dim: int) -> list[Stored]:
        return new_cache(self.weights, layers, pages, kv_heads, head_dim)

    def new_slots(self, slots: int, sizes: DeltaNet) -> RecurrentSlots:
        (*rows, columns), inputs = sizes.slot_shapes
        shapes = (*rows, columns + -columns % GROUP), inputs
        return RecurrentSlots(*(Slabs().empty(slots, *s, dtype=np.float32) for s in shapes))

    def embed(self, table: PackedMatrix, ids: Array, residual: Array | None = None) -> Array:
        shape = ids.shape[0], table.weights.inputs
        return self._into_new(*shape, _native.embed, ids, table.weights, residual)

    def linear(
        self,
        x: Array,
        layer: PackedMatrix,
        *,
        activation: Activation | None = None,
        gate: PackedMatrix | None = None,
        factor: Array | None = None,
        residual: Array | None = None,
        adapters: Adapters | None = None,
    ) -> Array:
        if gate is not None:
            factor = self.linear(x, gate, activation=activation, adapters=adapters)
            activation = None
        epilogue = (layer.bias, _ACTIVATIONS[activation], factor, residual)
        arguments = (x, layer.weights, *epilogue, adapters and adapters.by_row, layer.changes)
        return self._into_new(x.shape[0], layer.outputs, _native.linear, *arguments)

    def mix_experts(self, x: Array, mixture: Mixture, residual: Array | None = None) -> Array:
        spec, (rows, width) = mixture.spec, x.shape
        choice = mixture.router, spec.chosen, spec.renormalises
        shares = self._into_new(rows, spec.count, _native.route, x, *choice)
        matrices = tuple((gate_up.weights, down.weights) for gate_up, down in mixture.matrices)
        arguments = x, shares, matrices, _ACTIVATIONS[spec.activation], residual
        return self._into_new(rows, width, _native.mix_experts, *arguments)

    def norm(self, x: Array, norm: Norm) -> Array:
        return self._into_new(x.shape[0], x.shape[-1], _native.norm, x, _norm(norm))

    def scale(self, x: Array, factor: float, residual: Array | None = None) -> Array:
        return self._into_new(x.shape[0], x.shape[-1], _native.scale, x, factor, residual)

    def rotate_and_store(
        self, qkv: Array, pages: Stored, batch: Batch, rotary: Rotary | None
    ) -> Array:
        tables = (rotary.cos, rotary.sin) if rotary else (None, None)
        norms = (rotary.query_norm, rotary.key_norm, rotary.value_norm) if rotary else (None,) * 3
        arguments = (qkv, pages, batch.positions, batch.slots, *tables, *map(_norm, norms))
        width = qkv.shape[-1] - 2 * pages.kv_heads * pages.head_dim
        return self._into_new(qkv.shape[0], width, _native.store, *arguments)

    def rotate_queries(
        self, queries: Array, head_dim: int, positions: Array, rotary: Rotary
    ) -> Array:
        arguments = (queries, head_dim, positions, rotary.cos, rotary.sin, _norm(rotary.query_norm))
        return self._into_new(len(queries), queries.shape[-1], _native.rotate_queries, *arguments)

    def attention(
        self, queries: Array, pages: Stored, batch: Batch, scale: float, window: int | None = None
    ) -> Array:
        layout = (batch.query_start, batch.kv_len, batch.block_table)
        arguments = (queries, pages, *layout, scale, window or 0)
        return self._into_new(queries.shape[0], queries.shape[-1], _native.attention, *arguments)

    def delta_rule(self, x: Array, slots: RecurrentSlots, batch: Batch, rule: DeltaRule) -> Array:
        state = slots.matrices, slots.inputs, batch.query_start, batch.recurrence
        weights = rule.taps, rule.decay_rate, rule.decay_bias, rule.norm_weight, rule.norm_epsilon
        arguments = x, *state, rule.sizes.key_heads, *weights
        return self._into_new(x.shape[0], rule.sizes.values, _native.delta_rule, *arguments)

    def self_attention(
        self, qkv: Array, sequences: Sequences, rows: range, how: SelfAttention
    ) -> Array:
        tables = (how.rotary.cos, how.rotary.sin) if how.rotary else (None, None)
        settings = (how.heads, how.scale, how.reach, *tables, how.bias)
        arguments = (qkv, sequences.starts, rows.start, self.weights.attention_bits, *settings)
        return self._into_new(len(rows), qkv.shape[-1] // 3, _native.self_attention, *arguments)

    def convolution(
        self, weight: Array, bias: Array, window: Window, shape: tuple[int, ...]
    ) -> Convolution:
        bias = self.from_host(bias, np.float32)
        if weight.shape[:2] == (shape[0], 1):
            taps = self.from_host(np.moveaxis(weight[:, 0], 0, 2), np.float32)
            return partial(self._convolve_depthwise, window, taps, bias)
        bands = [
            (*place, tuple(self._packer.pack(self.weights, matrix) for matrix in matrices))
            for *place, matrices in filters.bands(weight, window, shape, self.weights.name)
        ]
        return partial(self._convolve, window, bands, bias)

    def _convolve(
        self,
        window: Window,
        bands: list[tuple[Any, ...]],
        bias: Array,
        x: Array,
        activation: Activation | None = None,
        residual: Array | None = None,
        rectifies: bool = False,
    ) -> Array:
        out = _output_by_window(x, window, len(bias))
        epilogue = bias, _ACTIVATIONS[activation], residual, rectifies
        for band in bands:
            self._run(_native.convolve, x, window.down, window.across, *band, *epilogue, out)
        return out

    def _convolve_depthwise(
        self,
        window: Window,
        taps: Array,
        bias: Array,
        x: Array,
        activation: Activation | None = None,
        residual: Array | None = None,
        rectifies: bool = False,
    ) -> Array:
        out = self._channelwise(x, window, _WEIGHTED_SUM, taps, bias)
        y = out.reshape(len(out), -1, len(bias))
        addend = None if residual is None else residual.reshape(y.shape)
        if activation:
            y = self.combine(y, function=activation)
        if rectifies or addend is not None:
            y = self.combine(y, None, addend, "relu" if rectifies else None)
        return y.reshape(out.shape)

    def pool(self, x: Array, window: Window, reduce: Reduction, counts_padding: bool) -> Array:
        mean = _MEAN_WITH_PADDING if counts_padding else _MEAN
        return self._channelwise(x, window, _LARGEST if reduce == "max" else mean, None, None)

    def _channelwise(self, x: Array, window: Window, *how: Any) -> Array:
        out = _output_by_window(x, window, x.shape[3])
        self._run(_native.channelwise, x, window.down, window.across, *how, out)
        return out

    def combine(
        self,
        x: Array,
        factor: Array | None = None,
        addend: Array | None = None,
        function: Function | None = None,
        slope: float = 0,
    ) -> Array:
        out = aligned_empty(x.shape, np.float32)
        self._run(_native.combine, x, factor, addend, _ACTIVATIONS[function], slope, out)
        return out

    def logits(self, x: Array, head: PackedMatrix, cap: float | None) -> Array:
        if cap is None:
            return self.linear(x, head)
        return self.scale(self.linear(x, head, activation="tanh"), cap)

    def sample(self, logits: Array, state: SamplingState, draws: Draws) -> Samples:
        out = Samples.empty(len(logits), self)
        self._run(_native.sample, logits, _sampling(state, draws, out))
        return out

    def draw(
        self,
        x: Array,
        head: PackedMatrix,
        state: SamplingState,
        draws: Draws,
        cap: float | None = None,
    ) -> Samples:
        if head.rough is None:
            return self.sample(self.logits(x, head, cap), state, draws)
        out = Samples.empty(len(x), self)
        # Of different widths, or a recording would give both the same memory.
        whole, rough = self._output(len(x), head.outputs), self._output(len(x), head.outputs + 1)
        matrices = head.weights, head.rough, head.bias
        self._run(_native.draw, x, *matrices, cap or 0, whole, rough, _sampling(state, draws, out))
        return out

    def _output(self, rows: int, width: int) -> Array:
        if self._recording is None:
            return aligned_empty((rows, width), np.float32)
        return self._recording.output(rows, width)

    def _into_new(self, rows: int, width: int, kernel: Callable[..., None], *inputs: Any) -> Array:
        out = self._output(rows, width)
        self._run(kernel, *inputs, out)
        return out

    def _run(self, kernel: Callable[..., None], *arguments: Any) -> None:
        if self._recording is None:
            kernel(*self._on, *arguments)
        else:
            self._recording.add(partial(kernel, *self._on, *arguments))


def _output_by_window(x: Array, window: Window, channels: int) -> Array:
    return aligned_empty((len(x), *window.places(*x.shape[1:3]), channels), np.float32)


def _sampling(state: SamplingState, draws: Draws, out: Samples) -> tuple[Any, ...]:
    return (
        *(state.drawable, draws.rows, draws.positions, draws.masks),
        *(state.tokens, state.floats, state.integers, state.bias_ids, state.bias_values),
        *(out.tokens, out.logprobs, out.top_ids, out.top_logprobs),
    )


def _norm(norm: Norm | None) -> tuple[bool, Array, Array | None, float] | None:
    return None if norm is None else (norm.kind == "layer", norm.weight, norm.bias, norm.epsilon)
