"""Gemma 4's per-layer embeddings: a third branch of each block, which looks the token up again.

A token's input to a layer is the sum, over √2, of its row in that layer's table and a projection
of its ordinary embedding. The residual stream gates that input, and the result joins the stream.
"""

from dataclasses import replace
from typing import Any

from pipit_model.checkpoint.parts import Part
from pipit_model.decoders.blocks import Loader
from pipit_model.decoders.layout import LayerInputLayout
from pipit_model.kernels.arrays import Array
from pipit_model.kernels.batch import Adapters
from pipit_model.kernels.definitions import Activation

_HALF_ROOT = 0.5**0.5


class LayerInput:
    def __init__(
        self,
        layout: LayerInputLayout,
        norm: Part,
        activation: Activation,
        tokens: Any,
        load: Loader,
    ) -> None:
        """`tokens` is the decoder's packed table of embeddings."""
        self._kernels, self._activation, self._tokens = load.kernels, activation, tokens
        self._table, self._table_scale = load.matrix(layout.table), layout.table.shape[1] ** 0.5
        self._from_embedding, plain = load.matrix(layout.from_embedding), load.norm(norm)
        self._norm = replace(plain, weight=plain.weight * _HALF_ROOT)
        self._gate, self._out = load.matrix(layout.gate), load.matrix(layout.out)
        self._out_norm = load.norm(layout.out_norm)
        self._stream_scale = float(layout.stream_scale.read()[0].item())

    def __call__(self, x: Array, token_ids: Array, adapters: Adapters | None) -> Array:
        """[T, width] -> [T, width]: stream_scale * (x + branch)."""
        kernels, scale = self._kernels, self._stream_scale
        activation, inputs = self._activation, self._inputs(token_ids)
        y = kernels.linear(x, self._gate, activation=activation, factor=inputs, adapters=adapters)
        stream = kernels.scale(x, scale)
        branch = kernels.norm(kernels.linear(y, self._out, adapters=adapters), self._out_norm)
        return kernels.scale(branch, scale, stream)

    def _inputs(self, token_ids: Array) -> Array:
        """Each layer computes only its share, so the last ones can skip the unsampled tokens."""
        kernels = self._kernels
        # The model multiplies the embedding by √width and divides its projection by as much.
        projected = kernels.linear(kernels.embed(self._tokens, token_ids), self._from_embedding)
        normed, rows = kernels.norm(projected, self._norm), kernels.embed(self._table, token_ids)
        return kernels.scale(rows, self._table_scale * _HALF_ROOT, normed)
