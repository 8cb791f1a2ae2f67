"""What a decoder's weights alone tell about which rounding errors matter.

A trained decoder makes a few values thousands of times larger than the rest, mostly at the first
token, which all later ones attend to. A few feed-forward rows make them, the attention's values
all but cancel them, and the last blocks take them out again.
"""

from collections import defaultdict
from dataclasses import replace
from functools import partial

import ml_dtypes
import numpy as np

from pipit_model.checkpoint.parts import Part, named_parts
from pipit_model.decoders.layout import AttentionLayout, DecoderLayout, DeltaNetLayout
from pipit_model.decoders.spec import Attention, DecoderSpec
from pipit_model.kernels.arrays import HostArray
from pipit_model.kernels.definitions import DeltaNet
from pipit_model.kernels.formats import Role, ValueRanges

_BLOCKS_FOR_EACH_SENSITIVE = 12


def find_roles(
    spec: DecoderSpec, layout: DecoderLayout, generates: bool = True
) -> dict[Part, Role]:
    """What quantisation should know of each matrix. A part that is not listed is ordinary."""
    roles: dict[Part, Role] = defaultdict(Role)
    whole = [layout.tokens, layout.positions, layout.head]
    last = min(2, len(layout.blocks) // _BLOCKS_FOR_EACH_SENSITIVE)
    for block in layout.blocks[len(layout.blocks) - last :]:
        whole += (part for _, part in named_parts(block) if len(part.shape) == 2)
    for layer, block in zip(spec.layers, layout.blocks, strict=True):
        norm_sizes = partial(_norm_sizes, block.mixer_norm, spec.norm_offset)
        match layer.mixer, block.mixer:
            case Attention() as mixer, AttentionLayout(qkv=qkv):
                values = mixer.kv_heads * mixer.head_dim if mixer.reads_layer is None else 0
                roles[qkv] = Role(values, norm_sizes)
            case DeltaNet() as sizes, DeltaNetLayout(projection=projection):
                # An error in a decay or a strength stays in the state for the tokens that follow.
                roles[projection] = Role(2 * sizes.value_heads, norm_sizes)
        for ffn in block.feed_forward.feed_forwards():
            roles[ffn.down] = Role(0, partial(_product_sizes, ffn.up, ffn.gate))
    if generates:
        final_sizes = partial(_norm_sizes, layout.final_norm, spec.norm_offset)
        roles[layout.head or layout.tokens] = Role(0, final_sizes, is_drawn_from=True)
    for part in filter(None, whole):
        roles[part] = replace(roles[part], sensitive_outputs=part.shape[0])
    return roles


def value_ranges(spec: DecoderSpec, layout: DecoderLayout) -> ValueRanges:
    # Rotary positions hide a bias in their slowest dimensions, where training lets it grow to
    # hundreds. The scales of a norm over keys can grow in the same way.
    has_large_keys = any(
        block.mixer.key_norm or (layer.mixer.rotation and block.mixer.qkv.biases)
        for layer, block in zip(spec.layers, layout.blocks, strict=True)
        if isinstance(layer.mixer, Attention) and isinstance(block.mixer, AttentionLayout)
    )
    first = layout.blocks[0]
    return ValueRanges(
        saved_as=first.mixer.out.weights[0].dtype,
        has_gates=first.feed_forward.feed_forwards()[0].gate is not None,
        overflows_float16=spec.overflows_float16,
        has_large_keys=has_large_keys,
    )


def _norm_sizes(norm: Part, offset: float) -> HostArray:
    return _relative_to_median(np.abs(norm.read()[0].astype(np.float64) + offset))


def _product_sizes(up: Part, gate: Part | None) -> HostArray:
    # Squared, because an outlying activation stands out far more than the rows that make it.
    return _relative_to_median((_row_lengths(up) * (_row_lengths(gate) if gate else 1)) ** 2)


def _row_lengths(part: Part) -> HostArray:
    weight = part.read()[0]
    lengths: HostArray = np.sqrt(np.einsum("oi,oi->o", weight, weight, dtype=np.float64))
    return lengths


def _relative_to_median(sizes: HostArray) -> HostArray:
    """Rounded coarsely, so that every processor gets the same whatever its order of summation."""
    with np.errstate(all="ignore"):
        relative = sizes / np.nanquantile(sizes, 0.5, method="lower")
    bounded: HostArray = np.nan_to_num(relative, nan=1).clip(0.05, 1e4).astype(np.float32)
    return bounded.astype(ml_dtypes.bfloat16).astype(np.float32)
