"""What runs in the interpreting process. It stays clear of transformers, which imports slowly."""

import os
from dataclasses import replace
from unittest import mock

import numpy as np
import torch

from pipit_model.decoders.checkpoint import DecoderCheckpoint
from pipit_model.kernels.definitions import PAGE_TOKENS
from pipit_model.kernels.formats import FLOAT16, FLOAT32, FORMATS
from pipit_model.kernels.interface import Norm
from pipit_model.kernels.selection import choose_kernels
from pipit_server.engine.decoder.engine import Engine
from pipit_server.engine.limits import EngineLimits
from tests.cuda.simulated_queue import SimulatedRunner, watched_decoder
from tests.support import kernel_cases as cases
from tests.support.engines import run
from tests.support.plain_reference import PlainReference

# A GPU serves the one as floats, and refuses the other.
DTYPES = [name for name in FORMATS if name not in ("int16", "int4")]


def switch_on():
    os.environ["TRITON_INTERPRET"] = "1"
    import triton.language as tl
    from triton.runtime.interpreter import InterpreterBuilder, TensorHandle, interpreter_builder

    np.seterr(all="ignore")  # a GPU overflows quietly too, and the kernels count on it
    torch.set_num_threads(1)
    # It would repeat all integer arithmetic in 64 bits, for assertions that are switched off.
    interpreter_builder.options = replace(interpreter_builder.options, sanitize_overflow=False)

    def widen_and_multiply(builder, left, right, sums, *_):
        # The interpreter keeps bfloat16 in integers, and would multiply those. And in float32,
        # numpy rounds a row by its place in the tile, which tensor cores do not.
        left, right = (builder.cast_impl(s, tl.float32).data.astype(float) for s in (left, right))
        return TensorHandle((left @ right + sums.data).astype(np.float32), tl.float32)

    InterpreterBuilder.create_dot = widen_and_multiply


def backend(dtype):
    from pipit_model.kernels.cuda.backend import CudaKernels

    return CudaKernels(cases.CPU, dtype)


def choose_for_a_gpu(dtype, ranges):
    """The real choice, self-check included, on an H100 that holds its tensors on the host."""
    from pipit_model.kernels.cuda import backend as module

    on_device = module.CudaKernels
    with (
        mock.patch("torch.cuda.get_device_capability", return_value=(9, 0)),
        mock.patch.object(module, "CudaKernels", lambda _, weights: on_device(cases.CPU, weights)),
    ):
        kernels = choose_kernels(torch.device("cuda", 0), dtype, 1, ranges)
    return kernels.name, kernels.deterministic, kernels.weights.name, kernels.dtype


def check(case, dtype, *arguments):
    case(backend(dtype), *arguments)


def linear_with_large_tiles(kernels, tolerance):
    from pipit_model.kernels.cuda.linear import choose_tile

    rows, outputs = 130, 48 * 128 - 7
    assert choose_tile(rows, kernels.pack(torch.zeros(outputs, 8), None), False).rows == 128
    cases.check_linear(kernels, tolerance, rows, 8, outputs)


def attend(kernels, spans, heads, kv_heads, head_dim, window=None):
    """Like `cases.attend`, but torch fills the cache: interpreting that would take seconds."""
    batch, pool = cases.ragged_batch(spans)
    pages = cases.poisoned_pages(kernels, pool, kv_heads, head_dim)
    slots = cases.ragged_batch([(0, end) for _, end in spans])[0].slots
    for seed, stored in enumerate((pages.keys, pages.values)):
        values = torch.cat([cases.noise(end, kv_heads, head_dim, seed=seed) for _, end in spans])
        stored[slots // 16, :, slots % 16] = values.to(kernels.dtype) * 2
    queries = torch.cat([cases.noise(end, heads * head_dim)[start:] for start, end in spans])
    poison_before_window(pages, spans, window)
    return kernels.attention(queries, pages, batch, head_dim**-0.5, window)


def poison_before_window(pages, spans, window):
    slots = cases.ragged_batch([(0, end) for _, end in spans])[0].slots.split(
        [end for _, end in spans]
    )
    for own, (start, _) in zip(slots, spans, strict=True):
        gone = own[: max(start + 1 - window, 0) if window else 0]
        for stored in (pages.keys, pages.values):
            stored[gone // PAGE_TOKENS, :, gone % PAGE_TOKENS] = torch.nan


def attention(kernels, tolerance, spans, *heads):
    cases.assert_agrees(kernels, lambda backend: attend(backend, spans, *heads), tolerance)


def split_attention(kernels, tolerance, spans, heads, kv_heads, head_dim, window=None):
    from pipit_model.kernels.cuda.attention import choose_splits

    assert choose_splits(cases.ragged_batch(spans)[0], kv_heads) > 1
    attention(kernels, tolerance, spans, heads, kv_heads, head_dim, window)


def activations_of(x, activation):
    """Ours and the reference's."""
    return [
        kernels.linear(x[:, None], kernels.pack(torch.ones(1, 1), None), activation=activation)
        for kernels in (backend(FLOAT32), PlainReference(cases.CPU, FLOAT32))
    ]


def empty_batch_shapes():
    kernels, nothing = backend(FLOAT16), torch.empty(0, 8)
    normed = kernels.norm(nothing, Norm("rms", torch.ones(8), None, 1e-5))
    return normed.shape, kernels.linear(normed, kernels.pack(torch.ones(5, 8), None)).shape


def fixed_order_attention(spans):
    return attend(backend(FLOAT16), spans, 2, 1, 16)


def generate(folder, dtype, requests):
    """Through the Triton kernels, the graph runner and the overlapped loop."""
    checkpoint = DecoderCheckpoint.open(folder)
    decoder = watched_decoder(checkpoint, backend(dtype))
    limits = EngineLimits(max_running=2, step_tokens=12, pages=6, context_length=48)
    limits = replace(limits, short_length=checkpoint.spec.short_length)
    return dict(run(Engine(_ColdRunner(decoder, limits), limits, overlap=True), *requests))


class _ColdRunner(SimulatedRunner):
    def _warm_up_prefill(self, step_tokens):
        """The interpreter has nothing to compile."""
