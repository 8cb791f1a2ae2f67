"""The reference without its speed, for it and the other backends to be compared with.

It takes one sequence or one draw at a time, on no fused operation. It also holds every weight
format as the C kernels do.
"""

from itertools import pairwise

import torch

from pipit_model.kernels.definitions import PAGE_TOKENS, pages_for
from pipit_model.kernels.formats import ORDINARY
from pipit_model.kernels.reference import ReferenceKernels
from pipit_model.kernels.reference_sampling import penalise, uniform_noise
from pipit_model.kernels.sampling import ESTIMATED_LOGPROB, NO_TOKEN
from pipit_model.kernels.sampling_state import FloatSetting, IntegerSetting, Samples
from pipit_model.kernels.torch_arrays import torch_dtype
from pipit_model.kernels.torch_ops import turned
from pipit_model.kernels.torch_quantise import quantise
from pipit_model.kernels.torch_self_attention import score_offsets
from tests.support.quantise_rotated import round_rotated


def rounded(weights, weight, role=ORDINARY):
    """The values that a format holds for a weight [outputs, inputs] on the CPU."""
    if not weights.bits:
        return weight.to(torch_dtype(weights.dtype))
    parts = [
        round_rotated(rows, held.bits, role.input_sizes())
        if held.is_rotated
        else quantise(rows, held.bits).restored()
        for held, rows in weights.split(weight, role)
    ]
    return torch.cat(parts)


class PlainReference(ReferenceKernels):
    def rounded(self, weight, role=ORDINARY):
        return rounded(self.weights, weight, role)

    def attention(self, queries, pages, batch, scale, window=None):
        _, kv_heads, _, head_dim = pages.keys.shape
        out = torch.empty_like(queries)
        starts = batch.query_start.tolist()
        for sequence, length in enumerate(batch.kv_len.tolist()):
            rows = slice(starts[sequence], starts[sequence + 1])
            oldest = length - (rows.stop - rows.start)  # of its queries
            first = max(oldest + 1 - (window or length), 0)
            table = batch.block_table[sequence, first // PAGE_TOKENS : pages_for(length)]
            seen = slice(first % PAGE_TOKENS, first % PAGE_TOKENS + length - first)
            keys, values = (  # [kv_heads, length - first, head_dim]
                stored[table].transpose(0, 1).flatten(1, 2)[:, seen].float()
                for stored in (pages.keys, pages.values)
            )
            grouped = queries[rows].unflatten(1, (kv_heads, -1, head_dim))
            scores = torch.einsum("qhgd,hkd->hgqk", grouped, keys) * scale
            places = torch.arange(first, length, device=self.device)
            ages = places[oldest - first :, None] - places  # [queries, keys]
            unseen = (ages < 0) | (ages >= (window or length))
            weights = scores.masked_fill(unseen, -torch.inf).softmax(-1)
            out[rows] = torch.einsum("hgqk,hkd->qhgd", weights, values).flatten(1)
        return out

    def self_attention(self, qkv, sequences, rows, how):
        out = qkv.new_empty(len(rows), qkv.shape[1] // 3)
        for start, end in pairwise(sequences.starts.tolist()):
            first, last = max(start, rows.start), min(end, rows.stop)
            if first >= last:
                continue
            queries, keys, values = qkv[start:end].unflatten(1, (3, how.heads, -1)).unbind(1)
            places = torch.arange(end - start, device=self.device)
            if how.rotary:
                queries, keys = (turned(x, places, how.rotary) for x in (queries, keys))
            asked = slice(first - start, last - start)
            scores = torch.einsum("qhd,khd->hqk", queries[asked], keys) * how.scale
            weights = (scores + score_offsets(how, places[asked], places)).softmax(-1)
            mixed = torch.einsum("hqk,khd->qhd", weights, values)
            out[first - rows.start : last - rows.start] = mixed.flatten(1)
        return out

    def sample(self, logits, state, draws):
        return sample(logits, state, draws)


def sample(logits, state, draws):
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


def _draw(scores, floats, integers, position):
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
