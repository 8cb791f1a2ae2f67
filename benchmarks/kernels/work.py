"""What one call of a kernel must read and multiply, from the arguments that its binding takes."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from pipit_model.kernels.cpu.packing import Weights


class Work(NamedTuple):
    label: str
    bytes: float  # of weights and of the KV cache; activations are taken to be in the caches
    products: float  # multiply-adds, each weighted by its time in float32's


def work_of(name: str, arguments: tuple[Any, ...], has_vnni: bool) -> Work:
    if name == "linear":
        x, weights = arguments[:2]
        label = f"linear {weights.inputs} x {sum(part.outputs for part in _parts(weights))}"
        return _product(label, len(x), weights, has_vnni)
    if name == "draw":
        x, _, rough = arguments[:3]
        return _product("draw, by the short head", len(x), rough, has_vnni)
    if name == "attention":
        queries, stored, query_start, kv_len = arguments[:4]
        counts = np.diff(query_start)
        seen = int((counts * (kv_len - (counts - 1) / 2)).sum())  # keys, over all the queries
        item_bytes = stored.bits / 8 or stored.keys.itemsize
        read = 2 * int(kv_len.sum()) * stored.kv_heads * stored.head_dim * item_bytes
        return Work(name, read, 2 * seen * queries.shape[1] * _weight(stored.bits, has_vnni))
    if name == "self_attention":
        qkv, starts, _, bits = arguments[:4]
        seen, rows = int((np.diff(starts) ** 2).sum()), len(arguments[-1])
        products = 2 * seen * rows / len(qkv) * qkv.shape[1] / 3
        return Work(name, 0, products * _weight(bits, has_vnni))
    return Work(name, 0, 0)


def _product(label: str, rows: int, weights: Weights, has_vnni: bool) -> Work:
    read = products = 0.0
    for part in _parts(weights):
        read += part.items.nbytes + (part.scales.nbytes if part.bits else 0)
        products += rows * part.inputs * part.outputs * _weight(part.bits, has_vnni)
    return Work(label, read, products)


def _parts(weights: Weights | None) -> Iterator[Weights]:
    while weights:
        yield weights
        weights = weights.below


def _weight(bits: int, has_vnni: bool) -> float:
    """A vector holds two 16-bit products for each float, or four of bytes.

    Without VNNI, widening the sums of bytes takes a second multiplication.
    """
    if not bits:
        return 1
    return 1 / 4 if bits == 4 or (bits == 8 and has_vnni) else 1 / 2
