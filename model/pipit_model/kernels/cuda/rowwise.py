# mypy: allow-untyped-decorators
"""The kernels in which one program handles one token: embed, norm, and rotate-and-store."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from pipit_model.kernels.batch import Batch
from pipit_model.kernels.cuda.launching import await_inputs, launch_options
from pipit_model.kernels.cuda.matrix import Matrix, restore
from pipit_model.kernels.definitions import PAGE_TOKENS
from pipit_model.kernels.interface import Norm, Rotary
from pipit_model.kernels.torch_attention import KVPages

_PAGE_TOKENS = tl.constexpr(PAGE_TOKENS)


def block_for(size: int) -> int:
    """Triton's blocks are powers of two."""
    return 1 << (size - 1).bit_length()


def _warps_for(elements: int) -> int:
    return 4 if elements <= 2048 else 8


def embed(table: Matrix, ids: Tensor, residual: Tensor | None) -> Tensor:
    tokens, width = ids.shape[0], table.weight.shape[1]
    out = ids.new_empty((tokens, width), dtype=torch.float32)
    if tokens:
        _embed[(tokens,)](
            table.weight,
            table.scalings,
            ids,
            residual,
            out,
            width,
            block_for(width),
            **launch_options(),
        )
    return out


@triton.jit
def _embed(
    table: tl.tensor,
    scalings: tl.tensor,
    ids: tl.tensor,
    residual: tl.tensor,
    out: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    await_inputs(CHAINED)
    token, column = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    inside = column < WIDTH
    row = tl.load(ids + token).to(tl.int64)
    y = tl.load(table + row * WIDTH + column, inside).to(tl.float32)
    if scalings is not None:
        y = restore(y, scalings, WIDTH, column, inside, column, row, inside)
    if residual is not None:
        y += tl.load(residual + token * WIDTH + column, inside)
    tl.store(out + token * WIDTH + column, y, inside)


def normalise(x: Tensor, norm: Norm, dtype: torch.dtype) -> Tensor:
    tokens, width = x.shape
    out = x.new_empty((tokens, width), dtype=dtype)
    if tokens:
        _normalise[(tokens,)](
            x,
            norm.weight,
            norm.bias,
            out,
            float(norm.epsilon),
            norm.kind == "layer",
            width,
            block_for(width),
            **launch_options(warps=_warps_for(width)),
        )
    return out


@triton.jit
def _normalise(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    epsilon: tl.tensor,
    CENTRE: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    column = tl.arange(0, BLOCK)
    at, inside = tl.program_id(0).to(tl.int64) * WIDTH + column, column < WIDTH
    scale = tl.load(weight + column, inside)
    if bias is not None:
        shift = tl.load(bias + column, inside)
    await_inputs(CHAINED)
    y = tl.load(x + at, inside, other=0.0).to(tl.float32)
    if CENTRE:
        y = tl.where(inside, y - tl.sum(y) / WIDTH, 0.0)
    y = y * tl.rsqrt(tl.sum(y * y) / WIDTH + epsilon) * scale
    if bias is not None:
        y += shift
    tl.store(out + at, y, inside)


def rotate_and_store(qkv: Tensor, pages: KVPages, batch: Batch, rotary: Rotary | None) -> Tensor:
    _, kv_heads, _, head_dim = pages.keys.shape
    tokens, heads = qkv.shape[0], qkv.shape[1] // head_dim - 2 * kv_heads
    queries: Tensor = pages.keys.new_empty((tokens, heads * head_dim))
    query_norm, key_norm = (rotary.query_norm, rotary.key_norm) if rotary else (None, None)
    _rotate_and_store[(tokens,)](
        qkv,
        queries,
        pages.keys,
        pages.values,
        batch.positions,
        batch.slots,
        rotary.cos if rotary else None,
        rotary.sin if rotary else None,
        query_norm.weight if query_norm else None,
        key_norm.weight if key_norm else None,
        float(query_norm.epsilon) if query_norm else 0.0,
        float(key_norm.epsilon) if key_norm else 0.0,
        heads,
        kv_heads,
        head_dim,
        rotary.cos.shape[-1] if rotary else 0,
        block_for(heads),
        block_for(kv_heads),
        block_for(head_dim),
        **launch_options(warps=_warps_for(heads * head_dim)),
    )
    return queries


@triton.jit
def _rotate_and_store(
    qkv: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    positions: tl.tensor,
    slots: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    query_scale: tl.tensor,
    key_scale: tl.tensor,
    query_epsilon: tl.tensor,
    key_epsilon: tl.tensor,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    PAIRS: tl.constexpr,
    HEAD_BLOCK: tl.constexpr,
    KV_BLOCK: tl.constexpr,
    DIM_BLOCK: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    await_inputs(CHAINED)
    token = tl.program_id(0).to(tl.int64)
    position, slot = tl.load(positions + token), tl.load(slots + token).to(tl.int64)
    head, kv_head = tl.arange(0, HEAD_BLOCK)[:, None], tl.arange(0, KV_BLOCK)[:, None]
    dim = tl.arange(0, DIM_BLOCK)[None, :]
    is_query, is_kv = (head < HEADS) & (dim < DIM), (kv_head < KV_HEADS) & (dim < DIM)
    row = qkv + token * (HEADS + 2 * KV_HEADS) * DIM

    query_heads, key_heads = row + head * DIM, row + (HEADS + kv_head) * DIM
    query = _turn(
        query_heads, dim, is_query, position, cos, sin, query_scale, query_epsilon, DIM, PAIRS
    )
    key = _turn(key_heads, dim, is_kv, position, cos, sin, key_scale, key_epsilon, DIM, PAIRS)
    value = tl.load(key_heads + KV_HEADS * DIM + dim, is_kv)

    page, offset = slot // _PAGE_TOKENS, slot % _PAGE_TOKENS
    cache_at = ((page * KV_HEADS + kv_head) * _PAGE_TOKENS + offset) * DIM + dim
    tl.store(queries + (token * HEADS + head) * DIM + dim, query, is_query)
    tl.store(keys + cache_at, key, is_kv)
    tl.store(values + cache_at, value, is_kv)


@triton.jit
def _turn(
    heads: tl.tensor,  # [heads, 1] where each head starts
    dim: tl.tensor,  # [1, dims]
    inside: tl.tensor,
    position: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    scale: tl.tensor,
    epsilon: tl.tensor,
    DIM: tl.constexpr,
    PAIRS: tl.constexpr,
) -> tl.tensor:
    x = tl.load(heads + dim, inside, other=0.0).to(tl.float32)
    if cos is not None:
        is_low, has_dim = dim < PAIRS, dim < DIM
        partner_dim = tl.where(is_low, dim + PAIRS, dim - PAIRS)
        partner = tl.load(heads + partner_dim, inside, other=0.0).to(tl.float32)
        if scale is not None:
            shrink = tl.rsqrt(tl.sum(x * x, 1) / DIM + epsilon)[:, None]
            x = x * shrink * tl.load(scale + dim, has_dim, other=0.0)
            partner = partner * shrink * tl.load(scale + partner_dim, has_dim, other=0.0)
        angle_at = position.to(tl.int64) * PAIRS + dim % PAIRS
        partner = tl.where(is_low, -partner, partner)
        turned = x * tl.load(cos + angle_at) + partner * tl.load(sin + angle_at)
        x = tl.where(dim < 2 * PAIRS, turned, x)
    return x
