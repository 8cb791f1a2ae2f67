"""Whole models: from a batch of texts or pictures to rows of float32 outputs."""

from collections.abc import Sized
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pipit_model.checkpoint.weights import copy_to
from pipit_model.decoders.decoder import Decoder
from pipit_model.decoders.roles import value_ranges
from pipit_model.encoders.checkpoint import DecoderBody, EncoderCheckpoint
from pipit_model.encoders.encoder import EncoderBlocks
from pipit_model.encoders.head import OutputHead
from pipit_model.encoders.layout import EncoderLayout, HeadLayout
from pipit_model.encoders.vit_checkpoint import VitCheckpoint
from pipit_model.inputs.texts import Ints, Texts
from pipit_model.kernels.arrays import Array
from pipit_model.kernels.batch import Batch, Sequences
from pipit_model.kernels.definitions import PAGE_TOKENS, Device
from pipit_model.kernels.formats import ValueRanges
from pipit_model.kernels.interface import Kernels
from pipit_model.kernels.selection import choose_kernels
from pipit_model.kernels.stages import Stages
from pipit_model.weight_cache.matrices import Packing, pack_now


class TextEncoder:
    def __init__(
        self, body: EncoderLayout, blocks: EncoderBlocks, head: OutputHead, kernels: Kernels[Any]
    ) -> None:
        self._encoder, self._head = blocks, head
        self._padding_id, self._kernels = body.padding_id, kernels
        self._scale = body.embedding_scale
        # Not packed, since a token's row would then be spread over hundreds of cache lines.
        self._tokens = kernels.from_host(body.tokens.read()[0], kernels.weights.dtype)
        self._types, self._positions = (
            copy_to(kernels, part.read()[0]) if part else None
            for part in (body.token_types, body.positions)
        )

    def weigh(self, texts: Texts) -> list[int]:
        return list(texts.starts.tolist())

    def run(self, parts: list[Texts]) -> Stages[NDArray[np.float32]]:
        texts, kernels = Texts.join(parts), self._kernels
        starts, by_token = texts.starts, np.vstack([texts.tokens, self._position_ids(texts)])
        ids, types, positions = kernels.from_host(by_token)
        x = kernels.astype(kernels.take_rows(self._tokens, ids), np.float32)  # [T, width]
        if self._scale != 1:
            x *= self._scale
        for table, rows in ((self._types, types), (self._positions, positions)):
            if table is not None:
                x += kernels.take_rows(table, rows)
        states = yield from self._encoder.forward(x, Sequences(starts))
        return self._head(states, starts[:-1] + texts.unpooled, starts[1:], starts[:-1])

    def _position_ids(self, texts: Texts) -> Ints:
        if self._padding_id is None:
            return texts.places
        counts, firsts = texts.tokens[0] != self._padding_id, texts.starts[:-1]
        so_far = counts.cumsum(dtype=np.int32)
        before = (so_far[firsts] - counts[firsts]).repeat(texts.lengths)
        places: Ints = (so_far - before) * counts + self._padding_id
        return places


class TextDecoder:
    """Each batch gets a new KV cache, so that a long text can be prefilled in stages."""

    def __init__(self, decoder: Decoder[Any], head: OutputHead, stage_tokens: int) -> None:
        self._decoder, self._head = decoder, head
        self._stage_tokens = stage_tokens

    def weigh(self, texts: Texts) -> list[int]:
        return [0, *(_pages(texts).cumsum() * PAGE_TOKENS).tolist()]

    def run(self, parts: list[Texts]) -> Stages[NDArray[np.float32]]:
        texts, decoder, states = Texts.join(parts), self._decoder, []
        ints = partial(decoder.kernels.from_host, dtype=np.int32)
        starts, places, pages = texts.starts, texts.places, _pages(texts)
        first_pages, cache = pages.cumsum() - pages, decoder.new_cache(int(pages.sum()))
        slots = places + first_pages.repeat(texts.lengths) * PAGE_TOKENS
        table = first_pages[:, None] + np.arange(pages.max()).clip(max=pages[:, None] - 1)
        if short := decoder.spec.short_length:
            places = places + np.where(texts.lengths > short, short, 0).repeat(texts.lengths)
        for first in range(0, len(places), self._stage_tokens):
            end = min(first + self._stage_tokens, len(places))
            span = slice(starts.searchsorted(first, "right") - 1, starts.searchsorted(end))
            bounds = np.append(starts[span].clip(first), end)
            ids = ints(texts.tokens[0, first:end])
            batch = Batch(
                positions=ints(places[first:end]),
                slots=ints(slots[first:end]),
                query_start=ints(bounds - first),
                kv_len=ints(bounds[1:] - starts[span]),
                block_table=ints(table[span]),
                sample_at=decoder.kernels.arange(end - first),
                max_query_len=int(np.diff(bounds).max()),
            )
            states.append(decoder.normed(decoder.forward(ids, batch, cache)))
            yield
        joined = decoder.kernels.concatenate(states)
        return self._head(joined, starts[:-1] + texts.unpooled, starts[1:], starts[:-1])


class PictureEncoder:
    def __init__(
        self,
        body: EncoderLayout,
        head: HeadLayout,
        kernels: Kernels[Any],
        stage_tokens: int,
        packing: Packing = pack_now,
    ) -> None:
        assert body.positions and body.class_token
        self._encoder = EncoderBlocks(body, kernels, stage_tokens, packing)
        self._head = OutputHead(head, kernels)
        self._kernels, (weight, bias) = kernels, body.tokens.read()
        self._patch = weight.shape[2:]
        self._projection = kernels.pack(weight.reshape(len(weight), -1), bias)
        self._class_token = copy_to(kernels, body.class_token.read()[0])  # [1, 1, width]
        self._positions = copy_to(kernels, body.positions.read()[0])  # [1, tokens, width]

    def weigh(self, pictures: Sized) -> range:
        tokens = self._positions.shape[1]
        return range(0, (len(pictures) + 1) * tokens, tokens)

    def run(self, parts: list[NDArray[np.float32]]) -> Stages[NDArray[np.float32]]:
        kernels, pictures = self._kernels, np.concatenate(parts)  # [N, C, H, W]
        count, (_, tokens, width) = len(pictures), self._positions.shape
        projected = kernels.linear(self._patches(kernels.from_host(pictures)), self._projection)
        x = kernels.empty((count, tokens, width), np.float32)
        x[:, :1], x[:, 1:] = self._class_token, projected.reshape(count, -1, width)
        x += self._positions
        bounds = np.array(self.weigh(pictures), np.int32)
        states = yield from self._encoder.forward(x.reshape(-1, width), Sequences(bounds))
        return self._head(states, bounds[:-1], bounds[1:], bounds[:-1])

    def _patches(self, pixels: Array) -> Array:
        """[N, C, H, W] -> [N * patches, C * height * width]. Pixels past the last are left out."""
        (count, channels, rows, columns), (height, width) = pixels.shape, self._patch
        down, across = rows // height, columns // width
        whole = pixels[:, :, : down * height, : across * width]
        grid = whole.reshape(count, channels, down, height, across, width)
        by_patch = grid.swapaxes(1, 2).swapaxes(3, 4).swapaxes(2, 3)  # [N, down, across, C, h, w]
        return self._kernels.contiguous(by_patch).reshape(count * down * across, -1)


def kernels_for(
    checkpoint: EncoderCheckpoint | VitCheckpoint,
    device: Device,
    dtype: str,
    threads: int,
) -> Kernels[Any]:
    dtype = "int8" if dtype == "int4" else dtype  # four bits would change its answers
    if isinstance(body := checkpoint.body, EncoderLayout):
        # On the CPU, float16 is only how weights are stored, so no activation can overflow it.
        if dtype == "auto" and body.has_outliers and device.type == "cpu":
            dtype = "float16"
        first = body.blocks[0]
        ranges = ValueRanges(
            saved_as=first.attention_out.weights[0].dtype,
            has_gates=first.ffn_gate is not None,
            overflows_float16=body.overflows_float16,
            has_large_keys=first.key_norm is not None,
        )
    else:
        ranges = value_ranges(body.spec, body.layout)
    return choose_kernels(device, dtype, threads, ranges)


def text_network(
    body: EncoderLayout | DecoderBody,
    head: HeadLayout,
    kernels: Kernels[Any],
    context: int,
    stage_tokens: int,
    packing: Packing = pack_now,
) -> TextEncoder | TextDecoder:
    if isinstance(body, EncoderLayout):
        body = replace(body, context_length=context)
        blocks = EncoderBlocks(body, kernels, stage_tokens, packing)
        return TextEncoder(body, blocks, OutputHead(head, kernels), kernels)
    spec = replace(body.spec, context_length=context)
    decoder = Decoder(spec, body.layout, kernels, generates=False, packing=packing)
    # A decoder pauses only after all its layers, so its stages have fewer tokens.
    return TextDecoder(decoder, OutputHead(head, kernels), max(stage_tokens // 4, 1))


def _pages(texts: Texts) -> Ints:
    return -(-texts.lengths // PAGE_TOKENS)
