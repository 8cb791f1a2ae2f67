"""reference_sampling.py's draws for all rows at once, with one wait for the device."""

import torch
from torch import Tensor

from pipit_model.kernels.reference_sampling import penalise, uniform_noise
from pipit_model.kernels.sampling import MAX_LOGPROBS, NO_TOKEN
from pipit_model.kernels.sampling_state import (
    Draws,
    FloatSetting,
    IntegerSetting,
    Samples,
    SamplingState,
)

_VALUES_AT_ONCE = 1 << 22


def sample(logits: Tensor, state: SamplingState, draws: Draws) -> Samples:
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
        cuts = bool(
            counted[part, IntegerSetting.TOP_K].any() or (asked[part, FloatSetting.TOP_P] < 1).any()
        )
        at = part.to(logits.device)
        tokens[at] = _race(
            scores[at] - best[at, None], floats[at], integers[at], positions[at], cuts
        )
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


def _race(
    scores: Tensor, floats: Tensor, integers: Tensor, positions: Tensor, cuts: bool
) -> Tensor:
    """Draws from scores [S, V] whose best is 0. `cuts` says if any row has top-k or top-p."""
    weights = (scores / floats[:, FloatSetting.TEMPERATURE, None]).exp().double()
    if cuts:
        ranked, order = scores.sort(dim=1, descending=True)
        last = (integers[:, IntegerSetting.TOP_K, None] - 1) % scores.shape[1]
        weights.masked_fill_(scores < ranked.gather(1, last), 0)
        mass, share = weights.gather(1, order).cumsum(1), floats[:, FloatSetting.TOP_P, None]
        last = torch.searchsorted(mass, share * mass[:, -1:]).clamp(max=scores.shape[1] - 1)
        weights.masked_fill_((scores < ranked.gather(1, last)) & (share < 1), 0)
    weights.masked_fill_(weights < floats[:, FloatSetting.MIN_P, None], 0)
    ids = torch.arange(scores.shape[1], device=scores.device)
    waits = -torch.log1p(
        -uniform_noise(integers[:, IntegerSetting.SEED, None], positions[:, None], ids)
    )
    return (weights / waits).argmax(1)
