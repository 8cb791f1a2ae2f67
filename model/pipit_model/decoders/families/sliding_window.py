"""Reads which layers look only at the latest tokens."""

from pipit_model.checkpoint.config import Config

FULL, SLIDING = "full_attention", "sliding_attention"


def read_layer_types(config: Config, layers: int, other: str = SLIDING) -> list[str] | None:
    kinds: list[str] | None = config.get("layer_types")
    if kinds is not None and not (
        isinstance(kinds, list)
        and len(kinds) == layers
        and all(kind in (FULL, other) for kind in kinds)
    ):
        raise config.error("layer_types", f"{FULL} or {other} for each layer")
    return kinds


def full_every(every: int, layers: int, other: str = SLIDING) -> list[str]:
    return [other if (n + 1) % every else FULL for n in range(layers)]
