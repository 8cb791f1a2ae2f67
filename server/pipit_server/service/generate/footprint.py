"""The most memory that a language model's engine can take, from its config alone."""

from dataclasses import replace

from pipit_model.decoders.checkpoint import DecoderCheckpoint
from pipit_model.kernels.formats import usual_format
from pipit_server.engine.decoder.messages import DecoderRecipe
from pipit_server.engine.limits import EngineOptions, StateSizes, draft_options, resolve_limits

_FASTEST_PACE = 2  # of any kernels, since larger steps need more pages for their windows


def weight_bytes(checkpoint: DecoderCheckpoint, device: str, dtype: str) -> int:
    return checkpoint.weight_bytes(checkpoint.formats[usual_format(device, dtype)])


def fit_caches(recipe: DecoderRecipe, device: str, room: int) -> tuple[DecoderRecipe, int]:
    options = replace(recipe.options, room=room)
    size = _cache_bytes(recipe.checkpoint, options, device, room)
    if recipe.draft:
        size += _cache_bytes(recipe.draft, draft_options(options), device, room - size)
    return recipe._replace(options=options), size


def _cache_bytes(
    checkpoint: DecoderCheckpoint, options: EngineOptions, device: str, room: int
) -> int:
    weights = checkpoint.formats[usual_format(device, options.dtype)]
    sizes = StateSizes.of(checkpoint.spec, weights)
    return resolve_limits(options, device, sizes, room, _FASTEST_PACE).state_bytes(sizes)
