"""A yardstick for the Triton matrix product: torch's own, with the epilogue as separate kernels."""

from collections.abc import Callable
from functools import partial

from torch import Tensor
from torch.nn import functional

from pipit_model.kernels.arrays import HostArray
from pipit_model.kernels.batch import Adapters
from pipit_model.kernels.cuda.backend import CudaKernels
from pipit_model.kernels.cuda.low_rank import compute_change
from pipit_model.kernels.cuda.matrix import Matrix
from pipit_model.kernels.definitions import Activation
from pipit_model.kernels.formats import ORDINARY, Role

_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "silu": functional.silu,
}


class CublasKernels(CudaKernels):
    def pack(self, weight: HostArray, bias: HostArray | None, role: Role = ORDINARY) -> Matrix:
        own_bias = None if bias is None else self.from_host(bias, self.dtype)
        return Matrix(super().pack(weight, None).weight, self.dtype, own_bias)

    def linear(
        self,
        x: Tensor,
        layer: Matrix,
        *,
        activation: Activation | None = None,
        gate: Matrix | None = None,
        factor: Tensor | None = None,
        residual: Tensor | None = None,
        adapters: Adapters | None = None,
    ) -> Tensor:
        x = x.to(self.dtype)
        y = functional.linear(x, layer.weight, layer.bias)
        if adapters:
            y = y + compute_change(x, layer, adapters)
        if activation and gate:
            y = y * _ACTIVATIONS[activation](functional.linear(x, gate.weight, gate.bias))
        elif activation:
            y = _ACTIVATIONS[activation](y)
        if factor is not None:
            y = y * factor
        if residual is not None:
            return residual + y
        return y if activation else y.float()
