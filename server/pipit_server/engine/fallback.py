"""Tries the Triton kernels on a model's own sizes, and leaves them if anything goes wrong."""

import gc
from collections.abc import Callable
from typing import Any, TypeVar

import torch

from pipit_model.checkpoint.errors import CheckpointError
from pipit_model.encoders.checkpoint import DecoderBody
from pipit_model.encoders.layout import EncoderLayout
from pipit_model.kernels.devices import DeviceError
from pipit_model.kernels.interface import Kernels
from pipit_model.kernels.selection import fall_back_to_torch
from pipit_model.kernels.self_check import Sizes, compare_with_reference
from pipit_server.engine.limits import PoolTooLargeError

T = TypeVar("T")

_TOKENS = 300  # several turns of attention's loops, and rows for the largest tile


def build_or_fall_back(
    kernels: Kernels[Any], sizes: Sizes, build: Callable[[Kernels[Any]], T], deterministic: bool
) -> T:
    """`build` must run every kernel that a request could need, since that is when they compile."""
    if not kernels.compiles_on_demand:
        return build(_accepted(kernels, deterministic))
    try:
        compare_with_reference(kernels, sizes._replace(tokens=_TOKENS))
        torch.cuda.empty_cache()  # or the KV cache would be sized as if that memory were taken
        return build(kernels)
    except (CheckpointError, DeviceError, PoolTooLargeError, torch.OutOfMemoryError):
        raise  # other kernels would not help
    except Exception as error:
        cause = f"the Triton kernels failed at this model's sizes: {type(error).__name__}: {error}"
    gc.collect()
    torch.cuda.empty_cache()
    slower = fall_back_to_torch(kernels.device, kernels.weights, cause)
    return build(_accepted(slower, deterministic))


def _accepted(kernels: Kernels[Any], deterministic: bool) -> Kernels[Any]:
    if deterministic and not kernels.deterministic:
        raise DeviceError(
            f"--deterministic was asked for, but only the {kernels.name} kernels work here, and "
            "their results depend on the load. The log says why the usual kernels do not."
        )
    return kernels


def sizes_of(body: EncoderLayout | DecoderBody) -> Sizes:
    if isinstance(body, EncoderLayout):
        heads, ffn_width = body.heads, body.blocks[0].ffn_up.shape[0]
        return Sizes(body.width, heads, heads, body.head_dim, ffn_width)
    spec, ffn_width = body.spec, body.layout.blocks[0].feed_forward.feed_forwards()[0].up.shape[0]
    mixer = max(spec.attentions, key=lambda attention: attention.head_dim)
    return Sizes(
        spec.width, mixer.heads, mixer.kv_heads, mixer.head_dim, ffn_width, spec.vocab_size
    )
