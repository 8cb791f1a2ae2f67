"""The reference, with activations rounded as the C kernels round them beside integer weights.

Without this, that rounding would hide any fault that is smaller than itself.
"""

from dataclasses import dataclass
from functools import partial

import numpy as np
import torch

from pipit_model.kernels.definitions import CPU, pages_for
from pipit_model.kernels.formats import BLOCK, ORDINARY, SPAN
from pipit_model.kernels.reference import TorchMatrix
from pipit_model.kernels.torch_quantise import centre_and_spread
from tests.support.plain_reference import PlainReference
from tests.support.quantise_rotated import _rotate, _round_block, _signs

LARGEST_INPUT = {4: 51, 8: 126}  # by the bits of the weights
RUN_TOKENS = 128
DITHER = (np.arange(RUN_TOKENS) * 79 % RUN_TOKENS - (RUN_TOKENS - 1) / 2) / RUN_TOKENS


def padded(columns, multiple):
    return np.pad(columns, ((0, -len(columns) % multiple), (0, 0)))


def rotated_back(columns):
    return _rotate(columns) / (len(columns) & -len(columns))


def in_bytes(columns, most, bounds_pairs):
    """The multiples of one scale for each column, which takes its largest value to `most`."""
    largest = np.abs(columns).max(0)
    if bounds_pairs:
        largest = np.maximum(largest, np.abs(columns[::2] + columns[1::2]).max(0))
    factor = (np.float32(most) / largest.clip(min=1e-30)).astype(np.float64)
    return np.rint(columns * factor) / factor


def byte_product(weight, bits, x):
    """x [T, inputs] times weight [outputs, inputs], with both rotated and rounded."""
    measured = centre_and_spread(weight, torch.empty(min(len(weight), 64), weight.shape[1]))
    centre, deviation = (figure.numpy()[:, None] for figure in measured)
    spread, inputs = np.sqrt(deviation) * _signs(len(centre))[:, None], x.numpy().T
    normal = (weight.float().numpy().T - centre) / spread
    out = inputs.T.astype(np.float64) @ centre
    for first in range(0, len(centre), BLOCK):
        block = slice(first, first + BLOCK)
        turned = _rotate(padded((inputs * spread)[block], SPAN))
        rounded = rotated_back(in_bytes(turned, LARGEST_INPUT[bits], bounds_pairs=bits == 8))
        with np.errstate(all="ignore"):
            out = out + rounded.T @ _round_block(padded(normal[block], SPAN), bits)
    return torch.from_numpy(out).float()


def byte_attention(queries, keys, values, is_seen, scale):
    """One head's [Q, head_dim], from keys and values [K, head_dim] and is_seen [Q, K]."""
    head_dim = queries.shape[1]
    queries, keys, values = (_rotate(padded(x.T, 16)) for x in (queries, keys, values))
    scores = rotated_back(in_bytes(queries, 126, True)).T @ rotated_back(in_bytes(keys, 126, False))
    # A value's scale is read off the bits of its largest item, and multiplies its weight.
    bits = np.abs(values).max(0).clip(min=2.0**-40).view(np.int32).astype(np.float32)
    sizes = 2 ** (bits * np.float32(2**-23) - np.float32(126.913)).astype(np.float64)  # [K]
    values = np.rint(values / sizes * 127) / 127
    weights = (
        torch.from_numpy(np.where(is_seen, scores * scale, -np.inf)).softmax(1).numpy() * sizes
    )
    for first in range(0, len(sizes), RUN_TOKENS):
        run = weights[:, first : first + RUN_TOKENS]
        step = run.max(1, keepdims=True).clip(min=1e-300) / 127
        run[:] = np.rint(run / step + DITHER[: run.shape[1]]) * step
    return rotated_back(values @ weights.T).T[:, :head_dim]


@dataclass(frozen=True)
class ByteMatrix(TorchMatrix):
    multiply: object = None

    def product(self, x):
        y = self.multiply(x) if len(x) else x.new_empty(0, len(self.weight))
        return y if self.bias is None else y + self.bias


class RoundingReference(PlainReference):
    """For matrices of the ordinary role, and attention without a window."""

    def __init__(self, weights):
        super().__init__(CPU, weights)
        self.attends_in_bytes = weights.attention_bits == 8
        if self.attends_in_bytes:
            self.dtype = torch.float32

    def pack(self, weight, bias, role=ORDINARY):
        plain = super().pack(weight, bias, role)
        if not self.weights.is_rotated:
            return plain
        multiply = partial(byte_product, weight, self.weights.bits)
        return ByteMatrix(plain.weight, plain.bias, multiply=multiply)

    def attention(self, queries, pages, batch, scale, window=None):
        if not self.attends_in_bytes:
            return super().attention(queries, pages, batch, scale, window)
        _, kv_heads, _, head_dim = pages.keys.shape
        heads = queries.unflatten(1, (-1, head_dim)).numpy()  # [T, heads, head_dim]
        out, starts = np.empty_like(heads), batch.query_start.tolist()
        for b, length in enumerate(batch.kv_len.tolist()):
            rows, table = slice(starts[b], starts[b + 1]), batch.block_table[b, : pages_for(length)]
            is_seen = np.tri(length, dtype=bool)[rows.start - rows.stop :]
            for head in range(heads.shape[1]):
                own = head * kv_heads // heads.shape[1]
                keys, values = (
                    stored[table, own].flatten(0, 1)[:length].numpy()
                    for stored in (pages.keys, pages.values)
                )
                out[rows, head] = byte_attention(heads[rows, head], keys, values, is_seen, scale)
        return torch.from_numpy(out).flatten(1)
