"""Turns a config's RoPE settings into one frequency for each pair of a head's dimensions."""

import math
from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from pipit_model.checkpoint.config import Config
from pipit_model.kernels.definitions import Rotation

Frequencies = NDArray[np.float32]  # [head_dim / 2]; float32, as the model was trained
_TRAINED = "original_max_position_embeddings"


class Rope(NamedTuple):
    rotation: Rotation
    short_length: int | None = None  # as in DecoderSpec


class _Plain(NamedTuple):
    powers: Frequencies  # their reciprocals
    theta: float
    context: int
    trained: int  # the context before it was stretched

    @property
    def frequencies(self) -> Frequencies:
        return np.reciprocal(self.powers)


def read_rope(
    config: Config,
    head_dim: int,
    context: int,
    *,
    may_be_partial: bool = False,
    names: Mapping[str, str] | None = None,
) -> Rope:
    """`names` has the types that a family allows, each with its usual name."""
    rope = config.section("rope_scaling" if config.get("rope_scaling") else "rope_parameters")
    place = config if rope.get("partial_rotary_factor") is None else rope
    share = place.positive("partial_rotary_factor", 1)
    if share != 1 and not may_be_partial:
        raise place.error("partial_rotary_factor", "1, since this family rotates whole heads")
    config.refuse("rope_interleaved")
    turned = int(head_dim * share)
    if turned % 2 or not 0 < turned <= head_dim:
        if share == 1:
            raise config.error("head_dim", "even")
        raise place.error(
            "partial_rotary_factor", f"an even part of a head's {head_dim} dimensions"
        )
    theta = rope.positive("rope_theta", config.positive("rope_theta", 10_000))
    if theta <= 1:
        raise (rope if "rope_theta" in rope.values else config).error("rope_theta", "above 1")
    exponents = np.arange(0, turned, 2, dtype=np.float32) / np.float32(turned)
    powers = np.array([theta ** float(exponent) for exponent in exponents], np.float32)
    trained = config.size(_TRAINED, rope.size(_TRAINED, context))
    scalings = {name: _SCALINGS[usual] for name, usual in names.items()} if names else _SCALINGS
    scale = rope.choice("rope_type" if rope.get("rope_type") else "type", scalings, "default")
    return scale(rope, _Plain(powers, theta, context, trained))


def _unscaled(rope: Config, plain: _Plain) -> Rope:
    return Rope(Rotation(tuple(plain.frequencies.tolist())))


def _linear(rope: Config, plain: _Plain) -> Rope:
    return Rope(Rotation(_slow_down(plain, rope.positive("factor"), np.ones_like(plain.powers))))


def _llama3(rope: Config, plain: _Plain) -> Rope:
    low, high = rope.positive("low_freq_factor"), rope.positive("high_freq_factor")
    if high <= low:
        raise rope.error("high_freq_factor", "above low_freq_factor")
    turns = plain.frequencies * np.float32(plain.trained / math.tau)
    return Rope(Rotation(_slow_down(plain, rope.positive("factor"), (high - turns) / (high - low))))


def _yarn(rope: Config, plain: _Plain) -> Rope:
    rope.refuse("mscale", "mscale_all_dim")
    trained = plain.trained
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
    return Rope(Rotation(_slow_down(plain, factor, share), sharpening))


def _longrope(rope: Config, plain: _Plain) -> Rope:
    def slowed_by(key: str) -> tuple[float, ...]:
        factors = rope.get(key)
        if not isinstance(factors, list) or len(factors) != len(plain.powers):
            raise rope.error(key, f"a list of {len(plain.powers)} numbers")
        checked = [Config(rope.path, {key: factor}).positive(key) for factor in factors]
        return tuple(np.reciprocal(np.array(checked, np.float32) * plain.powers).tolist())

    stretch = max(rope.positive("factor", plain.context / plain.trained), 1)
    usual = math.sqrt(1 + math.log(stretch, max(plain.trained, 2)))
    sharpening = rope.positive("attention_factor", usual)
    rotation = Rotation(slowed_by("short_factor"), sharpening, slowed_by("long_factor"))
    return Rope(rotation, plain.trained)


def _slow_down(plain: _Plain, factor: float, share: NDArray[np.floating]) -> tuple[float, ...]:
    """Each frequency moves by its `share`, from 0 to 1, toward being `factor` times slower."""
    share = share.clip(0, 1)
    mixed = plain.frequencies / factor * share + plain.frequencies * (1 - share)
    return tuple(mixed.astype(np.float32).tolist())


_SCALINGS: dict[str, Callable[[Config, _Plain], Rope]] = {
    "default": _unscaled,
    "dynamic": _unscaled,  # it sets in only past max_position_embeddings, where we stop
    "linear": _linear,
    "llama3": _llama3,
    "longrope": _longrope,
    "yarn": _yarn,
}
