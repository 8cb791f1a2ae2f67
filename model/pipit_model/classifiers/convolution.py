"""A convolution with its batch norm folded in, and its residual and ReLU fused where possible."""

import functools
import logging
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Geometry:
    stride: tuple[int, int]
    padding: tuple[int, int]
    dilation: tuple[int, int]
    groups: int
    shape: tuple[int, ...]  # of one item of the input
    batches: tuple[int, ...]  # the numbers of items that it is mostly called with


class PlainConvolution:
    """Runs on any device, in any type. It defines the result."""

    def __init__(self, weight: Tensor, bias: Tensor, geometry: Geometry, relu: bool) -> None:
        self._weight = weight.contiguous(memory_format=torch.channels_last)
        self._bias, self._geometry, self._relu = bias, geometry, relu

    def __call__(self, x: Tensor) -> Tensor:
        y = self._convolve(x)
        return y.relu_() if self._relu else y

    def add_to(self, total: Tensor, x: Tensor) -> None:
        """total = relu(total + convolution(x)), in place."""
        total.add_(self._convolve(x)).relu_()

    def _convolve(self, x: Tensor) -> Tensor:
        g = self._geometry
        return functional.conv2d(
            x, self._weight, self._bias, g.stride, g.padding, g.dilation, g.groups
        )


class PackedConvolution:
    """oneDNN's fused convolution, through the operators that torch's own compiler emits.

    The weights are laid out once, which eager torch does again on every call. oneDNN chooses the
    layout by the batch size too, and converts it slowly for any other, so each size has a copy.
    """

    def __init__(self, weight: Tensor, bias: Tensor, geometry: Geometry, relu: bool) -> None:
        settings = geometry.padding, geometry.stride, geometry.dilation, geometry.groups
        pack = torch.ops.mkldnn._reorder_convolution_weight
        self._arguments = {
            items: (pack(weight, *settings, [items, *geometry.shape]), bias, *settings)
            for items in {1, *geometry.batches}
        }
        self._activation = "relu" if relu else "none"

    def __call__(self, x: Tensor) -> Tensor:
        operator = torch.ops.mkldnn._convolution_pointwise.default
        y: Tensor = operator(x, *self._arguments_for(x), self._activation, [], "")
        return y

    def add_to(self, total: Tensor, x: Tensor) -> None:
        operator = torch.ops.mkldnn._convolution_pointwise_.binary
        operator(total, x, *self._arguments_for(x), "add", None, "relu", [], None)

    def _arguments_for(self, x: Tensor) -> tuple[object, ...]:
        return self._arguments.get(len(x), self._arguments[1])


Convolution = PlainConvolution | PackedConvolution


def convolution(weight: Tensor, bias: Tensor, geometry: Geometry, relu: bool) -> Convolution:
    """The fastest one for this weight [out, in / groups, height, width]."""
    packs = weight.is_cpu and weight.dtype == torch.float32 and packing_works()
    return (PackedConvolution if packs else PlainConvolution)(weight, bias, geometry, relu)


@functools.cache
def packing_works() -> bool:
    """The operators are not public, so they are compared with conv2d before they are trusted."""
    generator = torch.Generator().manual_seed(0)
    weight, bias, x, residual = (
        torch.randn(shape, generator=generator, dtype=torch.float32)
        for shape in ((8, 4, 3, 3), (8,), (2, 4, 6, 6), (2, 8, 3, 3))
    )
    x, residual = (t.contiguous(memory_format=torch.channels_last) for t in (x, residual))
    geometry = Geometry((2, 2), (1, 1), (1, 1), 1, shape=(4, 6, 6), batches=(2,))
    plain = PlainConvolution(weight, bias, geometry, relu=True)
    try:
        packed = PackedConvolution(weight, bias, geometry, relu=True)
        expected = residual.clone()
        plain.add_to(expected, x)
        packed.add_to(residual, x)
        if packed(x).allclose(plain(x), atol=1e-4) and residual.allclose(expected, atol=1e-4):
            return True
        cause = "its results differ"
    except (AttributeError, RuntimeError, TypeError) as error:
        cause = str(error)
    logger.warning("Convolutions run without oneDNN's packed weights, and slower: %s", cause)
    return False
