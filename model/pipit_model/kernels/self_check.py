"""Runs every kernel of a backend on a tiny batch, and compares it with the reference."""

from typing import Any

import torch
from torch import Tensor

from pipit_model.batch import Adapters, Batch, Sequences
from pipit_model.formats.nibbles import NibbleFormat
from pipit_model.kernels.interface import Kernels, Norm, Rotary, SelfAttention
from pipit_model.kernels.reference import ReferenceKernels
from pipit_model.low_rank import LowRank
from pipit_model.sampling import SamplingParams
from pipit_model.sampling_state import Draws, SamplingState

_VOCAB, _HEADS, _KV_HEADS, _HEAD_DIM = 100, 4, 2, 16
_WIDTH = _HEADS * _HEAD_DIM
# Of the largest value. A 16-bit cache can round a key the other way, and a GPU also rounds the
# operands of its products.
_TOLERANCE = {torch.float32: 1e-4, torch.float16: 1e-2, torch.bfloat16: 5e-2}
_BYTE_TOLERANCE = 1e-1  # each product is off by 2%, and up to four follow each other here


class KernelMismatchError(Exception):
    pass


def compare_with_reference(kernels: Kernels[Any]) -> None:
    expected = _exercise(ReferenceKernels(torch.device("cpu"), kernels.weights))
    in_bytes = isinstance(kernels.weights, NibbleFormat)
    tolerance = _BYTE_TOLERANCE if in_bytes else _TOLERANCE[kernels.dtype]
    for name, result in _exercise(kernels).items():
        error = float((result.cpu().float() - expected[name]).abs().max())
        scale = float(expected[name].abs().max()) if result.is_floating_point() else 0
        if not error <= tolerance * scale:
            raise KernelMismatchError(f"{kernels.name}: {name} is off by {error:.3g}")


def _exercise(kernels: Kernels[Any]) -> dict[str, Tensor]:
    generator = torch.Generator().manual_seed(0)

    def noise(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator)

    def matrix(outputs: int) -> Any:
        return kernels.pack(noise(outputs, _WIDTH) / _WIDTH**0.5, noise(outputs))

    def ints(values: Any) -> Tensor:
        return torch.tensor(values, dtype=torch.int32, device=kernels.device)

    # One sequence of 19 tokens on pages 2 and 0, and one of a single token on page 1.
    batch = Batch(
        positions=ints([*range(19), 0]),
        slots=ints([*range(32, 48), 0, 1, 2, 16]),
        query_start=ints([0, 19, 20]),
        kv_len=ints([19, 1]),
        block_table=ints([[2, 0], [1, 0]]),
        sample_at=ints([18, 19]),
        max_query_len=19,
    )
    angles = noise(19, _HEAD_DIM // 2).to(kernels.device)
    _, pages = kernels.new_cache(2, 3, _KV_HEADS, _HEAD_DIM)
    x = kernels.embed(matrix(_VOCAB), ints(range(0, _VOCAB, 5)))
    weight, bias = noise(2, _WIDTH).to(kernels.device)
    normed = kernels.norm(x, Norm("layer", weight, bias, 1e-5))
    qkv = kernels.linear(normed, matrix((_HEADS + 2 * _KV_HEADS) * _HEAD_DIM))
    queries = kernels.rotate_and_store(qkv, pages, batch, Rotary(angles.cos(), angles.sin()))
    mixed = kernels.attention(queries, pages, batch, _HEAD_DIM**-0.5)
    fused = kernels.linear(
        mixed, matrix(_WIDTH), activation="silu", gate=matrix(_WIDTH), residual=x
    )

    # A GPU decodes with other tiles, and splits the keys when the table of pages is long.
    table = ints([[2] + [0] * 99])
    last = Batch(ints([18]), ints([2]), ints([0, 1]), ints([19]), table, ints([0]), 1)
    decoded = kernels.attention(queries[18:19], pages, last, _HEAD_DIM**-0.5)
    one_row = kernels.linear(decoded, matrix(_WIDTH), activation="gelu_tanh")

    windowed = kernels.attention(queries, pages, batch, _HEAD_DIM**-0.5, 3)
    changed = matrix(_WIDTH)
    kernels.adapt(changed, 1, LowRank(noise(2, _WIDTH) / _WIDTH**0.5, noise(_WIDTH, 2)))
    adapted = kernels.linear(x, changed, adapters=Adapters(ints([0, 1] * 10), (1,)))

    whole = Sequences(batch.query_start.cpu())
    both_ways = kernels.self_attention(
        noise(20, 3 * _WIDTH).to(kernels.device), whole, range(20), SelfAttention(_HEADS, 0.25, 19)
    )

    state = SamplingState(2, 4, _VOCAB, kernels.device)
    state.assign(0, SamplingParams(seed=1, top_k=20, top_p=0.9, logprobs=2), [1, 2], 1)
    state.assign(1, SamplingParams(temperature=0, repetition_penalty=1.5, logprobs=2), [3], 1)
    logits = noise(2, _VOCAB).to(kernels.device)
    samples = kernels.sample(logits, state, Draws(ints([0, 1]), ints([2, 1])))
    return {
        "embed": x,
        "norm": normed,
        "linear": qkv,
        "rotate_and_store": queries,
        "attention": mixed,
        "fused linear": fused,
        "decode attention": decoded,
        "one-row linear": one_row,
        "attention in a window": windowed,
        "adapted linear": adapted,
        "scale": kernels.scale(x, 0.5, normed),
        "self_attention": both_ways,
        "sample": samples.tokens,
        "logprobs": samples.logprobs,
    }
