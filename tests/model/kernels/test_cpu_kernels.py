"""Every C variant that this machine can run, against the reference and against itself."""

import itertools
from dataclasses import replace

import numpy as np
import pytest
import torch

from pipit_model.kernels.cpu.backend import CpuKernels, variants
from pipit_model.kernels.formats import BFLOAT16, FLOAT16, FLOAT32, FORMATS, INT8, INT16
from pipit_model.kernels.interface import Norm
from pipit_model.kernels.recording import Recording
from tests.support import kernel_cases as cases
from tests.support import sampling_cases
from tests.support.cpu_on_torch import CpuOnTorch
from tests.support.kernel_cases import noise
from tests.support.plain_reference import PlainReference
from tests.support.rounding_reference import RoundingReference

TOLERANCE = 2e-5


def product_tolerance(kernels):
    """Beside int16 weights, activations are rounded to 13 bits, which the reference leaves out."""
    return 3e-3 if kernels.weights is INT16 else TOLERANCE


@pytest.fixture(params=itertools.product(variants(), FORMATS), ids="-".join)
def kernels(request):
    variant, dtype = request.param
    return CpuOnTorch(FORMATS[dtype], 2, variant)


def check_attention(kernels, compute):
    """A cache of integers is held against floats that were never rounded."""
    bits = kernels.weights.attention_bits
    expected = compute(PlainReference(cases.CPU, FLOAT32 if bits else kernels.weights))
    tolerance = {0: TOLERANCE, 16: 1e-3, 8: 5e-2}[bits]
    torch.testing.assert_close(compute(kernels), expected, rtol=tolerance, atol=tolerance)


@pytest.fixture(params=variants())
def sampler(request):
    return CpuOnTorch(FLOAT32, 2, request.param)


@pytest.mark.parametrize("rows", [0, 1, 2, 3, 4, 5, 6, 7, 13, 97])
def test_linear(kernels, rows):
    for inputs, outputs in [(1, 1), (33, 65), (600, 130)]:
        cases.check_linear(kernels, product_tolerance(kernels), rows, inputs, outputs)


@pytest.mark.parametrize("activation", [None, "gelu_tanh", "gelu", "relu", "silu", "tanh"])
@pytest.mark.parametrize("fused", [False, True])
def test_epilogues(kernels, activation, fused):
    cases.check_linear(kernels, product_tolerance(kernels), 7, 40, 75, activation, fused)


@pytest.mark.parametrize("activation", ["gelu_tanh", "gelu", "relu", "silu", "tanh"])
def test_activations_over_their_whole_range(sampler, activation):
    x = torch.cat(
        [torch.linspace(-12, 12, 2001), torch.tensor([-1e10, -200, 200, 1e10, torch.nan])]
    )
    results = [
        backend.linear(x[:, None], backend.pack(torch.ones(1, 1), None), activation=activation)
        for backend in (sampler, PlainReference(cases.CPU, FLOAT32))
    ]
    torch.testing.assert_close(*results, rtol=1e-6, atol=2e-6, equal_nan=True)


@pytest.mark.parametrize("variant", variants())
@pytest.mark.parametrize("largest", [1e-30, 1e-9, 0.999, 1, 7e4, 1e30, torch.inf])
def test_bfloat16_weights_of_any_size_stay_exact(variant, largest):
    kernels = CpuOnTorch(BFLOAT16, 2, variant)
    weight = torch.logspace(-9, 0, 200).view(20, 10) * min(largest, 1e30)
    weight[::2] *= -1
    weight[-1, -1] = largest
    weight = weight.bfloat16()
    table, expected = kernels.pack(weight, None), weight.float()
    assert torch.equal(kernels.embed(table, torch.arange(20, dtype=torch.int32)), expected)
    assert torch.equal(kernels.linear(torch.eye(10), table).T[:-1], expected[:-1])


def test_embed(kernels):
    cases.check_embed(kernels, 0, vocab=130, width=37)


@pytest.mark.parametrize("kind", ["layer", "rms"])
def test_norm(kernels, kind):
    for width in (2, 15, 16, 17, 768):
        cases.check_norm(kernels, TOLERANCE, kind, 5, width)


@pytest.mark.parametrize(("rotate", "head_norms"), [(False, False), (True, False), (True, True)])
@pytest.mark.parametrize("weights", [FLOAT32, FLOAT16, BFLOAT16], ids=lambda each: each.name)
@pytest.mark.parametrize("variant", variants())
def test_rotate_and_store(weights, variant, rotate, head_norms):
    kernels = CpuOnTorch(weights, 2, variant)
    for heads in [(2, 2, 64), (6, 2, 10), (4, 1, 80)]:
        cases.check_rotate_and_store(kernels, TOLERANCE, *heads, rotate, head_norms)
        cases.check_rotate_and_store(kernels, TOLERANCE, *heads, rotate, head_norms, pairs=3)


@pytest.mark.parametrize("heads", [(2, 2, 64), (9, 3, 64), (8, 1, 7), (2, 1, 80), (1, 1, 128)])
def test_attention(kernels, heads):
    decodes = [(end - 1, end) for end in (1, 15, 16, 17, 63, 64, 65, 128, 129, 300)]
    check_attention(kernels, lambda b: cases.attend(b, [(0, 33), *decodes, (14, 270)], *heads))


@pytest.mark.parametrize("variant", variants())
@pytest.mark.parametrize("heads", [(9, 3, 64), (8, 1, 7), (2, 1, 80), (1, 1, 128)])
def test_attention_in_bytes_is_off_only_by_its_rounding(variant, heads):
    spans = [(0, 33), (128, 129), (299, 300), (14, 270)]
    result, expected = (
        cases.attend(backend, spans, *heads)
        for backend in (CpuOnTorch(INT8, 2, variant), RoundingReference(INT8))
    )
    # Now and then a weight lies so near the middle of two bytes that it rounds the other way.
    errors = (result - expected).abs()
    assert errors.quantile(0.98) < TOLERANCE
    assert errors.max() < 1e-2


@pytest.mark.parametrize("window", [1, 3, 16, 17, 70])
def test_a_window_reads_nothing_older_and_has_the_same_bits_however_it_is_cut(kernels, window):
    spans = [(0, 33), (15, 16), (299, 300), (100, 150)]
    check_attention(kernels, lambda backend: cases.attend(backend, spans, 4, 2, 80, window))
    whole = cases.attend(kernels, [(0, 150)], 4, 2, 80, window)
    for start in (1, 85, 149):
        assert torch.equal(cases.attend(kernels, [(start, 150)], 4, 2, 80, window), whole[start:])


def test_each_row_gets_its_own_adapter_and_the_same_bits_as_alone(kernels):
    cases.check_adapters(
        kernels, TOLERANCE if kernels.weights is FLOAT32 else max(2e-2, product_tolerance(kernels))
    )
    numbers = [n * n % 7 % 4 for n in range(110)]
    together, other = (
        cases.adapted_product(kernels, numbers),
        CpuOnTorch(kernels.weights, 1, variants()[-1]),
    )
    for row in (0, 1, 3, 108):
        alone = cases.adapted_product(other, numbers, slice(row, row + 1))
        assert torch.equal(alone[0], together[row])


@pytest.mark.parametrize("vocab", [2, 17, 300, 50257])
@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize("ties", [False, True])
def test_sampling(sampler, vocab, masked, ties):
    rows = 24 if vocab > 1000 else 150
    sampling_cases.check_sampling(sampler, vocab, rows, vocab // 16, masked, ties)


def test_bad_rows_fail_alone(sampler):
    sampling_cases.check_bad_rows_fail_alone(sampler)


def test_several_draws_of_one_sequence(sampler):
    sampling_cases.check_several_draws_of_one_sequence(sampler)


def test_a_row_has_the_same_bits_in_any_batch_on_any_variant(kernels):
    x, weight, bias = noise(110, 700), noise(70, 700), noise(70)
    norm = Norm("layer", *noise(2, 700), 1e-5)

    def compute(backend, rows):
        layer = backend.pack(weight, bias)
        return backend.linear(backend.norm(rows, norm), layer, activation="gelu_tanh")

    together = compute(kernels, x)
    for size, threads, variant in itertools.product((1, 4, 9), (1, 3), variants()):
        backend = CpuOnTorch(kernels.weights, threads, variant)
        assert torch.equal(torch.cat([compute(backend, rows) for rows in x.split(size)]), together)


def test_attention_has_the_same_bits_in_prefill_and_decode(kernels):
    prefill = cases.attend(kernels, [(0, 290)], 4, 2, 24)
    for start in (1, 17, 127, 256, 289):
        in_company = cases.attend(kernels, [(start, 290), (3, 40)], 4, 2, 24)
        assert torch.equal(in_company[: 290 - start], prefill[start:])


def test_a_nan_token_does_not_reach_back_to_earlier_ones(kernels):
    batch, pool = cases.ragged_batch([(0, 5)])
    pages, qkv = cases.poisoned_pages(kernels, pool, 1, 16), noise(5, 48)
    qkv[3] = torch.nan
    out = kernels.attention(kernels.rotate_and_store(qkv, pages, batch, None), pages, batch, 1)
    assert out.isnan().any(1).tolist() == [False, False, False, True, True]


@pytest.mark.parametrize(("heads", "window"), [(2, None), (6, None), (2, 20), (2, 60)])
def test_sequences_that_share_pages_get_the_bits_that_they_get_alone(kernels, heads, window):
    # Pages in common with the others, the length, and the tokens fed.
    sequences = [(9, 148, 1), (9, 145, 1), (8, 168, 3), (9, 144, 1), (4, 158, 1), (9, 176, 9)] * 2
    tables = [
        [*range(common), *range(11 + 2 * b, 22 + 2 * b)][:11]
        for b, (common, _, _) in enumerate(sequences)
    ]

    def attend(backend, chosen=range(12)):
        [pages], slots = backend.new_cache(1, 44, 2, 24), cases.ints(range(44 * 16))
        batch, _ = cases.ragged_batch(
            [(sequences[b][1] - sequences[b][2], sequences[b][1]) for b in chosen]
        )
        backend.rotate_and_store(noise(44 * 16, 6 * 24), pages, replace(batch, slots=slots), None)
        batch = replace(batch, block_table=cases.ints([tables[b] for b in chosen]))
        queries = torch.cat([noise(sequences[b][2], heads * 24, seed=b) for b in chosen])
        return backend.attention(queries, pages, batch, 0.2, window)

    assert torch.equal(attend(kernels), torch.cat([attend(kernels, [b]) for b in range(12)]))
    check_attention(kernels, attend)


@pytest.mark.parametrize("weights", [INT16, INT8], ids=lambda each: each.name)
@pytest.mark.parametrize("size", [1e-12, 1e-3, 1e5, 1e15])
def test_a_cache_of_integers_holds_keys_and_values_of_any_size(weights, size):
    def compute(backend):
        batch, pool = cases.ragged_batch([(0, 140)])
        pages, qkv = cases.poisoned_pages(backend, pool, 1, 32), noise(140, 96)
        qkv *= torch.tensor([1 / size, size, size]).repeat_interleave(32)
        qkv[7, 32:] = 0
        queries = backend.rotate_and_store(qkv, pages, batch, None)
        return backend.attention(queries, pages, batch, 0.2) / size

    check_attention(CpuOnTorch(weights, 2, variants()[0]), compute)


def test_sixteen_bits_keep_keys_with_a_large_bias_better_than_float16():
    def attend(backend):
        batch, pool = cases.ragged_batch([(0, 200)])
        pages, qkv = cases.poisoned_pages(backend, pool, 1, 128), noise(200, 384)
        qkv[:, [5, 70]] += 30
        qkv[:, [128 + 5, 128 + 70]] += 300
        queries = backend.rotate_and_store(qkv, pages, batch, None)
        return backend.attention(queries, pages, batch, 128**-0.5)

    exact = attend(PlainReference(cases.CPU, FLOAT32))
    in_integers, in_floats = (attend(CpuOnTorch(f, 2, variants()[0])) for f in (INT16, FLOAT16))
    assert (in_integers - exact).norm() < (in_floats - exact).norm() / 4


@pytest.mark.parametrize("settings", cases.SELF_ATTENTION_SETTINGS)
def test_self_attention(kernels, settings):
    check_attention(kernels, lambda b: cases.attend_both_ways(b, cases.TEXT_LENGTHS, *settings))


@pytest.mark.parametrize("reach", [5, 400])
def test_self_attention_has_the_same_bits_however_its_rows_are_cut(kernels, reach):
    whole = cases.attend_both_ways(kernels, [9, 330, 40], 32, reach, True)
    other = CpuOnTorch(kernels.weights, 1, variants()[-1])
    spans = [range(*ends) for ends in itertools.pairwise([0, 4, 50, 51, 345, 379])]
    pieces = [cases.attend_both_ways(other, [9, 330, 40], 32, reach, True, rows) for rows in spans]
    assert torch.equal(torch.cat(pieces), whole)
    assert torch.equal(cases.attend_both_ways(other, [330], 32, reach, True), whole[9:339])


def test_a_recording_refuses_to_read_an_output_that_was_overwritten():
    sampler, ones = CpuKernels(FLOAT32, 1, variants()[0]), np.ones((1, 4), np.float32)
    memory, norm = np.empty((2, 1, 4), np.float32), Norm("rms", ones[0], None, 1e-5)
    with sampler.recording(Recording(lambda call, rows, width: memory[call % 2])):
        first = sampler.norm(ones, norm)
        sampler.norm(sampler.norm(first, norm), norm)
        with pytest.raises(RuntimeError, match="memory was reused"):
            sampler.norm(first, norm)


def test_many_small_weights_beside_a_large_one_still_count(kernels):
    batch, pool = cases.ragged_batch([(0, 128)])
    pages, qkv = cases.poisoned_pages(kernels, pool, 1, 16), torch.zeros(128, 48)
    qkv[:, 0], qkv[0, 16], qkv[:, 32:] = 1, 5.6, 1  # each of the others weighs 1/270 of the first
    out = kernels.attention(kernels.rotate_and_store(qkv, pages, batch, None), pages, batch, 1)
    torch.testing.assert_close(out, torch.ones(128, 16), rtol=0, atol=0.02)
