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

    The weights are laid out once, which eager torch does again on every call.
    """

    def __init__(
        self, weight: Tensor, bias: Tensor, geometry: Geometry, relu: bool, shape: tuple[int, ...]
    ) -> None:
        settings = geometry.padding, geometry.stride, geometry.dilation, geometry.groups
        packed = torch.ops.mkldnn._reorder_convolution_weight(weight, *settings, [1, *shape])
        self._arguments = (packed, bias, *settings)
        self._activation = "relu" if relu else "none"

    def __call__(self, x: Tensor) -> Tensor:
        operator = torch.ops.mkldnn._convolution_pointwise.default
        y: Tensor = operator(x, *self._arguments, self._activation, [], "")
        return y

    def add_to(self, total: Tensor, x: Tensor) -> None:
        operator = torch.ops.mkldnn._convolution_pointwise_.binary
        operator(total, x, *self._arguments, "add", None, "relu", [], None)


Convolution = PlainConvolution | PackedConvolution


def convolution(
    weight: Tensor, bias: Tensor, geometry: Geometry, relu: bool, shape: tuple[int, ...]
) -> Convolution:
    """The fastest one for weight [out, in / groups, h, w] and inputs of shape [N, *shape]."""
    if weight.is_cpu and weight.dtype == torch.float32 and packing_works():
        return PackedConvolution(weight, bias, geometry, relu, shape)
    return PlainConvolution(weight, bias, geometry, relu)


@functools.cache
def packing_works() -> bool:
    """The operators are not public, so they are compared with conv2d before they are trusted."""
    generator = torch.Generator().manual_seed(0)
    weight, bias, x, residual = (
        torch.randn(shape, generator=generator, dtype=torch.float32)
        for shape in ((8, 4, 3, 3), (8,), (2, 4, 6, 6), (2, 8, 3, 3))
    )
    x, residual = (t.contiguous(memory_format=torch.channels_last) for t in (x, residual))
    geometry = Geometry((2, 2), (1, 1), (1, 1), 1)
    plain = PlainConvolution(weight, bias, geometry, relu=True)
    try:
        packed = PackedConvolution(weight, bias, geometry, relu=True, shape=(4, 6, 6))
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
