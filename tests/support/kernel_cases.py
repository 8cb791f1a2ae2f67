"""What any backend must do. Each case takes a backend and holds it against the reference."""

import itertools
import random

import numpy as np
import torch

from pipit_model.kernels.batch import Adapters, Batch, Sequences
from pipit_model.kernels.cpu.pages import Stored
from pipit_model.kernels.definitions import PAGE_TOKENS, pages_for
from pipit_model.kernels.interface import LowRank, Norm, Rotary, SelfAttention
from pipit_model.kernels.torch_arrays import as_tensor
from tests.support.rounding_reference import RoundingReference

CPU = torch.device("cpu")
TEXT_LENGTHS = [1, 17, 330, 0, 6, 64]
SELF_ATTENTION_SETTINGS = [(32, 400, False), (10, 400, True), (80, 20, True), (7, 0, False)]


def noise(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(hash((seed, *shape)) % 2**31))


def ints(values, device=CPU):
    return torch.tensor(values, dtype=torch.int32, device=device)


def assert_agrees(kernels, compute, tolerance):
    """`compute(backend)` returns a tensor or a tuple of them."""
    results, expected = compute(kernels), compute(RoundingReference(kernels.weights))
    if isinstance(results, torch.Tensor):
        results, expected = (results,), (expected,)
    for result, wanted in zip(results, expected, strict=True):
        torch.testing.assert_close(
            result.cpu().float(), wanted.float(), rtol=tolerance, atol=tolerance
        )


def ragged_batch(spans, device=CPU, spare_pages=2):
    """Sequence b feeds its tokens spans[b] = (start, end), on shuffled pages.

    Returns the batch and the size of the pool. Equal ends give equal pages.
    """
    counts = [pages_for(end) for _, end in spans]
    pool = list(range(sum(counts) + spare_pages))
    random.Random(0).shuffle(pool)
    tables = [[pool.pop() for _ in range(count)] for count in counts]
    tokens = [(b, p) for b, (start, end) in enumerate(spans) for p in range(start, end)]
    starts = list(itertools.accumulate((end - start for start, end in spans), initial=0))
    slots = [tables[b][p // PAGE_TOKENS] * PAGE_TOKENS + p % PAGE_TOKENS for b, p in tokens]
    batch = Batch(
        positions=ints([p for _, p in tokens], device),
        slots=ints(slots, device),
        query_start=ints(starts, device),
        kv_len=ints([end for _, end in spans], device),
        block_table=ints([t + pool[:1] * (max(counts) - len(t)) for t in tables], device),
        sample_at=ints([start - 1 for start in starts[1:]], device),
        max_query_len=max(end - start for start, end in spans),
    )
    return batch, sum(counts) + spare_pages


def keys_and_values(pages):
    """One layer's [pages, kv_heads, PAGE_TOKENS, head_dim], or its bytes if they are integers."""
    if not isinstance(pages, Stored):
        return pages
    heads = slice(pages.first_head, pages.first_head + pages.kv_heads)
    if pages.bits:
        return [as_tensor(pages.integers[:, heads])]
    keys, values = pages.keys[:, heads].swapaxes(2, 3), pages.values[:, heads]
    return as_tensor(keys), as_tensor(values[..., : pages.head_dim])


def poison(pages):
    """Bytes of all ones make every scale of an integer cache NaN."""
    for stored in keys_and_values(pages):
        stored.fill_(torch.nan if stored.is_floating_point() else 255)


def poisoned_pages(kernels, count, kv_heads, head_dim):
    _, pages = kernels.new_cache(2, count, kv_heads, head_dim)
    poison(pages)
    return pages


def check_linear(kernels, tolerance, rows, inputs, outputs, activation=None, fused=False):
    """`fused` adds a bias, a gate and a residual."""

    def compute(backend):
        def matrix(seed):
            bias = noise(outputs, seed=seed) if fused else None
            return backend.pack(noise(outputs, inputs, seed=seed) * 2 / inputs**0.5, bias)

        return backend.linear(
            noise(rows, inputs).to(backend.device),
            matrix(1),
            activation=activation,
            gate=matrix(2) if fused and activation else None,
            residual=noise(rows, outputs, seed=3).to(backend.device) if fused else None,
        )

    assert_agrees(kernels, compute, tolerance)


def check_embed(kernels, tolerance, vocab, width):
    def compute(backend):
        table = backend.pack(noise(width, vocab).T, None)
        ids = ints([0, vocab - 1, vocab // 2, 0], backend.device)
        first = backend.embed(table, ids)
        return first, backend.embed(table, ids.flip(0), residual=first)

    assert_agrees(kernels, compute, tolerance)


def check_norm(kernels, tolerance, kind, rows, width):
    def compute(backend):
        weight, bias = noise(2, width).to(backend.device)
        norm = Norm(kind, weight, bias if kind == "layer" else None, 1e-5)
        return backend.norm((noise(rows, width) * 3 + 1).to(backend.device), norm)

    assert_agrees(kernels, compute, tolerance)


def check_rotate_and_store(
    kernels, tolerance, heads, kv_heads, head_dim, rotate, head_norms, pairs=None
):
    def compute(backend):
        batch, pool = ragged_batch([(0, 17), (15, 16), (30, 33)], backend.device)
        pages = poisoned_pages(backend, pool, kv_heads, head_dim)
        angles = (noise(33, pairs or head_dim // 2) * 3).to(backend.device)
        scales = noise(3, head_dim).to(backend.device) if head_norms else []
        norms = [Norm("rms", weight, None, 1e-6) for weight in scales]
        rotary = Rotary(angles.cos(), angles.sin(), *norms) if rotate else None
        qkv = noise(21, (heads + 2 * kv_heads) * head_dim).to(backend.device)
        queries = backend.rotate_and_store(qkv, pages, batch, rotary)
        alone = queries
        if rotary:
            unturned = qkv[:, : heads * head_dim].contiguous()
            alone = backend.rotate_queries(unturned, head_dim, batch.positions, rotary)
        # The marker shows that no other slot was written.
        return queries, alone, *(stored.nan_to_num(99) for stored in keys_and_values(pages))

    # A key may round to either neighbour in the cache's type.
    assert_agrees(kernels, compute, max(tolerance, torch.finfo(kernels.dtype).eps))


def attend(backend, spans, heads, kv_heads, head_dim, window=None):
    """Attention for the spans, over a cache that holds their sequences and NaN everywhere else."""
    whole, pool = ragged_batch([(0, end) for _, end in spans], backend.device)
    pages = poisoned_pages(backend, pool, kv_heads, head_dim)
    width = (heads + 2 * kv_heads) * head_dim
    # A token's values depend on its sequence's length and its position alone.
    qkv = torch.cat([noise(end, width) for _, end in spans]).to(backend.device)
    if window:
        first_seen = torch.cat([torch.full((end,), start + 1 - window) for start, end in spans])
        qkv[whole.positions < first_seen.to(backend.device), heads * head_dim :] = torch.nan
    queries = backend.rotate_and_store(qkv, pages, whole, None).split([end for _, end in spans])
    fed = torch.cat([rows[start:] for rows, (start, _) in zip(queries, spans, strict=True)])
    batch, _ = ragged_batch(spans, backend.device)
    return backend.attention(fed, pages, batch, head_dim**-0.5, window)


def check_attention(kernels, tolerance, spans, *settings):
    assert_agrees(kernels, lambda b: attend(b, spans, *settings), tolerance)


def adapted_product(backend, numbers, rows=slice(None)):
    """Adapter 1 changes both matrices, 2 has pairs for two runs of outputs, and 3 is unknown."""
    layer, gate = (backend.pack(noise(200, 75, seed=n) / 9, noise(200)) for n in (1, 2))
    for matrix in (layer, gate):
        backend.adapt(matrix, 1, LowRank(noise(5, 75) * 1e-7, noise(200, 5) * 3e5))
    up = torch.block_diag(noise(70, 20), torch.empty(60, 0), noise(70, 3))
    backend.adapt(layer, 2, LowRank(noise(23, 75) / 30, up))
    adapters = Adapters(ints(numbers, backend.device)[rows], (1, 2, 3))
    x, residual = (noise(len(numbers), width).to(backend.device)[rows] for width in (75, 200))
    return backend.linear(
        x, layer, activation="tanh", gate=gate, residual=residual, adapters=adapters
    )


def check_adapters(kernels, tolerance):
    assert_agrees(kernels, lambda b: adapted_product(b, [0, 1, 2, 2, 3, 1, 2]), tolerance)


def attend_both_ways(backend, lengths, head_dim, reach, extras, rows=None):
    """Three heads. `extras` adds rotation and a bias."""
    qkv = torch.cat([noise(length, 9 * head_dim) for length in lengths]).to(backend.device)
    angles, bias = noise(400, head_dim // 2).to(backend.device), noise(3, 799).to(backend.device)
    added = (Rotary(angles.cos(), angles.sin()), bias) if extras else ()
    sequences = Sequences(np.array([0, *itertools.accumulate(lengths)], np.int32))
    how = SelfAttention(3, head_dim**-0.5, reach, *added)
    return backend.self_attention(qkv, sequences, rows or range(len(qkv)), how)


def check_self_attention(kernels, tolerance):
    for settings in SELF_ATTENTION_SETTINGS:
        assert_agrees(
            kernels, lambda b, how=settings: attend_both_ways(b, TEXT_LENGTHS, *how), tolerance
        )
