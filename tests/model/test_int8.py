"""How much 8-bit weights lose."""

import pytest
import tokenizers
import torch

from pipit_model.kernels.quantise import quantise
from pipit_model.sampling import SamplingParams
from pipit_server.engine.requests import Request
from tests.model.test_decoder import PROSE
from tests.support.engines import open_engine, run
from tests.support.kernel_cases import noise


def test_each_input_gets_a_grid_that_suits_its_own_weights():
    weight = noise(300, 520)
    weight[:, 7] = 5 + weight[:, 7] / 50
    weight[:, 8] *= 40
    error = (quantise(weight).restored() - weight).abs().amax(0)
    assert (error < weight.std(0) / 40).all()


@pytest.mark.parametrize("weight", [torch.zeros(3, 5), torch.ones(4, 300), noise(1, 9)])
def test_matrices_with_no_spread_are_exact(weight):
    assert torch.equal(quantise(weight).restored(), weight)


def test_a_nan_stays_in_its_own_output():
    weight = noise(50, 40)
    weight[3, 2] = torch.nan
    assert quantise(weight).restored().isnan().any(1).nonzero().tolist() == [[3]]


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
        alone = quantise(weight)
        torch.set_num_threads(5)
        shared = quantise(weight.T.contiguous().T)
    finally:
        torch.set_num_threads(threads)
    assert torch.equal(alone.restored(), shared.restored())
    torch.testing.assert_close(alone.centre, weight.mean(0))
    torch.testing.assert_close(alone.spread, weight.std(0, correction=0), rtol=1e-4, atol=0)
