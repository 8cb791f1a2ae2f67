"""The short head against the whole one, with the same noise."""

import itertools
import random
from dataclasses import replace
from unittest import mock

import pytest
import tokenizers
import torch

from benchmarks.divergence import load_decoder
from benchmarks.short_head import count_differences
from pipit_model.decoders.checkpoint import DecoderCheckpoint
from pipit_model.kernels import formats
from pipit_model.kernels.cpu.backend import variants
from pipit_model.kernels.formats import FORMATS, INT16, Role
from pipit_model.kernels.sampling import ESTIMATED_LOGPROB, NO_TOKEN, SamplingParams
from pipit_model.kernels.sampling_state import Draws, SamplingState
from pipit_server.bench.passages import PASSAGES
from tests.support import plain_reference
from tests.support.cpu_on_torch import CpuOnTorch
from tests.support.kernel_cases import ints, noise
from tests.support.sampling_cases import random_params

VOCAB, DRAWABLE, WIDTH = 5003, 4990, 300
WEIGHT, BIAS = noise(VOCAB, WIDTH) / 6, noise(VOCAB)
HEAD = Role(VOCAB, is_drawn_from=True)


@pytest.fixture(params=itertools.product(variants(), ["int16", "int8", "int4"]), ids="-".join)
def kernels(request):
    variant, dtype = request.param
    return CpuOnTorch(FORMATS[dtype], 2, variant)


def both_heads(kernels, bias):
    with mock.patch.object(formats, "SHORT_HEAD_FROM", VOCAB + 1):
        whole = kernels.pack(WEIGHT, bias, HEAD)
    return kernels.pack(WEIGHT, bias, HEAD), whole


def draw(kernels, head, x, params, masks=None, cap=None):
    """Every seventh row scores a token of its prompt. The histories hold likely tokens."""
    likely = (x @ WEIGHT[:DRAWABLE].T).nan_to_num().topk(4).indices.tolist()
    state = SamplingState(len(x), 4, DRAWABLE, kernels)
    for row, (settings, history) in enumerate(zip(params, likely, strict=True)):
        state.assign(row, settings, history, 4 if settings.seed % 7 == 3 else 1)
    return kernels.draw(x, head, state, Draws(ints(range(len(x))), ints([3] * len(x)), masks), cap)


@pytest.mark.parametrize(("allowed", "cap"), [(None, None), (0.5, None), (0.001, None), (None, 9)])
def test_it_gives_the_whole_heads_tokens_and_logprobs(kernels, allowed, cap):
    rng, x, masks = random.Random(0), noise(120, WIDTH), None
    params = [random_params(rng, DRAWABLE) for _ in x]
    x /= cap or 1
    if allowed:
        bits = noise(len(x), 156, 32).erf().abs() < allowed
        masks = (bits.long() << torch.arange(32)).sum(2).int() | 1
    short, whole = both_heads(kernels, BIAS)
    assert (short.rough is None, whole.rough is None) == (False, True)
    got, expected = (draw(kernels, head, x, params, masks, cap) for head in (short, whole))
    assert got.tokens.tolist() == expected.tokens.tolist()
    for row, settings in enumerate(params):
        if (top := settings.logprobs) is not None:
            assert got.logprobs[row] == expected.logprobs[row]
            assert torch.equal(got.top_ids[row, :top], expected.top_ids[row, :top])
            assert torch.equal(got.top_logprobs[row, :top], expected.top_logprobs[row, :top])


def test_its_layout_changes_no_logit_and_no_embedding(kernels):
    short, whole = both_heads(kernels, BIAS)
    for x in (noise(1, WIDTH), noise(55, WIDTH)):
        assert torch.equal(kernels.linear(x, short), kernels.linear(x, whole))
    ids = ints([0, 63, 64, VOCAB - 1])
    assert torch.equal(kernels.embed(short, ids), kernels.embed(whole, ids))


def test_even_a_wrong_first_pass_lets_neither_logprobs_nor_neighbours_change_a_token():
    kernels, rng, x = CpuOnTorch(INT16, 2, variants()[0]), random.Random(1), noise(40, WIDTH)
    right = kernels.pack(WEIGHT, BIAS, HEAD)
    wrong = replace(right, rough=kernels.pack(WEIGHT.flip(0), None, HEAD).rough)
    params = [replace(random_params(rng, DRAWABLE), logprobs=None) for _ in x]
    tokens = draw(kernels, wrong, x, params).tokens.tolist()
    assert tokens != draw(kernels, right, x, params).tokens.tolist()
    scored = [replace(settings, logprobs=3) for settings in params]
    assert draw(kernels, wrong, x, scored).tokens.tolist() == tokens
    assert [int(draw(kernels, wrong, x[[at]], [params[at]]).tokens) for at in range(40)] == tokens


def test_odd_rows_fail_or_tie_alone(kernels):
    x, masks = noise(4, WIDTH), torch.full((4, 156), -1, dtype=torch.int32)
    x[0, 5], x[1], masks[2] = torch.nan, 0, 0
    short, whole = both_heads(kernels, None)
    params = [SamplingParams(temperature=0)] * 4
    best = int(kernels.linear(x, whole)[3, :DRAWABLE].argmax())
    assert draw(kernels, short, x, params, masks).tokens.tolist() == [NO_TOKEN, 0, NO_TOKEN, best]


def test_floats_keep_the_whole_head():
    assert CpuOnTorch(FORMATS["float32"], 1, variants()[0]).pack(WEIGHT, None, HEAD).rough is None


@pytest.mark.slow
@pytest.mark.parametrize("model", ["gpt2", "smollm"])
def test_real_models_draw_the_same(request, model):
    folder = request.getfixturevalue(f"{model}_folder")
    ids = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json")).encode(PASSAGES[0]).ids
    decoder = load_decoder(DecoderCheckpoint.open(folder), "int16")
    assert count_differences(decoder, [ids]).total() == 0


def test_an_estimated_logprob_is_near_the_references_and_changes_no_token(kernels):
    x, (short, whole) = noise(20, WIDTH) * 2, both_heads(kernels, BIAS)
    plain = [SamplingParams(seed=7 * n, temperature=n % 2, top_k=40) for n in range(len(x))]
    estimating = [replace(params, logprobs=ESTIMATED_LOGPROB) for params in plain]

    def draw_as_the_reference(x, head, state, draws, cap):
        return plain_reference.sample(kernels.logits(x, head, cap), state, draws)

    with mock.patch.object(kernels, "draw", draw_as_the_reference):
        expected = draw(kernels, whole, x, estimating).logprobs
    torch.testing.assert_close(draw(kernels, whole, x, estimating).logprobs, expected)
    estimated = draw(kernels, short, x, estimating)
    assert estimated.tokens.equal(draw(kernels, short, x, plain).tokens)
    torch.testing.assert_close(estimated.logprobs, expected, atol=0.1, rtol=0)
