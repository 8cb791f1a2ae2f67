"""The mixers and feed-forwards of spec.py, with their weights on a device."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from pipit_model.checkpoint.parts import Part
from pipit_model.checkpoint.weights import copy_to, load_norm, rotary_tables
from pipit_model.decoders.layout import (
    AttentionLayout,
    BlockLayout,
    DeltaNetLayout,
    ExpertsLayout,
    FeedForwardLayout,
)
from pipit_model.decoders.spec import Attention, BlockSpec, DecoderSpec, FeedForward
from pipit_model.kernels.arrays import Array
from pipit_model.kernels.batch import Adapters, Batch
from pipit_model.kernels.definitions import DeltaNet, Experts
from pipit_model.kernels.formats import Role
from pipit_model.kernels.interface import Kernels, Mixture, Norm, Pages, Rotary
from pipit_model.kernels.recurrence import DeltaRule, RecurrentSlots
from pipit_model.weight_cache.matrices import Packing

State = Pages | RecurrentSlots  # what a mixer keeps for all the sequences


class Loader:
    """Puts a decoder's parts on the device, and remembers the matrices for adapters to change."""

    def __init__(
        self, spec: DecoderSpec, roles: dict[Part, Role], kernels: Kernels[Any], packing: Packing
    ) -> None:
        self.kernels, self.spec, self._roles, self._packing = kernels, spec, roles, packing
        self.matrices: list[tuple[Part, Any]] = []
        self.rotary_tables = {
            rotation: rotary_tables(kernels, rotation, spec.context_length, spec.short_length)
            for rotation in {mixer.rotation for mixer in spec.attentions}
            if rotation
        }

    def matrix(self, part: Part) -> Any:
        self.matrices.append((part, packed := self.fixed_matrix(part)))
        return packed

    def fixed_matrix(self, part: Part) -> Any:
        """One that no adapter changes while it is served."""
        return self._packing(lambda: self.kernels.pack(*part.read(), self._roles[part]))

    def norm(self, part: Part) -> Norm:
        spec = self.spec
        return load_norm(self.kernels, part, spec.norm, spec.norm_epsilon, spec.norm_offset)

    def weightless_norm(self, width: int) -> Norm:
        ones = copy_to(self.kernels, np.ones(width))
        return Norm("rms", ones, None, self.spec.norm_epsilon)

    def optional_norm(self, part: Part | None) -> Norm | None:
        return self.norm(part) if part else None


class LoadedAttention:
    def __init__(self, spec: Attention, layout: AttentionLayout, load: Loader) -> None:
        self._spec, self._kernels = spec, load.kernels
        self._qkv, self._rotary = load.matrix(layout.qkv), None
        self._gate = load.matrix(layout.gate) if layout.gate else None
        if spec.rotation:
            self._rotary = Rotary(
                *load.rotary_tables[spec.rotation],
                load.optional_norm(layout.query_norm),
                load.optional_norm(layout.key_norm),
                load.weightless_norm(spec.head_dim) if spec.normalises_values else None,
            )

    def __call__(self, x: Array, batch: Batch, pages: Pages) -> Array:
        """[T, width] -> [T, heads * head_dim]. The block applies the output matrix."""
        kernels, spec, rotary = self._kernels, self._spec, self._rotary
        qkv = kernels.linear(x, self._qkv, adapters=batch.adapters)
        if spec.window and batch.windowed:
            batch = batch.windowed
        if spec.reads_layer is None:
            queries = kernels.rotate_and_store(qkv, pages, batch, rotary)
        else:
            assert rotary
            queries = kernels.rotate_queries(qkv, spec.head_dim, batch.positions, rotary)
        mixed = kernels.attention(queries, pages, batch, spec.scale, spec.window)
        if self._gate is None:
            return mixed
        return kernels.linear(
            x, self._gate, activation="sigmoid", factor=mixed, adapters=batch.adapters
        )


class LoadedDeltaNet:
    def __init__(self, spec: DeltaNet, layout: DeltaNetLayout, load: Loader) -> None:
        self._kernels, self._projection = load.kernels, load.matrix(layout.projection)
        weights = (
            layout.convolution.read()[0][:, 0].T,
            # In float64, since float32's `exp` differs between processors.
            np.exp(layout.log_decay_rate.read()[0].astype(np.float64)),
            layout.decay_bias.read()[0],
            layout.norm.read()[0],
        )
        taps, rate, bias, norm = (copy_to(load.kernels, weight) for weight in weights)
        self._rule = DeltaRule(spec, taps, rate, bias, norm, load.spec.norm_epsilon)

    def __call__(self, x: Array, batch: Batch, slots: RecurrentSlots) -> Array:
        """[T, width] -> [T, value_heads * value_dim]. The block applies the output matrix."""
        projected = self._kernels.linear(x, self._projection, adapters=batch.adapters)
        return self._kernels.delta_rule(projected, slots, batch, self._rule)


# What loads each kind of mixer in a spec.
_MIXERS: dict[type, Callable[[Any, Any, Loader], Callable[[Array, Batch, Any], Array]]] = {
    Attention: LoadedAttention,
    DeltaNet: LoadedDeltaNet,
}


class LoadedFeedForward:
    def __init__(self, spec: FeedForward, layout: FeedForwardLayout, load: Loader) -> None:
        self._activation, self._kernels = spec.activation, load.kernels
        self._gate = load.matrix(layout.gate) if layout.gate else None
        self._up, self._down = load.matrix(layout.up), load.matrix(layout.down)

    def __call__(self, x: Array, adapters: Adapters | None, residual: Array | None) -> Array:
        """[T, width] -> [T, width], added to the residual if there is one."""
        linear = self._kernels.linear
        wide = linear(x, self._up, activation=self._activation, gate=self._gate, adapters=adapters)
        return linear(wide, self._down, residual=residual, adapters=adapters)


class LoadedExperts:
    def __init__(self, spec: Experts, layout: ExpertsLayout, load: Loader) -> None:
        self._kernels, pack = load.kernels, load.fixed_matrix
        matrices = tuple((pack(expert.gate_up), pack(expert.down)) for expert in layout.experts)
        self._mixture = Mixture(spec, copy_to(load.kernels, layout.router.read()[0]), matrices)

    def __call__(self, x: Array, adapters: Adapters | None, residual: Array | None) -> Array:
        """An adapter that changes an expert or the router has been merged into them."""
        return self._kernels.mix_experts(x, self._mixture, residual)


_FEED_FORWARDS: dict[type, Callable[[Any, Any, Loader], Callable[..., Array]]] = {
    FeedForward: LoadedFeedForward,
    Experts: LoadedExperts,
}


class Block:
    def __init__(self, spec: BlockSpec, layout: BlockLayout, load: Loader) -> None:
        self._spec, self._kernels = spec, load.kernels
        self._mixer = _MIXERS[type(spec.mixer)](spec.mixer, layout.mixer, load)
        self._mixer_out = load.matrix(layout.mixer.out)
        ffn = spec.feed_forward
        self._feed_forward = _FEED_FORWARDS[type(ffn)](ffn, layout.feed_forward, load)
        self._mixer_norm, self._ffn_norm = load.norm(layout.mixer_norm), load.norm(layout.ffn_norm)
        self._mixer_out_norm = load.optional_norm(layout.mixer_out_norm)
        self._ffn_out_norm = load.optional_norm(layout.ffn_out_norm)

    def __call__(self, x: Array, batch: Batch, state: State, is_last: bool) -> Array:
        """[T, width] -> [T, width]. The last block with state keeps only `batch.sample_at`."""
        kernels, adapters = self._kernels, batch.adapters
        mixed = self._mixer(kernels.norm(x, self._mixer_norm), batch, state)
        if is_last and len(batch.sample_at) != len(x):
            # Every layer has stored its state, so nothing reads the other tokens from here on.
            x, mixed = (kernels.take_rows(rows, batch.sample_at) for rows in (x, mixed))
            adapters = adapters and replace(adapters, by_row=adapters.by_row[batch.sample_at])
        project = partial(kernels.linear, mixed, self._mixer_out, adapters=adapters)
        stream = self._add(x, project, self._mixer_out_norm)
        normed = kernels.norm(x if self._spec.is_parallel else stream, self._ffn_norm)
        return self._add(stream, partial(self._feed_forward, normed, adapters), self._ffn_out_norm)

    def _add(self, stream: Array, branch: Callable[..., Array], norm: Norm | None) -> Array:
        """stream + branch_scale * norm(branch()), in the branch's last product where it can be."""
        kernels, scale = self._kernels, self._spec.branch_scale
        if norm is None and scale == 1:
            return branch(residual=stream)
        y = branch(residual=None)
        return kernels.scale(kernels.norm(y, norm) if norm else y, scale, stream)
