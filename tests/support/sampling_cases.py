"""What any backend's sampler must do."""

import random

import torch

from pipit_model.kernels.sampling import MAX_LOGPROBS, NO_TOKEN, SamplingParams
from pipit_model.kernels.sampling_state import Draws, SamplingState
from tests.support.kernel_cases import CPU, ints, noise
from tests.support.plain_reference import PlainReference


def sample_rows(
    kernels, logits, params, histories=None, prompt_length=1, masks=None, drawable=None
):
    """Row i draws the token after histories[i] with params[i]. Returns the samples and state."""
    histories = histories or [[0]] * len(params)
    longest, device = max(map(len, histories)), kernels.device
    state = SamplingState(len(params), longest, drawable or logits.shape[1], kernels)
    for row, (sampling, history) in enumerate(zip(params, histories, strict=True)):
        state.assign(row, sampling, history, prompt_length)
    draws = Draws(
        ints(range(len(params)), device),
        ints([len(history) for history in histories], device),
        None if masks is None else masks.to(device),
    )
    return kernels.sample(logits.contiguous().to(device), state, draws), state


def random_params(rng, vocab):
    def maybe(*values, otherwise):
        return rng.choice(values) if rng.random() < 0.5 else otherwise

    biased = rng.sample(range(vocab), maybe(1, min(vocab, 7), otherwise=0))
    return SamplingParams(
        seed=rng.choice([0, 2**63 - 1, rng.getrandbits(63)]),
        temperature=maybe(0, 1e-40, 0.3, 0.8, 50, otherwise=1),
        top_k=maybe(1, 2, 40, vocab - 1, vocab + 5, otherwise=0),
        top_p=maybe(1e-9, 0.5, 0.95, otherwise=1),
        min_p=maybe(0.05, 0.5, 1, otherwise=0),
        repetition_penalty=maybe(0.5, 1.3, otherwise=1),
        presence_penalty=maybe(-2, 1.5, otherwise=0),
        frequency_penalty=maybe(-1, 0.7, otherwise=0),
        logit_bias=tuple((token, rng.choice([-100, 2.5, 6])) for token in biased),
        logprobs=maybe(0, 1, 5, MAX_LOGPROBS, otherwise=None),
    )


def check_sampling(kernels, vocab, rows, padding=0, masked=False, ties=False):
    """Rows with random settings draw the reference's tokens, and report its logprobs."""
    rng, drawable = random.Random(vocab), vocab - padding
    logits = noise(rows, vocab) * 3
    logits = logits.round() if ties else logits
    logits[:, drawable:] += 20
    params = [random_params(rng, drawable) for _ in range(rows)]
    # Penalties matter only if they fall on likely tokens.
    likely = logits[:, :drawable].topk(min(drawable, 6)).indices.tolist()
    histories = [rng.choices(tokens, k=rng.randint(3, 12)) for tokens in likely]
    words = (rows, -(-drawable // 32))
    bits = torch.randint(-(2**31), 2**31, words, generator=torch.Generator().manual_seed(0))
    masks = bits.int() | 1 if masked else None
    arguments = (logits, params, histories, 3, masks, drawable)

    result, state = sample_rows(kernels, *arguments)
    expected, expected_state = sample_rows(PlainReference(CPU, kernels.weights), *arguments)

    assert result.tokens.tolist() == expected.tokens.tolist()
    assert torch.equal(state.tokens.cpu(), expected_state.tokens)
    for row, sampling in enumerate(params):
        if sampling.logprobs is not None:
            top = (row, slice(min(sampling.logprobs, drawable)))
            assert result.top_ids[top].tolist() == expected.top_ids[top].tolist()
            for got, wanted in (
                (result.logprobs[row], expected.logprobs[row]),
                (result.top_logprobs[top], expected.top_logprobs[top]),
            ):
                torch.testing.assert_close(got.cpu(), wanted, rtol=1e-6, atol=1e-5)


def check_bad_rows_fail_alone(kernels):
    logits = noise(5, 70)
    logits[0, 69], logits[1, 3], logits[2, 0] = torch.nan, torch.inf, -torch.inf
    masks = torch.full((5, 3), -1, dtype=torch.int32)
    masks[3] = 0
    params = [SamplingParams(temperature=0, logprobs=1)] * 5
    samples, state = sample_rows(kernels, logits, params, masks=masks)
    best = int(logits[4].argmax())
    assert samples.tokens.tolist() == [NO_TOKEN] * 4 + [best]
    assert state.tokens[:, 1].tolist() == [0] * 4 + [best]


def check_several_draws_of_one_sequence(kernels):
    """Prompt positions are scored, and each later one is penalised for what precedes it alone."""
    logits = torch.tensor([[0.0, 5.0, 4.0, 3.0]]).repeat(4, 1).to(kernels.device)
    state = SamplingState(1, 8, 4, kernels)
    state.assign(0, SamplingParams(temperature=0, presence_penalty=2, logprobs=0), [1, 3, 1, 2], 2)
    draws = Draws(ints([0] * 4, kernels.device), ints([1, 2, 3, 4], kernels.device))
    samples = kernels.sample(logits, state, draws)
    assert samples.tokens.tolist() == [3, 1, 2, 1]
    expected = logits[0].log_softmax(0)[[3, 1, 2, 1]]
    torch.testing.assert_close(samples.logprobs, expected)
