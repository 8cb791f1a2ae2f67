"""Turns a classifier's layers into calls of the kernels."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple, cast, get_args

import numpy as np
from numpy.typing import NDArray

from pipit_model.checkpoint.errors import CheckpointError
from pipit_model.checkpoint.tensors import StoredTensor
from pipit_model.checkpoint.weights import copy_to
from pipit_model.classifiers import layers as kinds
from pipit_model.classifiers.layers import INPUT, Description, Layer, Shape, find_shapes
from pipit_model.kernels import definitions
from pipit_model.kernels.arrays import Array, HostArray
from pipit_model.kernels.interface import Kernels, Norm
from pipit_model.kernels.picture_windows import Axis, Window
from pipit_model.kernels.stages import Stages, finished

_FUSED = get_args(definitions.Activation)
# On the CPU, layers with results this large run on one picture at a time, to stay in the cache.
_LARGE = 1 << 18


class _Step(NamedTuple):
    run: Callable[..., Array]
    sources: tuple[int, ...]


class ClassifierNetwork:
    """Between its steps, pictures are [N, height, width, channels]."""

    def __init__(self, model: Description, kernels: Kernels[Any]) -> None:
        self._kernels, shapes = kernels, find_shapes(model.layers, model.input.shape)
        self._steps = _Builder(model.layers, shapes, kernels).steps  # by the number of their result
        self._last_reader = {x: at for at, step in self._steps.items() for x in step.sources}
        large = [number for number in self._steps if math.prod(shapes[number]) >= _LARGE]
        last_large = max(large, default=INPUT) if kernels.device.type == "cpu" else INPUT
        self._alone = [number for number in self._steps if number <= last_large]
        self._together = [number for number in self._steps if number > last_large]

    def weigh(self, items: NDArray[np.float32]) -> range:
        return range(len(items) + 1)

    def run(self, parts: list[NDArray[np.float32]]) -> Stages[NDArray[np.float32]]:
        """From parts [n, *input shape] to logits [N, outputs], with pauses."""
        kernels, items = self._kernels, parts[0] if len(parts) == 1 else np.concatenate(parts)
        if items.ndim == 4:
            items = items.transpose(0, 2, 3, 1)
        groups = np.split(items, len(items)) if self._alone else [items]
        pieces = [{INPUT: kernels.from_host(group, np.float32)} for group in groups]
        for results in pieces:
            yield from self._advance(results, self._alone)
        if len(pieces) > 1:
            results = {at: kernels.concatenate([piece[at] for piece in pieces]) for at in results}
        del pieces
        yield from self._advance(results, self._together)
        return kernels.to_host(kernels.astype(results[max(results)], np.float32))

    def _advance(self, results: dict[int, Array], numbers: list[int]) -> Stages[None]:
        for number in numbers:
            run, sources = self._steps[number]
            results[number] = run(*(results[source] for source in sources))
            for source in set(sources):
                if self._last_reader[source] == number:
                    del results[source]
            if results[number].ndim == 4:
                yield

    def __call__(self, items: NDArray[np.float32]) -> NDArray[np.float32]:
        return finished(self.run([items]))


class _Builder:
    """Fuses a batch norm, an activation and a sum into the matrix product before them."""

    def __init__(
        self, layers: Sequence[Layer], shapes: dict[int, Shape], kernels: Kernels[Any]
    ) -> None:
        self._layers, self._shapes, self._kernels = layers, shapes, kernels
        self._readers = Counter(x for at, layer in enumerate(layers) for x in layer.sources(at))
        self._place = partial(copy_to, kernels)
        self.steps: dict[int, _Step] = {}
        self._at = 0  # the last layer of the step that is being built
        while self._at < len(layers):
            layer = layers[self._at]
            sources = layer.sources(self._at)
            if isinstance(layer, kinds.Product):
                step = self._product(layer, sources)
            else:
                step = _Step(self._function(layer, self._shapes[sources[0]]), sources)
            self.steps[self._at] = step
            self._at += 1

    def _take_next(self, suits: Callable[[Any], bool]) -> Any:
        """The next layer, if it suits and is the only reader of the last."""
        following = self._at + 1
        if following == len(self._layers) or self._readers[self._at] != 1:
            return None
        layer = self._layers[following]
        if self._at not in layer.sources(following) or not suits(layer):
            return None
        self._at = following
        return layer

    def _take_activation(self, *among: str) -> definitions.Activation | None:
        layer = self._take_next(lambda x: isinstance(x, kinds.Activation) and x.function in among)
        return cast(definitions.Activation, layer.function) if layer else None

    def _is_plain_sum(self, layer: Layer) -> bool:
        return layer.type == "add" and len({self._shapes[x] for x in layer.inputs}) == 1

    def _product(self, layer: kinds.Product, sources: tuple[int, ...]) -> _Step:
        weight, kernels = _read(layer.weight), self._kernels
        bias = _read(layer.bias) if layer.bias else np.zeros(len(weight), np.float32)
        if norm := self._take_next(lambda x: isinstance(x, kinds.BatchNorm)):
            scale, shift = _scale_and_shift(norm)
            weight, bias = (weight.T * scale).T, bias * scale + shift
        activation = self._take_activation(*_FUSED)
        if layer.window is None:
            packed = kernels.pack(weight, bias)
            return _Step(partial(kernels.linear, layer=packed, activation=activation), sources)
        convolve = kernels.convolution(weight, bias, layer.window, self._shapes[sources[0]])
        product = self._at
        if not (total := self._take_next(self._is_plain_sum)):
            return _Step(lambda x: convolve(x, activation), sources)
        [other] = {*total.inputs} - {product}
        rectifies = bool(self._take_activation("relu"))
        return _Step(lambda x, y: convolve(x, activation, y, rectifies), (*sources, other))

    def _function(self, layer: Layer, shape: Shape) -> Callable[..., Array]:
        kernels = self._kernels
        match layer:
            case kinds.BatchNorm():
                scale, shift = map(self._place, _scale_and_shift(layer))
                return partial(self._combine, factor=scale, addend=shift)
            case kinds.GroupNorm():
                return self._group_norm(layer, shape)
            case kinds.Activation():
                return partial(self._combine, function=layer.function, slope=layer.slope)
            case kinds.Pool():
                window = layer.window or Window(Axis(shape[1]), Axis(shape[2]))
                return lambda x: kernels.pool(x, window, layer.reduce, layer.count_padding)
            case Layer("flatten"):
                return lambda x: kernels.contiguous(_by_place(x).swapaxes(1, 2)).reshape(len(x), -1)
            case Layer("unflatten"):
                return lambda x: x[:, None, None]
            case Layer("add"):
                return lambda x, y: self._combine(x, addend=y)
            case Layer("multiply"):
                return self._combine
            case Layer("concatenate"):
                return lambda *parts: kernels.concatenate(parts, -1)
        raise TypeError(f"{layer} has no implementation")

    def _combine(
        self, x: Array, factor: Array | None = None, addend: Array | None = None, **how: Any
    ) -> Array:
        factor, addend = (None if y is None else _by_place(y) for y in (factor, addend))
        return self._kernels.combine(_by_place(x), factor, addend, **how).reshape(x.shape)

    def _group_norm(self, layer: kinds.GroupNorm, shape: Shape) -> Callable[[Array], Array]:
        kernels, size = self._kernels, math.prod(shape) // layer.groups
        gain = self._place(_read(layer.weight) if layer.weight else np.ones(shape[0]))
        offset = self._place(_read(layer.bias)) if layer.bias else None
        if layer.type == "layer_norm":
            return partial(kernels.norm, norm=Norm("layer", gain, offset, layer.epsilon))
        plain = Norm("layer", self._place(np.ones(size)), None, layer.epsilon)

        def run(x: Array) -> Array:
            by_place = x.reshape(len(x), -1, layer.groups, shape[0] // layer.groups)
            by_group = kernels.contiguous(by_place.swapaxes(1, 2))  # [N, groups, places, channels]
            normed = kernels.norm(by_group.reshape(-1, size), plain).reshape(by_group.shape)
            restored = kernels.contiguous(normed.swapaxes(1, 2)).reshape(x.shape)
            return self._combine(restored, gain, offset)

        return run


def _by_place(x: Array) -> Array:
    """Pictures, rows, or one value for each channel, as [N, places, channels]."""
    return x.reshape(x.shape[0] if x.ndim > 1 else 1, -1, x.shape[-1])


def _read(stored: StoredTensor) -> HostArray:
    values = stored.read().astype(np.float32, copy=False)
    if not np.isfinite(values).all():
        raise CheckpointError(f"{stored.path}: `{stored.name}` holds NaN or infinity")
    return values


def _scale_and_shift(norm: kinds.BatchNorm) -> tuple[HostArray, HostArray]:
    """At inference a batch norm is x * scale + shift, each [channels]."""
    scale = 1 / np.sqrt(_read(norm.variance) + norm.epsilon)
    if norm.weight:
        scale = scale * _read(norm.weight)
    shift = -_read(norm.mean) * scale
    return scale, shift + _read(norm.bias) if norm.bias else shift
