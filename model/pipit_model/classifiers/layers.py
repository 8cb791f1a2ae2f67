"""What a classifier computes, as plain values that point at their stored tensors."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

from pipit_model.checkpoint.tensors import StoredTensor
from pipit_model.classifiers.table_input import TableInput
from pipit_model.inputs.pictures import ImageInput
from pipit_model.kernels.picture_windows import Function, Reduction, Window

Shape = tuple[int, ...]  # of one item: [features] or [channels, height, width]

INPUT = -1  # stands for the network's input among a layer's `inputs`


@dataclass(frozen=True)
class Layer:
    # The numbers of the layers whose results it takes. None at all stands for the one before it.
    inputs: tuple[int, ...] = field(default=(), kw_only=True)

    def sources(self, number: int) -> tuple[int, ...]:
        return self.inputs or (number - 1,)

    def output_shape(self, shape: Shape, *others: Shape) -> Shape:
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

    def output_shape(self, shape: Shape, *others: Shape) -> Shape:
        return self.weight.shape[:1]


@dataclass(frozen=True)
class Conv(Layer):
    weight: StoredTensor  # [outputs, inputs / groups, height, width]
    bias: StoredTensor | None
    window: Window

    def output_shape(self, shape: Shape, *others: Shape) -> Shape:
        return (self.weight.shape[0], *self.window.places(*shape[1:]))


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
class GroupNorm(Layer):
    weight: StoredTensor | None  # each is [channels]
    bias: StoredTensor | None
    epsilon: float
    groups: int


@dataclass(frozen=True)
class Activation(Layer):
    function: Function
    slope: float = 0  # of a leaky ReLU


@dataclass(frozen=True)
class WindowPool(Layer):
    reduce: Reduction
    window: Window
    count_padding: bool = True  # whether padding counts in a mean's divisor

    def output_shape(self, shape: Shape, *others: Shape) -> Shape:
        return (shape[0], *self.window.places(*shape[1:]))


@dataclass(frozen=True)
class GlobalPool(Layer):
    reduce: Reduction

    def output_shape(self, shape: Shape, *others: Shape) -> Shape:
        return (shape[0], 1, 1)


@dataclass(frozen=True)
class Flatten(Layer):
    def output_shape(self, shape: Shape, *others: Shape) -> Shape:
        return (math.prod(shape),)


@dataclass(frozen=True)
class Unflatten(Layer):
    def output_shape(self, shape: Shape, *others: Shape) -> Shape:
        return (*shape, 1, 1)


@dataclass(frozen=True)
class Add(Layer):
    """The second input has the first's shape, or is one pixel of it."""


@dataclass(frozen=True)
class Multiply(Layer):
    """Its inputs have the same shapes as those of an Add."""


@dataclass(frozen=True)
class Concatenate(Layer):
    def output_shape(self, shape: Shape, *others: Shape) -> Shape:
        return (shape[0] + sum(other[0] for other in others), *shape[1:])


@dataclass(frozen=True)
class Description:
    """A whole classifier, as each reader of a folder describes it."""

    kind: Literal["mlp", "cnn", "resnet", "vit"]
    input: TableInput | ImageInput
    layers: tuple[Layer, ...]
    labels: tuple[str, ...]
    threshold: float | None  # of a single sigmoid output; None means softmax


def find_shapes(layers: Sequence[Layer], shape: Shape) -> dict[int, Shape]:
    """The shape of each layer's result by its number, and that of the INPUT."""
    shapes = {INPUT: shape}
    for number, layer in enumerate(layers):
        shapes[number] = layer.output_shape(*(shapes[at] for at in layer.sources(number)))
    return shapes
