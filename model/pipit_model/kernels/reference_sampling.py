"""The definition of sampling.

The logits pass through the bias, the penalties and the mask, then temperature, top-k, top-p and
min-p. Tokens that tie at a cut-off all stay. The survivors then race: each waits an exponential
time divided by its weight, and the first to arrive is drawn with exactly its probability. The
waiting times depend only on (seed, position, token id), so no other request can change them.
"""

import torch
from torch import Tensor

from pipit_model.kernels.sampling import MAX_LOGPROBS, NO_TOKEN
from pipit_model.kernels.sampling_state import (
    Draws,
    FloatSetting,
    IntegerSetting,
    Samples,
    SamplingState,
)

_VALUES_AT_ONCE = 1 << 22

# SplitMix64's constants, as signed integers.
_GOLDEN = 0x9E3779B97F4A7C15 - 2**64
_MIX_1 = 0xBF58476D1CE4E5B9 - 2**64
_MIX_2 = 0x94D049BB133111EB - 2**64


def sample(logits: Tensor, state: SamplingState, draws: Draws) -> Samples:
    """All the rows at once, with one wait for the device."""
    out = Samples.empty(len(logits), state.arrays)
    rows, positions = draws.rows.long(), draws.positions.long()
    floats, integers = state.floats[rows], state.integers[rows]
    known = torch.cat([floats, integers, rows[:, None], positions[:, None]], 1).cpu()
    asked, counted = known[:, : len(FloatSetting)], known[:, len(FloatSetting) :]
    scores = logits[:, : state.drawable].clone()
    is_penalised = (asked[:, FloatSetting.REPETITION_PENALTY] != 1) | (
        counted[:, IntegerSetting.BIAS_COUNT] > 0
    )
    is_penalised |= asked[:, [FloatSetting.PRESENCE_PENALTY, FloatSetting.FREQUENCY_PENALTY]].any(1)
    for at in is_penalised.nonzero()[:, 0].tolist():
        penalise(scores[at], state, *counted[at, -2:].long().tolist())
    if draws.masks is not None:
        bits = draws.masks[:, :, None] >> torch.arange(32, dtype=torch.int32, device=logits.device)
        scores.masked_fill_(bits.flatten(1)[:, : state.drawable] & 1 == 0, -torch.inf)

    best, tokens = scores.max(1)
    drawing = asked[:, FloatSetting.TEMPERATURE].nonzero()[:, 0]
    for part in drawing.split(_VALUES_AT_ONCE // state.drawable + 1) if len(drawing) else ():
        largest_k = int(counted[part, IntegerSetting.TOP_K].max())
        has_top_p = bool((asked[part, FloatSetting.TOP_P] < 1).any())
        at = part.to(logits.device)
        relative = scores[at] - best[at, None]
        tokens[at] = _race(relative, floats[at], integers[at], positions[at], largest_k, has_top_p)
    tokens = torch.where(best.isfinite(), tokens, NO_TOKEN)
    stored = state.tokens[rows, positions]
    tokens = torch.where(positions < integers[:, IntegerSetting.PROMPT_LENGTH], stored, tokens)
    out.tokens.copy_(torch.where(logits.isfinite().all(1), tokens, NO_TOKEN))
    state.tokens[rows, positions] = torch.where(out.tokens == NO_TOKEN, stored, out.tokens)

    if len(scored := (counted[:, IntegerSetting.LOGPROBS] >= 0).nonzero()[:, 0].to(logits.device)):
        logprobs = logits[scored].log_softmax(1)
        ranked = logits[scored, : state.drawable].sort(dim=1, descending=True, stable=True).indices
        top, chosen = ranked[:, :MAX_LOGPROBS], out.tokens[scored, None].long().clamp(min=0)
        out.logprobs[scored] = logprobs.gather(1, chosen)[:, 0]
        out.top_ids[scored, : top.shape[1]] = top.int()
        out.top_logprobs[scored, : top.shape[1]] = logprobs.gather(1, top)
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


def _race(
    scores: Tensor,
    floats: Tensor,
    integers: Tensor,
    positions: Tensor,
    largest_k: int,
    has_top_p: bool,
) -> Tensor:
    """Draws from scores [S, V] whose best is 0. The last two arguments are about all the rows."""
    weights = (scores / floats[:, FloatSetting.TEMPERATURE, None]).exp().double()
    if largest_k:
        top_k = integers[:, IntegerSetting.TOP_K, None]
        least = scores.topk(largest_k).values.gather(1, (top_k - 1).clamp(min=0))
        weights.masked_fill_((scores < least) & (top_k > 0), 0)
    if has_top_p:
        ranked, order = scores.sort(dim=1, descending=True)
        mass, share = weights.gather(1, order).cumsum(1), floats[:, FloatSetting.TOP_P, None]
        last = torch.searchsorted(mass, share * mass[:, -1:]).clamp(max=scores.shape[1] - 1)
        weights.masked_fill_((scores < ranked.gather(1, last)) & (share < 1), 0)
    weights.masked_fill_(weights < floats[:, FloatSetting.MIN_P, None], 0)
    ids = torch.arange(scores.shape[1], device=scores.device)
    waits = -torch.log1p(
        -uniform_noise(integers[:, IntegerSetting.SEED, None], positions[:, None], ids)
    )
    return (weights / waits).argmax(1)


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
