"""What the operations that run on torch have in common."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from pipit_model.kernels.interface import Rotary

ACTIVATIONS: dict[str | None, Callable[[Tensor], Tensor]] = {
    None: lambda x: x,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "gelu": functional.gelu,
    "relu": functional.relu,
    "silu": functional.silu,
    "tanh": torch.tanh,
    "sigmoid": torch.sigmoid,
    "relu6": functional.relu6,
    "hardsigmoid": functional.hardsigmoid,
    "hardswish": functional.hardswish,
    "step": lambda x: (x > 0).to(x.dtype),
    "step_inclusive": lambda x: (x >= 0).to(x.dtype),
}


def restrain_cudnn() -> None:
    """Left alone, cuDNN convolves float32 in TF32, and plans attention anew for every shape."""
    torch.backends.cudnn.allow_tf32 = False
    torch.backends.cuda.enable_cudnn_sdp(False)


def turned(x: Tensor, positions: Tensor, rotary: Rotary) -> Tensor:
    """x [..., T, heads, head_dim], at positions [T]."""
    cos, sin = rotary.cos[positions, None], rotary.sin[positions, None]  # [T, 1, pairs]
    low, high, rest = x.tensor_split([cos.shape[-1], 2 * cos.shape[-1]], dim=-1)
    return torch.cat([low * cos - high * sin, high * cos + low * sin, rest], dim=-1)
