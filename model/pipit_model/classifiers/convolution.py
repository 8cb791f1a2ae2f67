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

    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        g = self._geometry
        y = functional.conv2d(
            x, self._weight, self._bias, g.stride, g.padding, g.dilation, g.groups
        )
        if residual is not None:
            y += residual
        return y.relu_() if self._relu else y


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
        self._relu = relu

    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        operator = torch.ops.mkldnn._convolution_pointwise
        y: Tensor
        if residual is None:
            y = operator.default(x, *self._arguments, "relu" if self._relu else "none", [], "")
        else:
            after = "relu" if self._relu else None
            y = operator.binary(x, residual, *self._arguments, "add", None, after, [], None)
        return y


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
        if all(packed(x, r).allclose(plain(x, r), atol=1e-4) for r in (None, residual)):
            return True
        cause = "its results differ"
    except (AttributeError, RuntimeError, TypeError) as error:
        cause = str(error)
    logger.warning("Convolutions run without oneDNN's packed weights, and slower: %s", cause)
    return False
