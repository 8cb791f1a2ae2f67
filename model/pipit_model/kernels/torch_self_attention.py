"""An encoder's attention on torch's fused kernels, which need sequences of one length."""

from typing import NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.nn import functional

from pipit_model.kernels.batch import Sequences
from pipit_model.kernels.interface import SelfAttention
from pipit_model.kernels.torch_ops import turned

_QUERIES_AT_ONCE = 1024  # bounds the masks, which grow with the square of the length


class _PaddedGroup(NamedTuple):
    """Sequences within a factor of two in length, each filled up with its own last token."""

    tokens: Tensor  # [B, L]
    is_real: Tensor  # [B, 1, 1, L]
    real: Tensor  # [R] the places in tokens.flatten() that are not filler


_GROUPS = WeakKeyDictionary[Sequences, list[_PaddedGroup]]()  # every layer needs the same


def fused_self_attention(qkv: Tensor, sequences: Sequences, how: SelfAttention) -> Tensor:
    if sequences not in _GROUPS:
        _GROUPS[sequences] = _group(torch.as_tensor(sequences.starts).long(), qkv.device)
    out = qkv.new_empty(qkv.shape[0], qkv.shape[1] // 3)
    for group in _GROUPS[sequences]:
        out[group.tokens.flatten()[group.real]] = _attend(qkv, group, how)[group.real]
    return out


def score_offsets(how: SelfAttention, queries: Tensor, keys: Tensor) -> Tensor:
    """What the scaled scores of these places gain, as [heads or 1, queries, keys]."""
    distances = keys - queries[:, None]
    bias = how.bias
    gains = keys.new_zeros(1, 1, 1) if bias is None else bias[:, bias.shape[1] // 2 + distances]
    return torch.where(distances.abs() <= how.reach, gains.float(), -torch.inf)


def _group(starts: Tensor, device: torch.device) -> list[_PaddedGroup]:
    lengths, groups = starts.diff(), []
    sizes = torch.frexp((lengths - 1).clamp(min=15).float()).exponent
    for size in sizes[lengths > 0].unique():
        members = (sizes == size) & (lengths > 0)
        places, last = torch.arange(int(lengths[members].max())), lengths[members, None] - 1
        tokens, is_real = starts[:-1][members, None] + places.minimum(last), places <= last
        parts = tokens, is_real[:, None, None], is_real.flatten().nonzero()[:, 0]
        groups.append(_PaddedGroup(*(part.to(device) for part in parts)))
    return groups


def _attend(qkv: Tensor, group: _PaddedGroup, how: SelfAttention) -> Tensor:
    """[B * L, width]"""
    length = group.tokens.shape[1]
    places = torch.arange(length, device=qkv.device)
    queries, keys, values = qkv[group.tokens].unflatten(2, (3, how.heads, -1)).unbind(2)
    if how.rotary:
        queries, keys = (turned(x, places, how.rotary).to(qkv.dtype) for x in (queries, keys))
    queries, keys, values = (x.transpose(1, 2) for x in (queries, keys, values))  # [B, heads, L, D]
    mixed = []
    for first in range(0, length, _QUERIES_AT_ONCE):
        asked, mask = slice(first, first + _QUERIES_AT_ONCE), group.is_real
        if how.bias is not None or how.reach < length:
            offsets = score_offsets(how, places[asked], places).to(qkv.dtype)
            mask = torch.where(group.is_real, offsets, -torch.inf)
        mixed.append(
            functional.scaled_dot_product_attention(
                queries[:, :, asked], keys, values, mask, scale=how.scale
            )
        )
    return torch.cat(mixed, dim=2).transpose(1, 2).flatten(2).flatten(0, 1)
