"""Turns a classifier's layers into functions on a device."""

import math
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from pipit_model.checkpoint.errors import CheckpointError
from pipit_model.checkpoint.tensors import StoredTensor
from pipit_model.classifiers.checkpoint import ClassifierCheckpoint
from pipit_model.classifiers.convolution import Convolution, Geometry, convolution
from pipit_model.classifiers.layers import (
    Activation,
    BatchNorm,
    Conv,
    Flatten,
    GlobalPool,
    Layer,
    LayerNorm,
    Linear,
    Pool,
    Residual,
    Shape,
    walk,
)

Stage = Callable[[Tensor], Tensor]

# On the CPU, a batch goes in pieces of fixed sizes through a stage with a convolution of this many
# multiplications. Activations then stay in the cache, and the weights are packed for those sizes.
_HEAVY = 10_000_000
_PIECE_ITEMS = 4
_PIECE_VALUES = 1 << 21  # if a piece's activations would be larger, items go one at a time

_ACTIVATIONS: dict[str, Stage] = {
    "relu": torch.relu,
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "silu": functional.silu,
    "tanh": torch.tanh,
    "sigmoid": torch.sigmoid,
    "step": lambda x: (x > 0).to(x.dtype),
    "step_inclusive": lambda x: (x >= 0).to(x.dtype),
}


@dataclass(frozen=True)
class Classifier:
    """The first stage takes [N, *input shape] from the host, and the last gives float32 logits
    [N, outputs] on the device. No stage keeps state, but any except the first may overwrite its
    input."""

    stages: list[Stage]

    def __call__(self, x: Tensor) -> Tensor:
        for stage in self.stages:
            x = stage(x)
        return x


def load_classifier(
    checkpoint: ClassifierCheckpoint,
    device: torch.device | str = "cpu",
    dtype: torch.dtype = torch.float32,
) -> Classifier:
    device = torch.device(device)
    stages: list[Stage] = []
    shape: Shape = checkpoint.input.shape
    for group in _groups(checkpoint.layers):
        sizes = _piece_sizes(group, shape) if device.type == "cpu" else ()
        builder = _Builder(device, dtype, sizes)
        steps = builder.build(group, shape)
        if not stages:
            steps.insert(0, builder.receive)
        stage: Stage = Classifier(steps)
        if sizes:
            *_, last = group
            in_place = len(group) == 1 and isinstance(last, Residual) and not last.shortcut
            stage = partial(_in_pieces, stage, sizes, in_place)
        stages.append(stage)
        for layer in group:
            shape = layer.output_shape(shape)
    stages[-1] = Classifier([stages[-1], Tensor.float])
    return Classifier(stages)


def _groups(layers: Sequence[Layer]) -> list[list[Layer]]:
    """A stage starts at each convolution and residual block, since they take the time."""
    groups: list[list[Layer]] = []
    for layer in layers:
        if not groups or isinstance(layer, Conv | Residual):
            groups.append([])
        groups[-1].append(layer)
    return groups


def _piece_sizes(layers: Sequence[Layer], shape: Shape) -> tuple[int, ...]:
    """Largest first. None at all for a light stage, which takes any batch whole."""
    steps = [(layer, output) for _, layer, output in walk(layers, shape)]
    work = (math.prod(x.weight.shape + output[1:]) for x, output in steps if isinstance(x, Conv))
    if max(work, default=0) < _HEAVY:
        return ()
    largest = max(math.prod(shape), *(math.prod(output) for _, output in steps))
    return (_PIECE_ITEMS, 1) if largest * _PIECE_ITEMS <= _PIECE_VALUES else (1,)


def _in_pieces(stage: Stage, sizes: tuple[int, ...], in_place: bool, x: Tensor) -> Tensor:
    if len(x) in sizes:
        return stage(x)
    whole, rest = divmod(len(x), sizes[0])
    results = [stage(piece) for piece in x.split([sizes[0]] * whole + [1] * rest)]
    return x if in_place else torch.cat(results)


@dataclass(frozen=True)
class _Builder:
    device: torch.device
    dtype: torch.dtype
    batches: tuple[int, ...]

    def receive(self, x: Tensor) -> Tensor:
        x = x.to(self.device, self.dtype)
        return x.contiguous(memory_format=torch.channels_last) if x.dim() == 4 else x

    def build(self, layers: Sequence[Layer], shape: Shape) -> list[Stage]:
        """The layers as functions. A convolution takes in the batch norm and ReLU after it."""
        steps: list[Stage] = []
        waiting = deque(layers)
        while waiting:
            layer = waiting.popleft()
            if isinstance(layer, Conv):
                norm = waiting[0] if waiting and isinstance(waiting[0], BatchNorm) else None
                if norm:
                    waiting.popleft()
                if relu := bool(waiting and waiting[0] == Activation("relu")):
                    waiting.popleft()
                top, bottom, left, right = layer.padding
                if (top, left) != (bottom, right):
                    steps.append(partial(functional.pad, pad=(left, right, top, bottom)))
                steps.append(self._convolution(layer, norm, relu, shape))
            else:
                steps.append(self._step(layer, shape))
            shape = layer.output_shape(shape)
        return steps

    def _step(self, layer: Layer, shape: Shape) -> Stage:
        match layer:
            case Linear():
                weight, bias = self._place(_read(layer.weight)), self._optional(layer.bias)
                return lambda x: functional.linear(x, weight, bias)
            case BatchNorm():
                axes = (-1, *[1] * (len(shape) - 1))
                scale, shift = (self._place(part).view(axes) for part in _scale_and_shift(layer))
                return lambda x: torch.addcmul(shift, x, scale)
            case LayerNorm():
                gain, offset = self._optional(layer.weight), self._optional(layer.bias)
                return lambda x: functional.layer_norm(x, shape, gain, offset, layer.epsilon)
            case Activation():
                return _ACTIVATIONS[layer.function]
            case Pool():
                return partial(_pool, layer)
            case GlobalPool():
                reduce = torch.amax if layer.reduce == "max" else torch.mean
                return lambda x: reduce(x, (2, 3), keepdim=True)
            case Flatten():
                return lambda x: x.flatten(1)
            case Residual():
                return self._residual(layer, shape)
        raise TypeError(f"{layer} has no implementation")

    def _residual(self, block: Residual, shape: Shape) -> Stage:
        *inner, conv, norm = block.main
        assert isinstance(conv, Conv) and isinstance(norm, BatchNorm)
        main, shortcut = (Classifier(self.build(path, shape)) for path in (inner, block.shortcut))
        for layer in inner:
            shape = layer.output_shape(shape)
        last = self._convolution(conv, norm, False, shape)

        def run(x: Tensor) -> Tensor:
            total = shortcut(x)  # often x itself
            last.add_to(total, main(x))
            return total

        return run

    def _convolution(
        self, conv: Conv, norm: BatchNorm | None, relu: bool, shape: Shape
    ) -> Convolution:
        weight = _read(conv.weight)
        bias = _read(conv.bias) if conv.bias else weight.new_zeros(weight.shape[0])
        if norm:
            scale, shift = _scale_and_shift(norm)
            weight, bias = weight * scale[:, None, None, None], bias * scale + shift
        top, bottom, left, right = conv.padding
        if (top, left) != (bottom, right):  # `build` pads these beforehand
            shape, top, left = (shape[0], shape[1] + top + bottom, shape[2] + left + right), 0, 0
        geometry = Geometry(
            conv.stride, (top, left), conv.dilation, conv.groups, shape, self.batches
        )
        return convolution(self._place(weight), self._place(bias), geometry, relu)

    def _place(self, tensor: Tensor) -> Tensor:
        # A copy, so that the model does not change with the file that was mapped.
        return tensor.to(self.device, self.dtype, copy=True)

    def _optional(self, stored: StoredTensor | None) -> Tensor | None:
        return self._place(_read(stored)) if stored else None


def _read(stored: StoredTensor) -> Tensor:
    tensor = stored.read().float()
    if not tensor.sum().isfinite():
        raise CheckpointError(f"{stored.path}: `{stored.name}` holds NaN or infinity")
    return tensor


def _scale_and_shift(norm: BatchNorm) -> tuple[Tensor, Tensor]:
    """At inference a batch norm is x * scale + shift, each [channels]."""
    scale = (_read(norm.variance) + norm.epsilon).rsqrt()
    if norm.weight:
        scale = scale * _read(norm.weight)
    shift = -_read(norm.mean) * scale
    return scale, shift + _read(norm.bias) if norm.bias else shift


def _pool(pool: Pool, x: Tensor) -> Tensor:
    window = pool.kernel, pool.stride, pool.padding
    if pool.reduce == "max":
        return functional.max_pool2d(x, *window, ceil_mode=pool.round_up)
    return functional.avg_pool2d(x, *window, pool.round_up, pool.count_padding)
