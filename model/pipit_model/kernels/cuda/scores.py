# mypy: allow-untyped-decorators
"""The first stage of sampling: logits become scores through the bias, penalties and mask."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from pipit_model.kernels.cuda.launching import await_inputs, launch_options
from pipit_model.kernels.sampling import MAX_LOGIT_BIASES
from pipit_model.kernels.sampling_state import Draws, FloatSetting, IntegerSetting, SamplingState

_CHUNK = 4096
GROUP = tl.constexpr(64)  # neighbouring tokens, which top-k can rule out together by their best
_LIST_BLOCK = tl.constexpr(256)
_FLOATS, _INTEGERS = tl.constexpr(len(FloatSetting)), tl.constexpr(len(IntegerSetting))
_BIASES = tl.constexpr(MAX_LOGIT_BIASES)
_REPETITION = tl.constexpr(FloatSetting.REPETITION_PENALTY.value)
_PRESENCE = tl.constexpr(FloatSetting.PRESENCE_PENALTY.value)
_FREQUENCY = tl.constexpr(FloatSetting.FREQUENCY_PENALTY.value)
_PROMPT_LENGTH = tl.constexpr(IntegerSetting.PROMPT_LENGTH.value)
_BIAS_COUNT = tl.constexpr(IntegerSetting.BIAS_COUNT.value)


class Scores(NamedTuple):
    values: Tensor  # [S, chunks * chunk size] float32, -inf for a token that cannot be drawn
    chunk_best: Tensor  # [S, chunks] float32, +inf if one of the chunk's logits is not finite
    chunk_best_id: Tensor  # [S, chunks] int32, the lowest of any that tie
    group_best: Tensor  # [S, chunks * chunk size / GROUP] float32


def compute_scores(logits: Tensor, state: SamplingState, draws: Draws) -> Scores:
    count, vocab = logits.shape
    chunks = -(-vocab // _CHUNK)
    scores = Scores(
        logits.new_empty((count, chunks * _CHUNK)),
        logits.new_empty((count, chunks)),
        logits.new_empty((count, chunks), dtype=torch.int32),
        logits.new_empty((count, chunks * _CHUNK // GROUP.value)),
    )
    _score[count, chunks](
        logits,
        draws.rows,
        draws.positions,
        # Not None, which would be another kernel to compile in the middle of serving.
        draws.rows if draws.masks is None else draws.masks,
        state.tokens,
        state.floats,
        state.integers,
        state.bias_ids,
        state.bias_values,
        torch.empty_like(scores.values, dtype=torch.int32),
        *scores,
        0 if draws.masks is None else draws.masks.shape[1],
        state.tokens.shape[1],
        vocab,
        state.drawable,
        _CHUNK,
        **launch_options(warps=8),
        num_stages=1,
    )
    return scores


@triton.jit(do_not_specialize=["mask_words", "history_width"])
def _score(
    logits: tl.tensor,
    rows: tl.tensor,
    positions: tl.tensor,
    masks: tl.tensor,
    history: tl.tensor,
    floats: tl.tensor,
    integers: tl.tensor,
    bias_ids: tl.tensor,
    bias_values: tl.tensor,
    tallies: tl.tensor,
    scores: tl.tensor,
    chunk_best: tl.tensor,
    chunk_best_id: tl.tensor,
    group_best: tl.tensor,
    mask_words: tl.tensor,
    history_width: tl.tensor,
    vocab: tl.tensor,
    drawable: tl.tensor,
    CHUNK: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    await_inputs(CHAINED)
    draw, chunk, chunks = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.num_programs(1)
    row, position = tl.load(rows + draw).to(tl.int64), tl.load(positions + draw)
    floats += row * _FLOATS
    integers += row * _INTEGERS
    scores += draw * chunks * CHUNK
    tallies += draw * chunks * CHUNK
    prompt_length = tl.load(integers + _PROMPT_LENGTH).to(tl.int32)
    biases = tl.load(integers + _BIAS_COUNT).to(tl.int32)
    repetition = tl.load(floats + _REPETITION)
    presence, frequency = tl.load(floats + _PRESENCE), tl.load(floats + _FREQUENCY)

    token = chunk * CHUNK + tl.arange(0, CHUNK)
    score = tl.load(logits + draw * vocab + token, token < vocab, other=0.0)
    is_finite = tl.abs(score) < float("inf")
    if position >= prompt_length:
        if biases > 0:
            first = row * _BIASES
            score += _spread_biases(bias_ids + first, bias_values + first, biases, scores, CHUNK)
        if (repetition != 1) | (presence != 0) | (frequency != 0):
            tally = _tally(history + row * history_width, position, prompt_length, tallies, CHUNK)
            repeated = tl.where(score > 0, tl.div_rn(score, repetition), score * repetition)
            score = tl.where(tally > 0, repeated, score)
            score -= tl.where(tally > 1, (tally >> 1).to(tl.float32) * frequency + presence, 0.0)
        if mask_words > 0:
            word = tl.load(masks + draw * mask_words + token // 32, token < drawable, other=0)
            score = tl.where((word >> (token % 32)) & 1 != 0, score, -float("inf"))
    score = tl.where(token < drawable, score, -float("inf"))
    score = tl.where(is_finite & (score == score), score, float("inf"))

    tl.store(scores + token, score)
    groups: tl.constexpr = CHUNK // GROUP
    bests = tl.max(tl.reshape(score, (groups, GROUP)), 1)
    tl.store(group_best + (draw * chunks + chunk) * groups + tl.arange(0, groups), bests)
    best = tl.max(bests)
    tl.store(chunk_best + draw * chunks + chunk, best)
    tl.store(chunk_best_id + draw * chunks + chunk, tl.min(tl.where(score == best, token, vocab)))


# Triton cannot scatter within registers, so these two go through the program's own chunk of a
# scratch row. Other threads of the program store what a thread loads: hence every barrier.


@triton.jit
def _spread_biases(
    ids: tl.tensor, values: tl.tensor, count: tl.tensor, scratch: tl.tensor, CHUNK: tl.constexpr
) -> tl.tensor:
    """[CHUNK]: each token's bias."""
    chunk = tl.program_id(1)
    cells = scratch + chunk * CHUNK + tl.arange(0, CHUNK)
    tl.store(cells, 0.0)
    tl.debug_barrier()
    for first in range(0, count, _LIST_BLOCK):
        entry = first + tl.arange(0, _LIST_BLOCK)
        listed = entry < count
        token = tl.load(ids + entry, listed, other=0)
        tl.store(
            scratch + token, tl.load(values + entry, listed), listed & (token // CHUNK == chunk)
        )
    tl.debug_barrier()
    spread = tl.load(cells, volatile=True)
    tl.debug_barrier()  # the caller overwrites the scratch
    return spread


@triton.jit
def _tally(
    history: tl.tensor,
    length: tl.tensor,
    prompt_length: tl.tensor,
    scratch: tl.tensor,
    CHUNK: tl.constexpr,
) -> tl.tensor:
    """[CHUNK]: twice a token's count in the output, plus one if it is in the prompt."""
    chunk = tl.program_id(1)
    cells = scratch + chunk * CHUNK + tl.arange(0, CHUNK)
    tl.store(cells, 0)
    tl.debug_barrier()
    for first in range(0, length, _LIST_BLOCK):
        place = first + tl.arange(0, _LIST_BLOCK)
        token = tl.load(history + place, place < length, other=0)
        is_own = (place < length) & (token // CHUNK == chunk)
        tl.atomic_or(scratch + token, 1, is_own & (place < prompt_length), sem="relaxed")
        tl.atomic_add(scratch + token, 2, is_own & (place >= prompt_length), sem="relaxed")
    tl.debug_barrier()
    return tl.load(cells, volatile=True)
