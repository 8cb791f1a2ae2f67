"""The most memory that a language model's engine can take, from its config alone."""

from pipit_model.decoders.checkpoint import DecoderCheckpoint
from pipit_model.kernels.formats import usual_format
from pipit_server.engine.limits import EngineOptions, StateSizes, resolve_limits

_FASTEST_PACE = 2  # of any kernels, since larger steps need more pages for their windows


def weight_bytes(checkpoint: DecoderCheckpoint, device: str, dtype: str) -> int:
    return checkpoint.weight_bytes(checkpoint.formats[usual_format(device, dtype)])


def cache_bytes(
    checkpoint: DecoderCheckpoint, options: EngineOptions, device: str, room: int
) -> int:
    weights = checkpoint.formats[usual_format(device, options.dtype)]
    sizes = StateSizes.of(checkpoint.spec, weights)
    return resolve_limits(options, device, sizes, room, _FASTEST_PACE).state_bytes(sizes)
