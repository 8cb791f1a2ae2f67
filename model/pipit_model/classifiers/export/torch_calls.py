"""Reads one torch call as a layer of the folder format.

Each reader takes the arguments of the torch function that it stands for, by the same names.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

# An entry of config.json's `layers`, and its tensors.
Found = tuple[dict[str, Any], dict[str, Tensor | None]]
_Sizes = int | Sequence[int]


class UnsupportedError(Exception):
    """Why a call has no layer in the format. The tracer adds where it was made."""


def _need(condition: object, cause: str) -> None:
    if not condition:
        raise UnsupportedError(cause)


def _pair(value: _Sizes) -> list[int]:
    return [value] * 2 if isinstance(value, int) else (list(value) * 2)[:2]


def _linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Found:
    _need(x.dim() == 2, f"its input has shape {list(x.shape)}; flatten it first")
    weight = weight.reshape(-1, x.shape[1])
    return {"type": "linear", "outputs": len(weight)}, {"weight": weight, "bias": bias}


def _conv(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: _Sizes = 1,
    padding: _Sizes | str = 0,
    dilation: _Sizes = 1,
    groups: int = 1,
) -> Found:
    kernel = list(weight.shape[2:])
    if isinstance(padding, str):
        spans = (gap * (size - 1) for gap, size in zip(_pair(dilation), kernel, strict=True))
        totals = [span if padding == "same" else 0 for span in spans]
    else:
        totals = [2 * margin for margin in _pair(padding)]
    entry = {
        "type": "conv",
        "outputs": len(weight),
        "kernel": kernel,
        "stride": _pair(stride),
        "padding": [side for total in totals for side in (total // 2, total - total // 2)],
        "dilation": _pair(dilation),
        "groups": groups,
    }
    return entry, {"weight": weight, "bias": bias}


def _batch_norm(
    x: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Found:
    _need(not training, "it has no running statistics, so an item's result depends on its batch")
    tensors = {"weight": weight, "bias": bias, "mean": running_mean, "variance": running_var}
    return {"type": "batch_norm", "epsilon": eps}, tensors


def _layer_norm(
    x: Tensor,
    normalized_shape: _Sizes,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Found:
    _need(x.dim() == 2, f"its input has shape {list(x.shape)}; flatten it first")
    return {"type": "layer_norm", "epsilon": eps}, {"weight": weight, "bias": bias}


def _group_norm(
    x: Tensor,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Found:
    entry = {"type": "group_norm", "groups": num_groups, "epsilon": eps}
    return entry, {"weight": weight, "bias": bias}


def _leaky_relu(x: Tensor, negative_slope: float = 0.01, inplace: bool = False) -> Found:
    return {"type": "activation", "function": "leaky_relu", "slope": negative_slope}, {}


def _hardtanh(x: Tensor, min_val: float = -1, max_val: float = 1, inplace: bool = False) -> Found:
    _need((min_val, max_val) == (0, 6), "its bounds must be 0 and 6")
    return _activation("relu6", x)


def _activation(function: str, x: Tensor, inplace: bool = False) -> Found:
    return {"type": "activation", "function": function}, {}


def _gelu(x: Tensor, approximate: str = "none") -> Found:
    return _activation("gelu_tanh" if approximate == "tanh" else "gelu", x)


def _step(function: str, x: Tensor, other: Tensor | float) -> Found:
    _need(torch.as_tensor(other).eq(0).all(), "a step must compare with 0")
    return _activation(function, x)


def _heaviside(x: Tensor, values: Tensor) -> Found:
    _need(values.eq(0).all() or values.eq(1).all(), "a step must be 0 or 1 at zero")
    return _activation("step_inclusive" if values.all() else "step", x)


def _mean_pool(
    x: Tensor,
    kernel_size: _Sizes,
    stride: _Sizes | None = None,
    padding: _Sizes = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Found:
    _need(divisor_override is None, "divisor_override is not supported")
    entry = {
        "type": "pool",
        "reduce": "mean",
        "kernel": _pair(kernel_size),
        "stride": _pair(stride or kernel_size),
        "padding": _pair(padding),
        "round_up": ceil_mode,
        "count_padding": count_include_pad,
    }
    return entry, {}


def _max_pool(
    x: Tensor,
    kernel_size: _Sizes,
    stride: _Sizes | None = None,
    padding: _Sizes = 0,
    dilation: _Sizes = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Found:
    _need(_pair(dilation) == [1, 1], "dilated pooling is not supported")
    return _mean_pool(x, kernel_size, stride, padding, ceil_mode)[0] | {"reduce": "max"}, {}


def _adaptive_pool(
    reduce: str, x: Tensor, output_size: _Sizes, return_indices: bool = False
) -> Found:
    if _pair(output_size) == [1, 1]:
        return {"type": "global_pool", "reduce": reduce}, {}
    axes = zip(x.shape[2:], _pair(output_size), strict=True)
    kernel, rests = zip(*(divmod(size, wanted or size) for size, wanted in axes), strict=True)
    _need(not any(rests), f"{output_size} does not divide its input, {list(x.shape[2:])}")
    return _mean_pool(x, kernel)[0] | {"reduce": reduce}, {}


def _global_pool(reduce: str, x: Tensor, dim: _Sizes, keepdim: bool = False) -> Found:
    axes = {axis % x.dim() for axis in ([dim] if isinstance(dim, int) else dim)}
    _need(axes == {2, 3}, "it must reduce the height and the width together")
    return _adaptive_pool(reduce, x, 1)


def _softmax(kind: str, x: Tensor, dim: int | None = None, *_: object, **__: object) -> Found:
    _need(x.dim() == 2 and dim != 0, "it must run over the labels")
    return {"type": kind}, {}


READERS: dict[str, Callable[..., Found]] = {
    "linear": _linear,
    "matmul": lambda x, other: _linear(x, other.t()),
    "mm": lambda x, mat2: _linear(x, mat2.t()),
    "conv2d": _conv,
    "batch_norm": _batch_norm,
    "layer_norm": _layer_norm,
    **{name: partial(_activation, name) for name in ("relu", "silu", "tanh", "sigmoid")},
    **{name: partial(_activation, name) for name in ("relu6", "hardsigmoid", "hardswish")},
    "group_norm": _group_norm,
    "leaky_relu": _leaky_relu,
    "hardtanh": _hardtanh,
    "gelu": _gelu,
    "gt": partial(_step, "step"),
    "ge": partial(_step, "step_inclusive"),
    "heaviside": _heaviside,
    "avg_pool2d": _mean_pool,
    "max_pool2d": _max_pool,
    "adaptive_avg_pool2d": partial(_adaptive_pool, "mean"),
    "adaptive_max_pool2d": partial(_adaptive_pool, "max"),
    "mean": partial(_global_pool, "mean"),
    "amax": partial(_global_pool, "max"),
    **{name: partial(_softmax, name) for name in ("softmax", "log_softmax")},
}
