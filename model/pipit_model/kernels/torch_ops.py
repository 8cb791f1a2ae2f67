"""The operations that the reference and the CUDA backend both leave to torch."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from pipit_model.kernels.batch import Adapters
from pipit_model.kernels.definitions import Activation
from pipit_model.kernels.low_rank import LowRank

ACTIVATIONS: dict[str | None, Callable[[Tensor], Tensor]] = {
    None: lambda x: x,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "gelu": functional.gelu,
    "relu": functional.relu,
    "silu": functional.silu,
    "tanh": torch.tanh,
    "sigmoid": torch.sigmoid,
}


def restrain_cudnn() -> None:
    """Left alone, cuDNN convolves float32 in TF32, and plans attention anew for every shape."""
    torch.backends.cudnn.allow_tf32 = False
    torch.backends.cuda.enable_cudnn_sdp(False)


class LowRanks(dict[int, LowRank]):
    """The changes to one matrix, by adapter."""

    def set(self, adapter: int, change: LowRank | None, device: torch.device) -> None:
        if change is None:
            self.pop(adapter, None)
        else:
            self[adapter] = LowRank(*(factor.to(device) for factor in change))

    def added_to(self, product: Tensor, x: Tensor, adapters: Adapters | None) -> Tensor:
        """Every row goes through each adapter, since picking rows would wait for a GPU."""
        for adapter in adapters.present if adapters else ():
            if adapters and (change := self.get(adapter)):
                changed = torch.addmm(product, x.float() @ change.down.T, change.up.T)
                product = torch.where(adapters.by_row[:, None] == adapter, changed, product)
        return product


def finish_product(
    y: Tensor, activation: Activation | None, gated: Tensor | None, residual: Tensor | None
) -> Tensor:
    activate = ACTIVATIONS[activation]
    y = activate(y) if gated is None else activate(gated) * y
    return y if residual is None else y + residual


def scale(x: Tensor, factor: float, residual: Tensor | None) -> Tensor:
    return x.float() * factor if residual is None else torch.add(residual, x, alpha=factor)


def soft_cap(products: Tensor, cap: float | None) -> Tensor:
    return products if cap is None else products.tanh() * cap
