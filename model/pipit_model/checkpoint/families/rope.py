"""Turns a config's RoPE settings into one frequency for each pair of a head's dimensions."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from pipit_model.checkpoint.config import Config

Frequencies = NDArray[np.float32]  # [head_dim / 2]; float32, as the model was trained


class Rope(NamedTuple):
    frequencies: tuple[float, ...]
    score_scale: float  # YaRN also sharpens the attention


class _Plain(NamedTuple):
    frequencies: Frequencies
    theta: float
    context: int


def read_rope(config: Config, head_dim: int, context: int) -> Rope:
    rope = config.section("rope_scaling" if config.get("rope_scaling") else "rope_parameters")
    for place in (config, rope):
        if place.positive("partial_rotary_factor", 1) != 1:
            raise place.error("partial_rotary_factor", "1, since Pipit rotates whole heads")
    config.refuse("rope_interleaved")
    if head_dim % 2:
        raise config.error("head_dim", "even")
    theta = rope.positive("rope_theta", config.positive("rope_theta", 10_000))
    if theta <= 1:
        raise (rope if "rope_theta" in rope.values else config).error("rope_theta", "above 1")
    exponents = np.arange(0, head_dim, 2, dtype=np.float32) / np.float32(head_dim)
    powers = np.array([theta ** float(exponent) for exponent in exponents], np.float32)
    scale = rope.choice("rope_type" if rope.get("rope_type") else "type", _SCALINGS, "default")
    frequencies, score_scale = scale(rope, _Plain(np.reciprocal(powers), theta, context))
    return Rope(tuple(frequencies.tolist()), score_scale)


def _unscaled(rope: Config, plain: _Plain) -> tuple[Frequencies, float]:
    return plain.frequencies, 1.0


def _linear(rope: Config, plain: _Plain) -> tuple[Frequencies, float]:
    return _slow_down(plain, rope.positive("factor"), np.ones_like(plain.frequencies)), 1.0


def _llama3(rope: Config, plain: _Plain) -> tuple[Frequencies, float]:
    low, high = rope.positive("low_freq_factor"), rope.positive("high_freq_factor")
    if high <= low:
        raise rope.error("high_freq_factor", "above low_freq_factor")
    trained = rope.size("original_max_position_embeddings", plain.context)
    turns = plain.frequencies * np.float32(trained / math.tau)
    return _slow_down(plain, rope.positive("factor"), (high - turns) / (high - low)), 1.0


def _yarn(rope: Config, plain: _Plain) -> tuple[Frequencies, float]:
    rope.refuse("mscale")
    rope.refuse("mscale_all_dim")
    trained = rope.size("original_max_position_embeddings", plain.context)
    factor, pairs = rope.positive("factor", plain.context / trained), len(plain.frequencies)

    def pair_that_makes(turns: float) -> float:
        return pairs * math.log(trained / (turns * math.tau), plain.theta)

    first = pair_that_makes(rope.positive("beta_fast", 32))
    last = pair_that_makes(rope.positive("beta_slow", 1))
    if rope.flag("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, 2 * pairs - 1)
    share = (np.arange(pairs, dtype=np.float32) - first) / ((last - first) or 0.001)
    sharpening = rope.positive("attention_factor", 1 + 0.1 * math.log(max(factor, 1)))
    return _slow_down(plain, factor, share), sharpening**2  # it scales queries and keys alike


def _slow_down(plain: _Plain, factor: float, share: NDArray[np.floating]) -> Frequencies:
    """Each frequency moves by its `share`, from 0 to 1, toward being `factor` times slower."""
    share = share.clip(0, 1)
    mixed = plain.frequencies / factor * share + plain.frequencies * (1 - share)
    return mixed.astype(np.float32)


_SCALINGS: dict[str, Callable[[Config, _Plain], tuple[Frequencies, float]]] = {
    "default": _unscaled,
    "dynamic": _unscaled,  # it sets in only past max_position_embeddings, where we stop
    "linear": _linear,
    "llama3": _llama3,
    "yarn": _yarn,
}
