"""Runs every kernel of a backend on one batch, for its results to be checked at each load."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from pipit_model.kernels.arrays import Array, HostArray
from pipit_model.kernels.batch import Adapters, Batch, Sequences
from pipit_model.kernels.definitions import PAGE_TOKENS, DeltaNet, Experts, pages_for
from pipit_model.kernels.interface import Kernels, LowRank, Mixture, Norm, Rotary, SelfAttention
from pipit_model.kernels.picture_windows import Axis, Window
from pipit_model.kernels.recurrence import DeltaRule
from pipit_model.kernels.sampling import SamplingParams
from pipit_model.kernels.sampling_state import Draws, SamplingState

Noise = Callable[..., HostArray]  # from a shape, float32 values with a deviation near 1

_MOST_EMBEDDINGS = 16384  # enough for the widest tile


class Sizes(NamedTuple):
    """The defaults are tiny, so that a start is quick."""

    width: int = 64
    heads: int = 4
    kv_heads: int = 2
    head_dim: int = 16
    ffn_width: int = 64
    vocab: int = 100
    tokens: int = 19  # of the longer of two sequences


class KernelMismatchError(Exception):
    pass


def exercise(kernels: Kernels[Any], sizes: Sizes, noise: Noise) -> dict[str, HostArray]:
    """Each kernel's result. They are float32, except for the tokens."""
    width, heads, kv_heads, head_dim, ffn_width, vocab, tokens = sizes

    def floats(values: HostArray) -> Array:
        return kernels.from_host(values, np.float32)

    def matrix(outputs: int, inputs: int = width, *, has_bias: bool = True) -> Any:
        weight = noise(outputs, inputs) / inputs**0.5
        return kernels.pack(weight, noise(outputs) if has_bias else None)

    def ints(values: Any) -> Array:
        return kernels.from_host(np.array(values, np.int32))

    # One sequence on pages in falling order, and one of a single token on page 0.
    page_list = list(range(pages_for(tokens), 0, -1))
    slots = [page_list[at // PAGE_TOKENS] * PAGE_TOKENS + at % PAGE_TOKENS for at in range(tokens)]
    batch = Batch(
        positions=ints([*range(tokens), 0]),
        slots=ints([*slots, 0]),
        query_start=ints([0, tokens, tokens + 1]),
        kv_len=ints([tokens, 1]),
        block_table=ints([page_list, [0] * len(page_list)]),
        sample_at=ints([tokens - 1, tokens]),
        max_query_len=tokens,
    )
    # In float64, since numpy's float32 functions differ between processors.
    angles, scale = noise(tokens, head_dim // 2).astype(np.float64), head_dim**-0.5
    rotary = Rotary(floats(np.cos(angles)), floats(np.sin(angles)))
    _, pages = kernels.new_cache(2, len(page_list) + 1, kv_heads, head_dim)
    embeddings = min(vocab, _MOST_EMBEDDINGS + vocab % 16)
    table = matrix(embeddings)
    x = kernels.embed(table, ints([5 * at % embeddings for at in range(tokens + 1)]))
    weight, bias = floats(noise(2, width))
    normed = kernels.norm(x, Norm("layer", weight, bias, 1e-5))
    qkv = kernels.linear(normed, matrix((heads + 2 * kv_heads) * head_dim))
    queries = kernels.rotate_and_store(qkv, pages, batch, rotary)
    mixed = kernels.attention(queries, pages, batch, scale)
    up, gate, down = matrix(ffn_width), matrix(ffn_width), matrix(width, ffn_width)
    wide = kernels.linear(normed, up, activation="silu", gate=gate)
    fused = kernels.linear(wide, down, residual=x)

    # A GPU decodes with other tiles, and splits the keys when the table of pages is long.
    end, long_table = ints([tokens]), ints([page_list + [0] * 100])
    last = Batch(end - 1, ints(slots[-1:]), ints([0, 1]), end, long_table, ints([0]), 1)
    decoded = kernels.attention(queries[tokens - 1 : tokens], pages, last, scale)
    one_row = kernels.linear(normed[:1], up, activation="gelu_tanh")

    windowed = kernels.attention(queries, pages, batch, scale, 3)
    kernels.adapt(gate, 1, LowRank(noise(2, width) / width**0.5, noise(ffn_width, 2)))
    adapted = kernels.linear(x, gate, adapters=Adapters(batch.positions % 2, (1,)))

    whole, how = Sequences(kernels.to_host(batch.query_start)), SelfAttention(heads, scale, tokens)
    states = floats(noise(tokens + 1, 3 * heads * head_dim))
    both_ways = kernels.self_attention(states, whole, range(tokens + 1), how)

    net = DeltaNet(key_heads=1, value_heads=2, key_dim=8, value_dim=8, taps=4)
    parts = noise(net.taps, net.channels), np.exp(noise(2), dtype=np.float64), noise(2), noise(8)
    taps, rate, shift, gain = map(floats, parts)
    recurrent = kernels.delta_rule(
        floats(noise(3, net.values + net.inputs)),
        kernels.new_slots(0, net),
        replace(last, query_start=ints([0, 3])),
        DeltaRule(net, taps, rate, shift, gain, 1e-6),
    )

    experts = tuple((matrix(32, 16, has_bias=False), matrix(16, 16, has_bias=False)) for _ in "abc")
    mixture = Mixture(Experts("silu", 3, 2, renormalises=True), floats(noise(3, 16)), experts)

    padded = Axis(3, before=1, after=1)
    pixels, square = floats(noise(1, 10, 10, 16)), Window(padded, padded)
    convolve = kernels.convolution(noise(16, 16, 3, 3) / 12, noise(16), square, (16, 10, 10))

    state = SamplingState(2, 4, vocab, kernels)
    state.assign(0, SamplingParams(seed=1, top_k=20, top_p=0.9, logprobs=2), [0, 1], 1)
    state.assign(1, SamplingParams(temperature=0, repetition_penalty=1.5, logprobs=2), [1], 1)
    samples = kernels.sample(floats(noise(2, vocab)), state, Draws(ints([0, 1]), ints([2, 1])))
    results = {
        "embed": x,
        "norm": normed,
        "linear": qkv,
        "rotate_and_store": queries,
        "attention": mixed,
        "fused linear": fused,
        "decode attention": decoded,
        "one-row linear": one_row,
        "the head's linear": kernels.linear(normed, table),
        "attention in a window": windowed,
        "adapted linear": adapted,
        "scale": kernels.scale(x, 0.5, normed),
        "self_attention": both_ways,
        "mix_experts": kernels.mix_experts(floats(noise(5, 16)), mixture),
        "delta_rule": recurrent,
        "convolution": convolve(pixels, None, pixels, True),
        "pool": kernels.pool(pixels, square, "mean", False),
        "combine": kernels.combine(pixels[0], pixels[0, :1], None, "hardswish"),
        "logprobs": samples.logprobs,
    }
    on_host = {name: kernels.to_host(kernels.astype(y, np.float32)) for name, y in results.items()}
    return on_host | {"sample": kernels.to_host(samples.tokens)}
