"""The kernels for pictures, on torch's own operations."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from pipit_model.kernels import torch_ops
from pipit_model.kernels.arrays import HostArray
from pipit_model.kernels.definitions import Activation
from pipit_model.kernels.interface import Convolution
from pipit_model.kernels.picture_windows import Function, Reduction, Window
from pipit_model.kernels.torch_arrays import as_tensor


class TorchPictures:
    device: torch.device
    product_dtype: torch.dtype  # what weights are held and multiplied in
    rounded: Callable[..., Tensor]  # from a matrix to the values that the format holds

    def convolution(
        self, weight: HostArray, bias: HostArray, window: Window, shape: tuple[int, ...]
    ) -> Convolution:
        by_tap = as_tensor(weight).movedim(1, 3)
        held = self.rounded(by_tap.flatten(1)).reshape(by_tap.shape).movedim(3, 1)
        filters, shifts = (
            tensor.to(self.device, self.product_dtype, copy=True)
            for tensor in (held, as_tensor(bias))
        )
        _, stride, dilation, before, after = zip(*window[:2], strict=True)

        def convolve(
            x: Tensor,
            activation: Activation | None = None,
            residual: Tensor | None = None,
            rectifies: bool = False,
        ) -> Tensor:
            x, padding = x.to(filters.dtype).movedim(3, 1), before
            if before != after:
                x, padding = functional.pad(x, (before[1], after[1], before[0], after[0])), (0, 0)
            groups = x.shape[1] // filters.shape[1]
            y = functional.conv2d(x, filters, shifts, stride, padding, dilation, groups)
            y = torch_ops.ACTIVATIONS[activation](y.movedim(1, 3))
            y = y if residual is None else y + residual
            return (y.relu_() if rectifies else y).contiguous()

        return convolve

    def pool(self, x: Tensor, window: Window, reduce: Reduction, counts_padding: bool) -> Tensor:
        kernel, stride, _, padding, _ = zip(*window[:2], strict=True)
        arguments = x.movedim(3, 1), kernel, stride, padding
        if reduce == "max":
            y = functional.max_pool2d(*arguments, ceil_mode=window.rounds_up)
        else:
            y = functional.avg_pool2d(*arguments, window.rounds_up, counts_padding)
        return y.movedim(1, 3).contiguous()

    def combine(
        self,
        x: Tensor,
        factor: Tensor | None = None,
        addend: Tensor | None = None,
        function: Function | None = None,
        slope: float = 0,
    ) -> Tensor:
        x = x if factor is None else x * factor
        x = x if addend is None else x + addend
        if function == "leaky_relu":
            return functional.leaky_relu(x, slope)
        return torch_ops.ACTIVATIONS[function](x)
