"""What a classifier computes, as plain values that point at their stored tensors."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

from pipit_model.checkpoint.tensors import StoredTensor

Shape = tuple[int, ...]  # of one item: [features] or [channels, height, width]
Pair = tuple[int, int]  # down, across
Reduction = Literal["max", "mean"]

# `step` is 1 above zero, and `step_inclusive` at zero too.
ACTIVATIONS = ("relu", "gelu", "gelu_tanh", "silu", "tanh", "sigmoid", "step", "step_inclusive")


@dataclass(frozen=True)
class Layer:
    def output_shape(self, shape: Shape) -> Shape:
        return shape

    @property
    def tensors(self) -> tuple[StoredTensor, ...]:
        return tuple(value for value in vars(self).values() if isinstance(value, StoredTensor))

    @property
    def parameters(self) -> int:
        return sum(math.prod(tensor.shape) for tensor in self.tensors)


@dataclass(frozen=True)
class Linear(Layer):
    weight: StoredTensor  # [outputs, inputs]
    bias: StoredTensor | None

    def output_shape(self, shape: Shape) -> Shape:
        return self.weight.shape[:1]


@dataclass(frozen=True)
class Conv(Layer):
    weight: StoredTensor  # [outputs, inputs / groups, height, width]
    bias: StoredTensor | None
    stride: Pair
    padding: tuple[int, int, int, int]  # zeros at the top, bottom, left and right
    dilation: Pair = (1, 1)
    groups: int = 1

    def output_shape(self, shape: Shape) -> Shape:
        padded = (shape[1] + sum(self.padding[:2]), shape[2] + sum(self.padding[2:]))
        axes = zip(padded, self.weight.shape[2:], self.stride, self.dilation, strict=True)
        sizes = ((size - gap * (kernel - 1) - 1) // step + 1 for size, kernel, step, gap in axes)
        return (self.weight.shape[0], *sizes)


@dataclass(frozen=True)
class BatchNorm(Layer):
    weight: StoredTensor | None  # each is [channels]
    bias: StoredTensor | None
    mean: StoredTensor
    variance: StoredTensor
    epsilon: float

    @property
    def parameters(self) -> int:
        """The running statistics are not learned, so by custom they are not counted."""
        return super().parameters - 2 * self.mean.shape[0]


@dataclass(frozen=True)
class LayerNorm(Layer):
    weight: StoredTensor | None  # each is [features]
    bias: StoredTensor | None
    epsilon: float


@dataclass(frozen=True)
class Activation(Layer):
    function: str  # one of ACTIVATIONS


@dataclass(frozen=True)
class Pool(Layer):
    reduce: Reduction
    kernel: Pair
    stride: Pair
    padding: Pair
    round_up: bool = False  # keep a last window that hangs over the edge
    count_padding: bool = True  # whether padding counts in a mean's divisor

    def output_shape(self, shape: Shape) -> Shape:
        return (shape[0], *map(self._size, shape[1:], self.kernel, self.stride, self.padding))

    def _size(self, size: int, kernel: int, stride: int, padding: int) -> int:
        steps = (size + 2 * padding - kernel + (stride - 1) * self.round_up) // stride
        return steps if steps * stride >= size + padding else steps + 1


@dataclass(frozen=True)
class GlobalPool(Layer):
    reduce: Reduction

    def output_shape(self, shape: Shape) -> Shape:
        return (shape[0], 1, 1)


@dataclass(frozen=True)
class Flatten(Layer):
    def output_shape(self, shape: Shape) -> Shape:
        return (math.prod(shape),)


@dataclass(frozen=True)
class Residual(Layer):
    """relu(main(x) + shortcut(x)). `main` ends in a convolution and its batch norm."""

    main: tuple[Layer, ...]
    shortcut: tuple[Layer, ...]

    def output_shape(self, shape: Shape) -> Shape:
        for layer in self.main:
            shape = layer.output_shape(shape)
        return shape

    @property
    def tensors(self) -> tuple[StoredTensor, ...]:
        return tuple(tensor for layer in self.main + self.shortcut for tensor in layer.tensors)

    @property
    def parameters(self) -> int:
        return sum(layer.parameters for layer in self.main + self.shortcut)


def walk(
    layers: Sequence[Layer], shape: Shape, prefix: str = "layers"
) -> Iterator[tuple[str, Layer, Shape]]:
    """Each layer's name, itself and the shape that it gives, with residual blocks opened up."""
    for number, layer in enumerate(layers):
        name = f"{prefix}.{number}"
        if isinstance(layer, Residual):
            yield from walk(layer.main, shape, f"{name}.main")
            yield from walk(layer.shortcut, shape, f"{name}.shortcut")
        else:
            yield name, layer, layer.output_shape(shape)
        shape = layer.output_shape(shape)
