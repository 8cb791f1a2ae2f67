"""Tries the Triton kernels on a model's own sizes, and leaves them if anything goes wrong."""

import gc
from collections.abc import Callable
from typing import Any, TypeVar

from pipit_model.checkpoint.errors import CheckpointError
from pipit_model.decoders.layout import DecoderLayout
from pipit_model.decoders.spec import DecoderSpec
from pipit_model.kernels.devices import DeviceError
from pipit_model.kernels.interface import Kernels
from pipit_model.kernels.self_check import Sizes
from pipit_server.engine.limits import PoolTooLargeError

T = TypeVar("T")

_TOKENS = 300  # several turns of attention's loops, and rows for the largest tile


def build_or_fall_back(
    kernels: Kernels[Any], sizes: Sizes, build: Callable[[Kernels[Any]], T], deterministic: bool
) -> T:
    """`build` must run every kernel that a request could need, since that is when they compile."""
    if not kernels.compiles_on_demand:
        return build(_accepted(kernels, deterministic))
    from pipit_model.kernels import gpu
    from pipit_model.kernels.reference_check import compare_with_reference
    from pipit_model.kernels.torch_selection import fall_back_to_torch

    try:
        compare_with_reference(kernels, sizes._replace(tokens=_TOKENS))
        gpu.release_memory()
        return build(kernels)
    except (CheckpointError, DeviceError, PoolTooLargeError, kernels.out_of_memory):
        raise  # other kernels would not help
    except Exception as error:
        cause = f"the Triton kernels failed at this model's sizes: {type(error).__name__}: {error}"
    gc.collect()
    gpu.release_memory()
    slower = fall_back_to_torch(kernels.device, kernels.weights, cause)
    return build(_accepted(slower, deterministic))


def _accepted(kernels: Kernels[Any], deterministic: bool) -> Kernels[Any]:
    if deterministic and not kernels.deterministic:
        raise DeviceError(
            f"--deterministic was asked for, but only the {kernels.name} kernels work here, and "
            "their results depend on the load. The log says why the usual kernels do not."
        )
    return kernels


def decoder_sizes(spec: DecoderSpec, layout: DecoderLayout) -> Sizes:
    ffn_width = layout.blocks[0].feed_forward.feed_forwards()[0].up.shape[0]
    mixer = max(spec.attentions, key=lambda attention: attention.head_dim)
    return Sizes(
        spec.width, mixer.heads, mixer.kv_heads, mixer.head_dim, ffn_width, spec.vocab_size
    )
