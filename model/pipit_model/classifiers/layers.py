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
    """Without settings: flatten, unflatten, add, multiply or concatenate."""

    type: str  # as the folder format names it
    # The numbers of the layers whose results it takes. None at all stands for the one before it.
    inputs: tuple[int, ...] = field(default=(), kw_only=True)

    def sources(self, number: int) -> tuple[int, ...]:
        return self.inputs or (number - 1,)

    def output_shape(self, shape: Shape, *others: Shape) -> Shape:
        match self.type:
            case "flatten":
                return (math.prod(shape),)
            case "unflatten":
                return (*shape, 1, 1)
            case "concatenate":
                return (shape[0] + sum(other[0] for other in others), *shape[1:])
        return shape

    @property
    def tensors(self) -> tuple[StoredTensor, ...]:
        return tuple(value for value in vars(self).values() if isinstance(value, StoredTensor))

    @property
    def parameters(self) -> int:
        return sum(math.prod(tensor.shape) for tensor in self.tensors)


@dataclass(frozen=True)
class Product(Layer):
    """A linear layer or, with a window, a convolution."""

    weight: StoredTensor  # [outputs, inputs] or [outputs, inputs / groups, height, width]
    bias: StoredTensor | None
    window: Window | None = None

    def output_shape(self, shape: Shape, *others: Shape) -> Shape:
        return (self.weight.shape[0], *(self.window.places(*shape[1:]) if self.window else ()))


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
class GroupNorm(Layer):
    """Also a layer norm, which has flat features in one group."""

    weight: StoredTensor | None  # each is [channels]
    bias: StoredTensor | None
    epsilon: float
    groups: int


@dataclass(frozen=True)
class Activation(Layer):
    function: Function
    slope: float = 0  # of a leaky ReLU


@dataclass(frozen=True)
class Pool(Layer):
    reduce: Reduction
    window: Window | None = None  # None is the whole picture
    count_padding: bool = False  # whether padding counts in a mean's divisor

    def output_shape(self, shape: Shape, *others: Shape) -> Shape:
        return (shape[0], *(self.window.places(*shape[1:]) if self.window else (1, 1)))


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
