"""What is drawn, against exact distributions and against transformers' processors."""

import pytest
import scipy.stats
import torch
from transformers.generation import logits_process

from pipit_model.kernels.cpu.backend import variants
from pipit_model.kernels.formats import FLOAT32
from pipit_model.kernels.reference_sampling import uniform_noise
from pipit_model.kernels.sampling import SamplingParams
from pipit_model.kernels.sampling_state import Draws, SamplingState
from tests.support import sampling_cases
from tests.support.cpu_on_torch import CpuOnTorch
from tests.support.kernel_cases import CPU, ints, noise
from tests.support.plain_reference import PlainReference

KERNELS = CpuOnTorch(FLOAT32, 2, variants()[0])
REFERENCE = PlainReference(CPU, FLOAT32)
HISTORY = [3, 9, 9, 20, 20, 20]
PROMPT_LENGTH = 3


def exact_distribution(logits, params):
    scores, history = logits[None].double(), torch.tensor([HISTORY])
    for token, bias in params.logit_bias:
        scores[0, token] += bias
    penalise = logits_process.RepetitionPenaltyLogitsProcessor(params.repetition_penalty)
    counts = torch.bincount(history[0, PROMPT_LENGTH:], minlength=len(logits))
    scores = penalise(history, scores) - counts * params.frequency_penalty
    scores = (scores - (counts > 0) * params.presence_penalty) / params.temperature
    for warper in (
        logits_process.TopKLogitsWarper(params.top_k or len(logits)),
        logits_process.TopPLogitsWarper(params.top_p),
        logits_process.MinPLogitsWarper(params.min_p),
    ):
        scores = warper(history, scores)
    return scores[0].softmax(0)


def draw_with_seeds(kernels, logits, settings, count):
    params = [SamplingParams(seed=seed, **settings) for seed in range(count)]
    samples, _ = sampling_cases.sample_rows(
        kernels, logits.expand(count, -1), params, [HISTORY] * count, PROMPT_LENGTH
    )
    return samples.tokens


def assert_follows(tokens, probabilities):
    counts, possible = torch.bincount(tokens, minlength=len(probabilities)), probabilities > 0
    assert counts[~possible].sum() == 0
    expected = probabilities[possible].double() / probabilities.double().sum() * len(tokens)
    assert scipy.stats.chisquare(counts[possible], expected).pvalue > 1e-3


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"temperature": 0.7, "top_k": 12},
        {"temperature": 1.5, "top_p": 0.8},
        {"min_p": 0.2},
        {"temperature": 0.8, "top_k": 20, "top_p": 0.9, "min_p": 0.1},
        {"repetition_penalty": 1.8, "logit_bias": ((3, 2.0), (5, -1.0), (9, -2.0))},
        {"presence_penalty": -1.0, "frequency_penalty": 0.6},
    ],
    ids=str,
)
def test_frequencies_follow_the_exact_distribution(settings):
    logits = noise(40)
    tokens = draw_with_seeds(KERNELS, logits, settings, 6000)
    assert_follows(tokens, exact_distribution(logits, SamplingParams(**settings)))
    assert torch.equal(draw_with_seeds(REFERENCE, logits, settings, 100), tokens[:100])


def test_top_p_renormalises_what_it_keeps():
    logits = torch.tensor([0.5, 0.3, 0.2] + [1e-30] * 20).log()
    tokens = draw_with_seeds(KERNELS, logits, {"top_p": 0.7}, 6000)
    assert_follows(tokens, torch.tensor([0.625, 0.375] + [0] * 21))


def test_one_seed_draws_independently_from_position_to_position():
    count, logits = 6000, torch.tensor([0.5, 0.3, 0.2]).log()
    state = SamplingState(1, count, 3, KERNELS)
    state.assign(0, SamplingParams(seed=1), [0], 1)
    draws = Draws(ints([0] * count), ints(range(1, count + 1)))
    tokens = KERNELS.sample(logits.repeat(count, 1), state, draws).tokens
    assert_follows(
        tokens[::2] * 3 + tokens[1::2], torch.outer(logits.exp(), logits.exp()).flatten()
    )


def test_the_noise_is_splitmix64():
    def split_mix(state, index):
        z = (state + (index + 1) * 0x9E3779B97F4A7C15) % 2**64
        z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9 % 2**64
        z = (z ^ z >> 27) * 0x94D049BB133111EB % 2**64
        return z ^ z >> 31

    assert split_mix(0, 0) == 0xE220A8397B1DCDAF  # the generator's well-known first output
    key = split_mix(split_mix(2**63 - 1, 0), 77)
    expected = [((split_mix(key, token) >> 32) + 0.5) / 2**32 for token in range(50)]
    assert uniform_noise(2**63 - 1, 77, torch.arange(50)).tolist() == expected


def test_the_reference_passes_the_cases_that_backends_are_held_to():
    sampling_cases.check_bad_rows_fail_alone(REFERENCE)
    sampling_cases.check_several_draws_of_one_sequence(REFERENCE)
