"""The definition of sampling, one row at a time.

The logits pass through the bias, the penalties and the mask, then temperature, top-k, top-p and
min-p. Tokens that tie at a cut-off all stay. The survivors then race: each waits an exponential
time divided by its weight, and the first to arrive is drawn with exactly its probability. The
waiting times depend only on (seed, position, token id), so no other request can change them.
"""

import torch
from torch import Tensor

from pipit_model.kernels.sampling import ESTIMATED_LOGPROB, NO_TOKEN
from pipit_model.kernels.sampling_state import (
    Draws,
    FloatSetting,
    IntegerSetting,
    Samples,
    SamplingState,
)

# SplitMix64's constants, as signed integers.
_GOLDEN = 0x9E3779B97F4A7C15 - 2**64
_MIX_1 = 0xBF58476D1CE4E5B9 - 2**64
_MIX_2 = 0x94D049BB133111EB - 2**64


def sample(logits: Tensor, state: SamplingState, draws: Draws) -> Samples:
    out = Samples.empty(len(logits), state.arrays)
    places = zip(draws.rows.tolist(), draws.positions.tolist(), strict=True)
    for index, (row, position) in enumerate(places):
        integers = state.integers[row].tolist()
        if not logits[index].isfinite().all():
            token = NO_TOKEN
        elif position < integers[IntegerSetting.PROMPT_LENGTH]:
            token = int(state.tokens[row, position])
        else:
            scores = penalise(logits[index, : state.drawable].clone(), state, row, position)
            if draws.masks is not None:
                ids = torch.arange(state.drawable, device=logits.device)
                scores[(draws.masks[index, ids // 32] >> ids % 32) & 1 == 0] = -torch.inf
            token = _draw(scores, state.floats[row].tolist(), integers, position)
            if integers[IntegerSetting.LOGPROBS] == ESTIMATED_LOGPROB:
                out.logprobs[index] = scores.log_softmax(0)[token]
        out.tokens[index] = token
        if token != NO_TOKEN and integers[IntegerSetting.LOGPROBS] >= 0:
            logprobs = logits[index].log_softmax(0)
            ranked = logits[index, : state.drawable].sort(descending=True, stable=True).indices
            top = ranked[: integers[IntegerSetting.LOGPROBS]]
            out.logprobs[index] = logprobs[token]
            out.top_ids[index, : len(top)] = top
            out.top_logprobs[index, : len(top)] = logprobs[top]
    drawn = out.tokens != NO_TOKEN
    state.tokens[draws.rows[drawn], draws.positions[drawn]] = out.tokens[drawn]
    return out


def penalise(scores: Tensor, state: SamplingState, row: int, position: int) -> Tensor:
    """In place."""
    floats, integers = state.floats[row], state.integers[row].tolist()
    biases = integers[IntegerSetting.BIAS_COUNT]
    scores[state.bias_ids[row, :biases]] += state.bias_values[row, :biases]
    # The repetition penalty looks at the prompt too (transformers); the other two do not (OpenAI).
    seen, penalty = state.tokens[row, :position], floats[FloatSetting.REPETITION_PENALTY]
    scores[seen] = torch.where(scores[seen] > 0, scores[seen] / penalty, scores[seen] * penalty)
    written, counts = seen[integers[IntegerSetting.PROMPT_LENGTH] :].unique(return_counts=True)
    scores[written] -= (
        counts * floats[FloatSetting.FREQUENCY_PENALTY] + floats[FloatSetting.PRESENCE_PENALTY]
    )
    return scores


def _draw(scores: Tensor, floats: list[float], integers: list[int], position: int) -> int:
    best = scores.max()
    if not best.isfinite():
        return NO_TOKEN
    if floats[FloatSetting.TEMPERATURE] == 0:
        return int(scores.argmax())
    weights = (
        ((scores - best) / floats[FloatSetting.TEMPERATURE]).exp().double()
    )  # the best has weight 1
    if integers[IntegerSetting.TOP_K]:
        weights[scores < scores.topk(integers[IntegerSetting.TOP_K]).values[-1]] = 0
    if floats[FloatSetting.TOP_P] < 1:
        ranked = scores.sort(descending=True)
        mass = weights[ranked.indices].cumsum(0)
        last = torch.searchsorted(mass, floats[FloatSetting.TOP_P] * mass[-1])
        weights[scores < ranked.values[last]] = 0
    weights[weights < floats[FloatSetting.MIN_P]] = 0
    alive = weights.nonzero()[:, 0]
    waits = -torch.log1p(-uniform_noise(integers[IntegerSetting.SEED], position, alive))
    return int(alive[(weights[alive] / waits).argmax()])


def uniform_noise(seed: Tensor | int, position: Tensor | int, token_ids: Tensor) -> Tensor:
    """A float64 in (0, 1) for each of the int64 `token_ids`."""
    key = _split_mix(_split_mix(torch.as_tensor(seed, device=token_ids.device), 0), position)
    return (_shift_right(_split_mix(key, token_ids), 32).double() + 0.5) / 2**32


def _split_mix(state: Tensor, index: Tensor | int) -> Tensor:
    """Output number `index` of the SplitMix64 generator that starts at `state`."""
    z = state + (torch.as_tensor(index, device=state.device) + 1) * _GOLDEN
    z = (z ^ _shift_right(z, 30)) * _MIX_1
    z = (z ^ _shift_right(z, 27)) * _MIX_2
    return z ^ _shift_right(z, 31)


def _shift_right(z: Tensor, bits: int) -> Tensor:
    """The unsigned shift, which torch lacks."""
    return (z >> bits) & ((1 << (64 - bits)) - 1)
