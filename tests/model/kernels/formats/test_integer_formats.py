"""How much integer weights lose, and that C rounds them as the definition does."""

import itertools

import pytest
import tokenizers
import torch

from benchmarks.divergence import divergences
from pipit_model.kernels.cpu.backend import variants
from pipit_model.kernels.formats import INT4, INT8, INT16
from pipit_model.kernels.sampling import SamplingParams
from pipit_model.kernels.torch_quantise import quantise
from pipit_server.bench.passages import PASSAGES
from pipit_server.engine.decoder.messages import Request
from tests.model.decoders.test_decoder import PROSE
from tests.support.cpu_on_torch import CpuOnTorch
from tests.support.engines import open_engine, run
from tests.support.kernel_cases import noise
from tests.support.plain_reference import rounded


def test_each_input_gets_a_grid_that_suits_its_own_weights():
    weight = noise(300, 520)
    weight[:, 7] = 5 + weight[:, 7] / 50
    weight[:, 8] *= 40
    error = (quantise(weight, 8).restored() - weight).abs().amax(0)
    assert (error < weight.std(0) / 40).all()


@pytest.mark.parametrize("weight", [torch.zeros(3, 5), torch.ones(4, 300), noise(1, 9)])
def test_matrices_with_no_spread_are_exact(weight):
    assert torch.equal(quantise(weight, 8).restored(), weight)


def test_a_nan_stays_in_its_own_output():
    weight = noise(50, 40)
    weight[3, 2] = torch.nan
    assert quantise(weight, 8).restored().isnan().any(1).nonzero().tolist() == [[3]]


@pytest.mark.slow
@pytest.mark.parametrize("model", ["gpt2", "smollm"])
def test_perplexity_stays_within_two_percent(request, model):
    folder = request.getfixturevalue(f"{model}_folder")
    ids = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json")).encode(PROSE).ids
    scoring = Request(0, ids, 1, SamplingParams(logprobs=0), score_prompt=True)
    exact, small = (
        torch.tensor(
            [e.chosen for e in run(open_engine(folder, dtype=d), scoring)[0].prompt_logprobs]
        )
        for d in ("float32", "int8")
    )
    assert not torch.equal(exact, small)
    assert (exact - small).mean().exp() == pytest.approx(1, abs=0.02)


def test_every_row_counts_toward_the_grid_whatever_the_threads_and_strides():
    weight = noise(3000, 300) + 100
    weight[1501] *= 3
    threads = torch.get_num_threads()
    try:
        torch.set_num_threads(1)
        alone = quantise(weight, 8)
        torch.set_num_threads(5)
        shared = quantise(weight.T.contiguous().T, 8)
    finally:
        torch.set_num_threads(threads)
    assert torch.equal(alone.restored(), shared.restored())
    torch.testing.assert_close(alone.centre, weight.mean(0))
    torch.testing.assert_close(alone.spread, weight.std(0, correction=0), rtol=1e-4, atol=0)


@pytest.mark.slow
@pytest.mark.parametrize(("model", "int8_limit"), [("gpt2", 0.002), ("smollm", 0.0045)])
def test_divergence_from_transformers_in_float32(request, model, int8_limit):
    folder = request.getfixturevalue(f"{model}_folder")
    measured = divergences(folder, [PROSE, PASSAGES[0]], ["int16", "int8"])
    assert 0 < measured["int16"] < 0.0001 < measured["int8"] < int8_limit


def restored_by(kernels, weight):
    return kernels.embed(kernels.pack(weight, None), torch.arange(len(weight), dtype=torch.int32))


@pytest.fixture(
    params=itertools.product([INT16, INT8, INT4], variants()), ids=lambda p: p[0].name + p[1]
)
def kernels(request):
    weights, variant = request.param
    return CpuOnTorch(weights, 3, variant)


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.float16, torch.bfloat16])
def test_c_rounds_any_checkpoint_as_the_definition_does(kernels, dtype):
    for shape in [(1, 1), (1, 9), (70, 1), (64, 256), (131, 523)]:
        weight = (noise(*shape) * noise(shape[1]).exp() + noise(shape[1], seed=1)).to(dtype)
        expected = rounded(kernels.weights, weight)
        spaced = weight.repeat_interleave(2, 1)[:, ::2]
        for strided in (weight, weight.T.contiguous().T, spaced):
            assert torch.equal(restored_by(kernels, strided), expected)


@pytest.mark.parametrize("odd", [0, 1e-42, 1e30, torch.inf, torch.nan])
def test_c_treats_odd_weights_as_the_definition_does(kernels, odd):
    one, everywhere = noise(50, 300), noise(50, 300) * odd
    one[0, 2] = odd
    for weight in (one, everywhere):
        expected = rounded(kernels.weights, weight)
        torch.testing.assert_close(
            restored_by(kernels, weight), expected, rtol=0, atol=0, equal_nan=True
        )


@pytest.mark.parametrize("weights", [INT8, INT4], ids=lambda each: each.name)
@pytest.mark.parametrize("variant", variants())
def test_the_largest_rotated_sums_do_not_overflow(weights, variant):
    """A lone input turns into a block that is all at the limit, and it meets every weight."""
    kernels, weight = CpuOnTorch(weights, 3, variant), noise(256, 256)
    weight[:, 0] += torch.eye(256)[0] * 1e3
    for x in (torch.eye(256), -torch.eye(256)[:6], torch.eye(256)[:1]):
        product = kernels.linear(x, kernels.pack(weight, None))
        torch.testing.assert_close(product, x @ rounded(weights, weight).T, rtol=1e-4, atol=1e-3)


@pytest.mark.parametrize("variant", variants())
def test_the_largest_sums_do_not_overflow(variant):
    kernels = CpuOnTorch(INT16, 3, variant)
    weight = torch.tensor([[1.0], [-1.0]]).expand(2, 1024)
    x = torch.tensor([[3.0], [-3.0]]).expand(2, 1024).repeat(20, 1)
    for rows in (x[:1], x[:6], x):
        product = kernels.linear(rows, kernels.pack(weight, None))
        torch.testing.assert_close(product, rows @ weight.T)


def test_an_odd_row_of_activations_stays_in_its_own_row(kernels):
    layer, x = kernels.pack(noise(70, 300), None), noise(5, 300)
    usual = kernels.linear(x, layer)
    x[1, 7], x[2, 299], x[3] = torch.nan, torch.inf, x[3] * 1e-38
    product = kernels.linear(x, layer)
    assert torch.equal(product[[0, 4]], usual[[0, 4]])
    assert not product[1:3].isfinite().any()
    assert product[3].abs().max() < 1e-35
