"""Turns a classifier's layers into calls of the kernels."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple, cast, get_args

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from pipit_model.checkpoint.errors import CheckpointError
from pipit_model.checkpoint.tensors import StoredTensor
from pipit_model.checkpoint.weights import copy_to
from pipit_model.classifiers import layers as kinds
from pipit_model.classifiers.layers import INPUT, Description, Layer, Shape, find_shapes
from pipit_model.kernels import definitions
from pipit_model.kernels.interface import Kernels, Norm
from pipit_model.kernels.picture_windows import Axis, Window
from pipit_model.kernels.selection import choose_kernels
from pipit_model.kernels.stages import Stages, finished

_FUSED = get_args(definitions.Activation)
# On the CPU, layers with results this large run on one picture at a time, to stay in the cache.
_LARGE = 1 << 18


class _Step(NamedTuple):
    run: Callable[..., Tensor]
    sources: tuple[int, ...]


class ClassifierNetwork:
    """Between its steps, pictures are [N, height, width, channels]."""

    def __init__(self, model: Description, kernels: Kernels[Any] | None = None) -> None:
        """By default on the CPU, in float32."""
        kernels = kernels or choose_kernels(torch.device("cpu"), "float32", torch.get_num_threads())
        self._device, shapes = kernels.device, find_shapes(model.layers, model.input.shape)
        self._steps = _Builder(model.layers, shapes, kernels).steps  # by the number of their result
        self._last_reader = {x: at for at, step in self._steps.items() for x in step.sources}
        large = [number for number in self._steps if math.prod(shapes[number]) >= _LARGE]
        last_large = max(large, default=INPUT) if kernels.device.type == "cpu" else INPUT
        self._alone = [number for number in self._steps if number <= last_large]
        self._together = [number for number in self._steps if number > last_large]

    def weigh(self, items: NDArray[np.float32]) -> range:
        return range(len(items) + 1)

    def run(self, parts: list[NDArray[np.float32]]) -> Stages[Tensor]:
        """From parts [n, *input shape] to float32 logits [N, outputs], with pauses."""
        x = _joined([part.transpose(0, 2, 3, 1) if part.ndim == 4 else part for part in parts])
        pieces = [{INPUT: piece} for piece in (x.split(1) if self._alone else [x.to(self._device)])]
        for results in pieces:
            yield from self._advance(results, self._alone)
        if len(pieces) > 1:
            results = {at: _joined([piece[at].numpy() for piece in pieces]) for at in results}
        del pieces
        yield from self._advance(results, self._together)
        return results[max(results)].float()

    def _advance(self, results: dict[int, Tensor], numbers: list[int]) -> Stages[None]:
        for number in numbers:
            run, sources = self._steps[number]
            results[number] = run(*(results[source] for source in sources))
            for source in set(sources):
                if self._last_reader[source] == number:
                    del results[source]
            if results[number].dim() == 4:
                yield

    def __call__(self, x: Tensor) -> Tensor:
        return finished(self.run([x.numpy()]))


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
            if isinstance(layer, kinds.Conv | kinds.Linear):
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
        return isinstance(layer, kinds.Add) and len({self._shapes[x] for x in layer.inputs}) == 1

    def _product(self, layer: kinds.Conv | kinds.Linear, sources: tuple[int, ...]) -> _Step:
        weight, kernels = _read(layer.weight), self._kernels
        bias = _read(layer.bias) if layer.bias else weight.new_zeros(len(weight))
        if norm := self._take_next(lambda x: isinstance(x, kinds.BatchNorm)):
            scale, shift = _scale_and_shift(norm)
            weight, bias = (weight.movedim(0, -1) * scale).movedim(-1, 0), bias * scale + shift
        activation = self._take_activation(*_FUSED)
        if isinstance(layer, kinds.Linear):
            packed = kernels.pack(weight, bias)
            return _Step(partial(kernels.linear, layer=packed, activation=activation), sources)
        convolve = kernels.convolution(weight, bias, layer.window, self._shapes[sources[0]])
        product = self._at
        if not (total := self._take_next(self._is_plain_sum)):
            return _Step(lambda x: convolve(x, activation), sources)
        [other] = {*total.inputs} - {product}
        rectifies = bool(self._take_activation("relu"))
        return _Step(lambda x, y: convolve(x, activation, y, rectifies), (*sources, other))

    def _function(self, layer: Layer, shape: Shape) -> Callable[..., Tensor]:
        kernels = self._kernels
        match layer:
            case kinds.BatchNorm():
                scale, shift = map(self._place, _scale_and_shift(layer))
                return partial(self._combine, factor=scale, addend=shift)
            case kinds.LayerNorm():
                gain, offset = self._gain_and_offset(layer, shape[0])
                return partial(kernels.norm, norm=Norm("layer", gain, offset, layer.epsilon))
            case kinds.GroupNorm():
                return self._group_norm(layer, shape)
            case kinds.Activation():
                return partial(self._combine, function=layer.function, slope=layer.slope)
            case kinds.WindowPool():
                return lambda x: kernels.pool(x, layer.window, layer.reduce, layer.count_padding)
            case kinds.GlobalPool():
                whole = Window(Axis(shape[1]), Axis(shape[2]))
                return lambda x: kernels.pool(x, whole, layer.reduce, False)
            case kinds.Flatten():
                return lambda x: x.movedim(-1, 1).flatten(1).contiguous()
            case kinds.Unflatten():
                return lambda x: x[:, None, None]
            case kinds.Add():
                return lambda x, y: self._combine(x, addend=y)
            case kinds.Multiply():
                return self._combine
            case kinds.Concatenate():
                return lambda *parts: torch.cat(parts, -1)
        raise TypeError(f"{layer} has no implementation")

    def _combine(
        self, x: Tensor, factor: Tensor | None = None, addend: Tensor | None = None, **how: Any
    ) -> Tensor:
        factor, addend = (None if y is None else _by_place(y) for y in (factor, addend))
        return self._kernels.combine(_by_place(x), factor, addend, **how).view(x.shape)

    def _group_norm(self, layer: kinds.GroupNorm, shape: Shape) -> Callable[[Tensor], Tensor]:
        size = math.prod(shape) // layer.groups
        plain = Norm("layer", self._place(torch.ones(size)), None, layer.epsilon)
        gain, offset = self._gain_and_offset(layer, shape[0])

        def run(x: Tensor) -> Tensor:
            grouped = _by_place(x).unflatten(2, (layer.groups, -1)).transpose(1, 2).contiguous()
            normed = self._kernels.norm(grouped.view(-1, size), plain).view(grouped.shape)
            return self._combine(normed.transpose(1, 2).contiguous().view(x.shape), gain, offset)

        return run

    def _gain_and_offset(
        self, layer: kinds.LayerNorm | kinds.GroupNorm, width: int
    ) -> tuple[Tensor, Tensor | None]:
        gain = self._place(_read(layer.weight) if layer.weight else torch.ones(width))
        return gain, self._place(_read(layer.bias)) if layer.bias else None


def _joined(parts: list[NDArray[np.float32]]) -> Tensor:
    """In numpy, since torch would wake its own threads, which then spin beside ours."""
    out = np.empty((sum(map(len, parts)), *parts[0].shape[1:]), np.float32)
    return torch.from_numpy(np.concatenate(parts, out=out))


def _by_place(x: Tensor) -> Tensor:
    """Pictures, rows, or one value for each channel, as [N, places, channels]."""
    return x.view(x.shape[0] if x.dim() > 1 else 1, -1, x.shape[-1])


def _read(stored: StoredTensor) -> Tensor:
    tensor = stored.read().float()
    if not tensor.sum().isfinite():
        raise CheckpointError(f"{stored.path}: `{stored.name}` holds NaN or infinity")
    return tensor


def _scale_and_shift(norm: kinds.BatchNorm) -> tuple[Tensor, Tensor]:
    """At inference a batch norm is x * scale + shift, each [channels]."""
    scale = (_read(norm.variance) + norm.epsilon).rsqrt()
    if norm.weight:
        scale = scale * _read(norm.weight)
    shift = -_read(norm.mean) * scale
    return scale, shift + _read(norm.bias) if norm.bias else shift
