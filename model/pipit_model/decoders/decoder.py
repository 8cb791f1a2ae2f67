"""The forward pass of a pre-norm transformer decoder."""

from collections import Counter
from typing import Generic

from pipit_model.checkpoint.lora_pairs import LowRankPairs
from pipit_model.checkpoint.weights import with_progress
from pipit_model.decoders.blocks import Block, Loader, State
from pipit_model.decoders.layer_inputs import LayerInput
from pipit_model.decoders.layout import DecoderLayout
from pipit_model.decoders.roles import find_roles
from pipit_model.decoders.spec import DecoderSpec
from pipit_model.kernels.arrays import Array
from pipit_model.kernels.batch import Batch
from pipit_model.kernels.definitions import DeltaNet
from pipit_model.kernels.interface import Kernels, Packed
from pipit_model.kernels.sampling_state import Draws, Samples, SamplingState
from pipit_model.weight_cache.matrices import Packing, pack_now


class Decoder(Generic[Packed]):
    def __init__(
        self,
        spec: DecoderSpec,
        layout: DecoderLayout,
        kernels: Kernels[Packed],
        *,
        generates: bool = True,
        packing: Packing = pack_now,
    ) -> None:
        self.spec, self.kernels = spec, kernels
        self.adapters: set[int] = set()
        roles = find_roles(spec, layout, generates=generates)
        load = Loader(spec, roles, kernels, packing)
        self._tokens = load.matrix(layout.tokens)
        self._positions = load.matrix(layout.positions) if layout.positions else None
        self._blocks: list[tuple[Block, LayerInput | None]] = []
        for layer, parts in zip(with_progress(spec.layers), layout.blocks, strict=True):
            layer_input = None
            if parts.layer_input and (norm := layout.layer_input_norm):
                activation = layer.feed_forward.activation
                layer_input = LayerInput(parts.layer_input, norm, activation, self._tokens, load)
            self._blocks.append((Block(layer, parts, load), layer_input))
        self._last_with_state = len(spec.layers) - len(spec.shared_layers) - 1
        self._final_norm = load.norm(layout.final_norm)
        self._head = load.matrix(layout.head) if layout.head else self._tokens
        self._matrices = load.matrices

    def add_adapter(self, number: int, pairs: LowRankPairs) -> None:
        """Safe while another thread runs steps that do not name this number."""
        try:
            for part, matrix in self._matrices:
                self.kernels.adapt(matrix, number, pairs.change_to(part))
        except BaseException:
            self.remove_adapter(number)
            raise
        self.adapters.add(number)

    def remove_adapter(self, number: int) -> None:
        self.adapters.discard(number)
        for _, matrix in self._matrices:
            self.kernels.adapt(matrix, number, None)

    def new_cache(self, pages: int, window_pages: int | None = None, slots: int = 0) -> list[State]:
        """Each layer's state. With `window_pages`, every batch must have its `windowed` form."""
        # Layers share an allocation if they share a pool of pages and their heads have one shape.
        shapes = [
            (window_pages if mixer.window else None, mixer.kv_heads, mixer.head_dim)
            for mixer in self.spec.attentions
        ]
        by_shape = {
            shape: iter(self.kernels.new_cache(layers, shape[0] or pages, *shape[1:]))
            for shape, layers in Counter(shapes).items()
        }
        cache: list[State] = []
        paged = (next(by_shape[shape]) for shape in shapes)
        for mixer in (layer.mixer for layer in self.spec.layers):
            if isinstance(mixer, DeltaNet):
                cache.append(self.kernels.new_slots(slots, mixer))
            elif mixer.reads_layer is None:
                cache.append(next(paged))
            else:
                cache.append(cache[mixer.reads_layer])
        return cache

    def forward(self, token_ids: Array, batch: Batch, cache: list[State]) -> Array:
        """Feeds token_ids [T] into the cache. Gives the hidden states [S, width] at sample_at."""
        kernels = self.kernels
        x = self._scaled(kernels.embed(self._tokens, token_ids), self.spec.embedding_scale)
        if self._positions is not None:
            x = kernels.embed(self._positions, batch.positions, residual=x)  # [T, width]
        for number, ((block, layer_input), state) in enumerate(
            zip(self._blocks, cache, strict=True)
        ):
            x = block(x, batch, state, is_last=number == self._last_with_state)
            if not len(x):  # the middle of a prompt, once its state is stored
                break
            if len(x) != len(token_ids) and (layer_input or self.spec.shared_layers):
                token_ids, batch = token_ids[batch.sample_at], batch.sampled_only(kernels)
            if layer_input:
                x = layer_input(x, token_ids, batch.adapters)
        return x

    def logits(self, states: Array) -> Array:
        """[S, width] -> [S, vocab]"""
        return self.kernels.logits(self._head_inputs(states), self._head, self.spec.logit_cap)

    def draw(self, states: Array, state: SamplingState, draws: Draws) -> Samples:
        """Samples a token for each of states [S, width]. The caller bounds S, and so the logits."""
        x, cap = self._head_inputs(states), self.spec.logit_cap
        return self.kernels.draw(x, self._head, state, draws, cap)

    def _head_inputs(self, states: Array) -> Array:
        return self._scaled(self.normed(states), self.spec.logit_scale / (self.spec.logit_cap or 1))

    def normed(self, states: Array) -> Array:
        return self.kernels.norm(states, self._final_norm)

    def _scaled(self, x: Array, factor: float) -> Array:
        return x if factor == 1 else self.kernels.scale(x, factor)
