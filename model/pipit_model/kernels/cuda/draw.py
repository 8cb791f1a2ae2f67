# mypy: allow-untyped-decorators
"""The second stage of sampling: one program draws one row's token, with nothing sorted.

The k best tokens lie in the k groups with the best leaders, so top-k first lists
those groups, and then finds its cut-off there by bisection. Top-p needs no cut-off: the tokens
race, and if too much mass lies above the winner, the race is run again among the tokens above it.
Each token keeps its waiting time, so the first winner that is allowed is the reference's.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from pipit_model.kernels.cuda.launching import await_inputs, launch_options
from pipit_model.kernels.cuda.rowwise import block_for
from pipit_model.kernels.cuda.scores import GROUP, Scores
from pipit_model.kernels.sampling import NO_TOKEN
from pipit_model.kernels.sampling_state import Draws, FloatSetting, IntegerSetting, SamplingState

_NO_TOKEN = tl.constexpr(NO_TOKEN)
_FLOATS, _INTEGERS = tl.constexpr(len(FloatSetting)), tl.constexpr(len(IntegerSetting))
_TEMPERATURE = tl.constexpr(FloatSetting.TEMPERATURE.value)
_TOP_P, _MIN_P = tl.constexpr(FloatSetting.TOP_P.value), tl.constexpr(FloatSetting.MIN_P.value)
_SEED, _TOP_K = tl.constexpr(IntegerSetting.SEED.value), tl.constexpr(IntegerSetting.TOP_K.value)
_PROMPT_LENGTH = tl.constexpr(IntegerSetting.PROMPT_LENGTH.value)
_TOP_RANK = tl.constexpr(0x7F800000)  # the rank of infinity


def draw_tokens(scores: Scores, state: SamplingState, draws: Draws, tokens: Tensor) -> None:
    """Writes tokens [S], and records them in the state."""
    count, chunks = scores.chunk_best.shape
    _draw[(count,)](
        *scores,
        torch.empty_like(scores.group_best, dtype=torch.int32),
        draws.rows,
        draws.positions,
        state.tokens,
        state.floats,
        state.integers,
        tokens,
        state.tokens.shape[1],
        chunks,
        block_for(chunks),
        scores.values.shape[1] // chunks,
        **launch_options(warps=16),
        num_stages=1,
    )


@triton.jit(do_not_specialize=["history_width", "chunks"])
def _draw(
    scores: tl.tensor,
    chunk_best: tl.tensor,
    chunk_best_id: tl.tensor,
    group_best: tl.tensor,
    listed: tl.tensor,
    rows: tl.tensor,
    positions: tl.tensor,
    history: tl.tensor,
    floats: tl.tensor,
    integers: tl.tensor,
    tokens: tl.tensor,
    history_width: tl.tensor,
    chunks: tl.tensor,
    CHUNKS_BLOCK: tl.constexpr,
    CHUNK: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    await_inputs(CHAINED)
    draw = tl.program_id(0).to(tl.int64)
    row, position = tl.load(rows + draw).to(tl.int64), tl.load(positions + draw)
    scores += draw * chunks * CHUNK
    floats += row * _FLOATS
    integers += row * _INTEGERS
    recorded = history + row * history_width + position

    chunk = tl.arange(0, CHUNKS_BLOCK)
    bests = tl.load(chunk_best + draw * chunks + chunk, chunk < chunks, other=-float("inf"))
    best_ids = tl.load(chunk_best_id + draw * chunks + chunk, chunk < chunks, other=0)
    best = tl.max(bests)
    token = tl.min(tl.where(bests == best, best_ids, chunks * CHUNK))
    if tl.abs(best) == float("inf"):
        token = tl.full((), _NO_TOKEN, tl.int32)
    elif position < tl.load(integers + _PROMPT_LENGTH):
        token = tl.load(recorded)
    else:
        if tl.load(floats + _TEMPERATURE) > 0:
            groups, top_k = chunks * (CHUNK // GROUP), tl.load(integers + _TOP_K).to(tl.int32)
            group_best, listed = group_best + draw * groups, listed + draw * groups
            count = _list_groups(group_best, groups, top_k, listed, CHUNKS_BLOCK * CHUNK // GROUP)
            token = _sample((scores, listed, count), best, floats, integers, position, CHUNK)
        tl.store(recorded, token)
    tl.store(tokens + draw, token)


@triton.jit
def _list_groups(
    group_best: tl.tensor, groups: tl.tensor, k: tl.tensor, listed: tl.tensor, BLOCK: tl.constexpr
) -> tl.tensor:
    """Lists in order the groups that may hold one of the k best tokens, and says how many."""
    group = tl.arange(0, BLOCK)
    rank = _rank(tl.load(group_best + group, group < groups, other=-float("inf")))
    low, high = tl.full((), 1 - _TOP_RANK, tl.int32), tl.max(rank)
    # At least k groups reach `low`, or it lets all in. A few too many cost less than more turns.
    while (k > 0) & (low < high):
        middle = _midpoint(low, high)
        count = tl.sum((rank >= middle).to(tl.int32))
        low = tl.where(count >= k, middle, low)
        high = tl.where(count < k, middle - 1, tl.where(count <= k + k // 2, middle, high))
    is_listed = (rank >= low).to(tl.int32)
    tl.store(listed + tl.cumsum(is_listed) - 1, group, is_listed != 0)
    tl.debug_barrier()  # other threads read the list
    return tl.sum(is_listed)


@triton.jit
def _read(candidates: tl.tuple, first: tl.tensor, CHUNK: tl.constexpr) -> tuple[tl.tensor, ...]:
    """The ids and scores, each [CHUNK / GROUP, GROUP], of the listed groups from `first` on."""
    scores, listed, count = candidates
    entry = first + tl.arange(0, CHUNK // GROUP)[:, None]
    token = tl.load(listed + entry, entry < count, other=0) * GROUP + tl.arange(0, GROUP)[None, :]
    return token, tl.load(scores + token, entry < count, other=-float("inf"))


@triton.jit
def _sample(
    candidates: tl.tuple,  # the row's scores, its list of groups, and the length of that
    best: tl.tensor,
    floats: tl.tensor,
    integers: tl.tensor,
    position: tl.tensor,
    CHUNK: tl.constexpr,
) -> tl.tensor:
    temperature = tl.load(floats + _TEMPERATURE)
    top_p, min_p = tl.load(floats + _TOP_P), tl.load(floats + _MIN_P)
    top_k = tl.load(integers + _TOP_K).to(tl.int32)
    seed = tl.load(integers + _SEED).to(tl.uint64)
    key = _split_mix(_split_mix(seed, tl.zeros((), tl.int32)), position)

    cut_off = tl.full((), -_TOP_RANK, tl.int32)
    if top_k > 0:
        cut_off = _kth_rank(candidates, top_k, _rank(best), CHUNK)
    floor, winner = cut_off, tl.full((), _NO_TOKEN, tl.int32)
    while winner == _NO_TOKEN:  # the floor rises every time, and the best token is always allowed
        winner = _race(candidates, best, temperature, min_p, floor, key, CHUNK)
        if top_p < 1:
            floor = _rank(tl.load(candidates[0] + winner)) + 1
            above, total = _masses(candidates, best, temperature, floor, cut_off, CHUNK)
            winner = tl.where((above > 0) & (above >= top_p * total), _NO_TOKEN, winner)
    return winner


@triton.jit
def _rank(score: tl.tensor) -> tl.tensor:
    """An int32 that compares as the float does, with both zeros equal."""
    bits = score.to(tl.int32, bitcast=True)
    return tl.where(bits < 0, -(bits & 0x7FFFFFFF), bits)


@triton.jit
def _midpoint(low: tl.tensor, high: tl.tensor) -> tl.tensor:
    return ((low.to(tl.int64) + high.to(tl.int64) + 1) >> 1).to(tl.int32)


@triton.jit
def _kth_rank(
    candidates: tl.tuple, k: tl.tensor, high: tl.tensor, CHUNK: tl.constexpr
) -> tl.tensor:
    """The rank of the k-th best score, in at most 32 passes: the bounds jump to actual scores."""
    low = tl.full((), -_TOP_RANK, tl.int32)
    while low < high:
        middle = _midpoint(low, high)
        passed = tl.zeros((CHUNK // GROUP, GROUP), tl.int32)
        worst_in, best_out = passed + _TOP_RANK, passed - _TOP_RANK
        for first in range(0, candidates[2], CHUNK // GROUP):
            rank = _rank(_read(candidates, first, CHUNK)[1])
            is_in = rank >= middle
            passed += is_in.to(tl.int32)
            worst_in = tl.where(is_in, tl.minimum(worst_in, rank), worst_in)
            best_out = tl.where(is_in, best_out, tl.maximum(best_out, rank))
        count = tl.sum(passed)
        if count < k:
            high = tl.max(best_out)
        else:
            low = tl.min(worst_in)
            high = tl.where(count == k, low, high)
    return low


@triton.jit
def _masses(
    candidates: tl.tuple,
    best: tl.tensor,
    temperature: tl.tensor,
    high_floor: tl.tensor,
    low_floor: tl.tensor,
    CHUNK: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The total weight of the tokens from each of two ranks up."""
    above = tl.zeros((CHUNK // GROUP, GROUP), tl.float32)
    total = tl.zeros((CHUNK // GROUP, GROUP), tl.float32)
    for first in range(0, candidates[2], CHUNK // GROUP):
        _, score = _read(candidates, first, CHUNK)
        weight, rank = tl.exp((score - best) / temperature), _rank(score)
        above += tl.where(rank >= high_floor, weight, 0.0)
        total += tl.where(rank >= low_floor, weight, 0.0)
    return tl.sum(above), tl.sum(total)


@triton.jit
def _race(
    candidates: tl.tuple,
    best: tl.tensor,
    temperature: tl.tensor,
    min_p: tl.tensor,
    floor: tl.tensor,
    key: tl.tensor,
    CHUNK: tl.constexpr,
) -> tl.tensor:
    lead = tl.zeros((CHUNK // GROUP, GROUP), tl.float32)
    leader = tl.zeros((CHUNK // GROUP, GROUP), tl.int32)
    for first in range(0, candidates[2], CHUNK // GROUP):
        token, score = _read(candidates, first, CHUNK)
        weight = tl.exp((score - best) / temperature)
        runs = (_rank(score) >= floor) & ((weight >= min_p) | (score == best))
        speed = tl.where(runs, weight / _waiting_time(key, token), 0.0)
        leader = tl.where(speed > lead, token, leader)
        lead = tl.maximum(lead, speed)
    return tl.min(tl.where(lead == tl.max(lead), leader, 0x7FFFFFFF))


@triton.jit
def _waiting_time(key: tl.tensor, token: tl.tensor) -> tl.tensor:
    """-log(1 - u) for the reference's uniform noise u, accurate in float32 at both ends."""
    bits = (_split_mix(key, token) >> 32).to(tl.uint32)
    u = (bits.to(tl.float32) + 0.5) * 2.0**-32
    rest = ((bits ^ 0xFFFFFFFF).to(tl.float32) + 0.5) * 2.0**-32
    series = u * (1 + u * (1 / 2 + u * (1 / 3 + u * (1 / 4 + u * (1 / 5 + u * (1 / 6))))))
    return tl.where(u < 1 / 16, series, -tl.log(rest))


@triton.jit
def _split_mix(state: tl.tensor, index: tl.tensor) -> tl.tensor:
    """Output number `index` of the SplitMix64 generator that starts at the uint64 `state`."""
    z = state + (index + 1).to(tl.uint64) * 0x9E3779B97F4A7C15
    z = (z ^ (z >> 30)) * 0xBF58476D1CE4E5B9
    z = (z ^ (z >> 27)) * 0x94D049BB133111EB
    return z ^ (z >> 31)
