"""What the operations that run on torch have in common."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from pipit_model.kernels.definitions import Activation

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


def finish_product(
    y: Tensor, activation: Activation | None, gated: Tensor | None, residual: Tensor | None
) -> Tensor:
    activate = ACTIVATIONS[activation]
    y = activate(y) if gated is None else activate(gated) * y
    return y if residual is None else y + residual
