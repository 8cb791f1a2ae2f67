# mypy: allow-untyped-decorators
"""The last stage of sampling: logprobs for the rows that asked for them."""

import triton
import triton.language as tl
from torch import Tensor

from pipit_model.kernels.cuda.launching import await_inputs, launch_options
from pipit_model.kernels.sampling import MAX_LOGPROBS, NO_TOKEN
from pipit_model.kernels.sampling_state import Draws, IntegerSetting, Samples, SamplingState

_BLOCK = tl.constexpr(4096)
_NO_TOKEN, _MAX_LOGPROBS = tl.constexpr(NO_TOKEN), tl.constexpr(MAX_LOGPROBS)
_INTEGERS, _LOGPROBS = (
    tl.constexpr(len(IntegerSetting)),
    tl.constexpr(IntegerSetting.LOGPROBS.value),
)


def report_logprobs(logits: Tensor, state: SamplingState, draws: Draws, samples: Samples) -> None:
    """Fills in the rest of `samples`, whose tokens are already drawn."""
    count, vocab = logits.shape
    _report[(count,)](
        logits,
        draws.rows,
        state.integers,
        samples.tokens,
        samples.logprobs,
        samples.top_ids,
        samples.top_logprobs,
        vocab,
        state.drawable,
        **launch_options(warps=16),
        num_stages=1,
    )


@triton.jit
def _report(
    logits: tl.tensor,
    rows: tl.tensor,
    integers: tl.tensor,
    tokens: tl.tensor,
    logprobs: tl.tensor,
    top_ids: tl.tensor,
    top_logprobs: tl.tensor,
    vocab: tl.tensor,
    drawable: tl.tensor,
    CHAINED: tl.constexpr,
) -> None:
    await_inputs(CHAINED)
    draw = tl.program_id(0).to(tl.int64)
    wanted = tl.load(integers + tl.load(rows + draw) * _INTEGERS + _LOGPROBS).to(tl.int32)
    chosen = tl.load(tokens + draw)
    if (wanted < 0) | (chosen == _NO_TOKEN):
        return

    logits += draw * vocab
    value, token = tl.full((), float("inf"), tl.float32), tl.zeros((), tl.int32)
    best, _ = _next_best(logits, vocab, value, token)
    total = tl.zeros((_BLOCK,), tl.float32)
    for first in range(0, vocab, _BLOCK):
        ids = first + tl.arange(0, _BLOCK)
        total += tl.exp(tl.load(logits + ids, ids < vocab, other=-float("inf")) - best)
    log_total = tl.log(tl.sum(total))
    tl.store(logprobs + draw, tl.load(logits + chosen) - best - log_total)
    for place in range(tl.minimum(wanted, drawable)):
        value, token = _next_best(logits, drawable, value, token)
        tl.store(top_ids + draw * _MAX_LOGPROBS + place, token)
        tl.store(top_logprobs + draw * _MAX_LOGPROBS + place, value - best - log_total)


@triton.jit
def _next_best(
    logits: tl.tensor, count: tl.tensor, last_value: tl.tensor, last_id: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """The logit and id that follow the given ones, from high to low with ties by id."""
    lead, leader = tl.full((_BLOCK,), -float("inf"), tl.float32), tl.zeros((_BLOCK,), tl.int32)
    for first in range(0, count, _BLOCK):
        ids = first + tl.arange(0, _BLOCK)
        value = tl.load(logits + ids, ids < count, other=-float("inf"))
        follows = (value < last_value) | ((value == last_value) & (ids > last_id))
        leads = follows & (value > lead)
        lead, leader = tl.where(leads, value, lead), tl.where(leads, ids, leader)
    best = tl.max(lead)
    return best, tl.min(tl.where(lead == best, leader, count))
