"""How large an engine is: what the user asked for, and what it gets."""

import logging
from dataclasses import dataclass

from pipit_model.kernels.definitions import PAGE_TOKENS, pages_for

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class EngineOptions:
    """None leaves a choice to the engine."""

    device: str = "auto"
    dtype: str = "auto"
    threads: int | None = None
    max_running: int | None = None
    step_tokens: int | None = None
    kv_cache_tokens: int | None = None
    context_length: int | None = None
    # On CUDA, sum in an order that does not depend on the batch. The C kernels always do.
    deterministic: bool = False
    speculation: bool = True  # only the CPU has arithmetic to spare for it
    no_weight_cache: bool = False


@dataclass(frozen=True)
class EngineLimits:
    max_running: int
    step_tokens: int  # the most tokens that one step feeds
    pages: int
    context_length: int  # never more than the pages hold, so any one request fits
    idle_pages: int | None = None  # the most that keep prefixes which no request is using
    short_length: int | None = None  # as in DecoderSpec


@dataclass(frozen=True)
class DeviceDefaults:
    max_running: int
    step_tokens: int
    pool_bytes: int  # the pool grows past this only to hold one whole context


DEFAULTS = {
    "cpu": DeviceDefaults(max_running=64, step_tokens=96, pool_bytes=512 << 20),
    "cuda": DeviceDefaults(max_running=256, step_tokens=4096, pool_bytes=16 << 30),
}

_STEP_TOKENS_PER_THREAD = 48  # so that a step takes about as long on any number of cores


class PoolTooLargeError(Exception):
    """The KV cache does not fit in the device's memory."""


def resolve_limits(
    options: EngineOptions,
    device: str,
    model_context: int,
    token_bytes: int,
    free_bytes: int,
    pace: int = 1,
) -> EngineLimits:
    """`free_bytes` is what the device has left beside the weights.

    `pace` is about how many times as fast as float32 arithmetic the products are.
    """
    defaults = DEFAULTS[device]
    max_running = options.max_running or defaults.max_running
    context = min(options.context_length or model_context, model_context)
    page_bytes = token_bytes * PAGE_TOKENS
    if options.kv_cache_tokens:
        pages = pages_for(options.kv_cache_tokens)
    else:
        one_context = pages_for(context)
        wanted = max(min(max_running * one_context, defaults.pool_bytes // page_bytes), one_context)
        pages = max(min(wanted, free_bytes // 2 // page_bytes), 1)
    if pages * page_bytes > free_bytes:
        raise PoolTooLargeError(
            f"a KV cache of {pages * PAGE_TOKENS:,} tokens needs {pages * page_bytes >> 20:,} MiB, "
            f"but {device} has {free_bytes >> 20:,} MiB free beside the weights: "
            "lower --kv-cache-tokens, or free some memory"
        )
    if pages * PAGE_TOKENS < context:
        logger.warning(
            "The context is capped from %d to the %d tokens that the KV cache holds. "
            "--kv-cache-tokens raises it.",
            context,
            pages * PAGE_TOKENS,
        )
        context = pages * PAGE_TOKENS
    # By default there is room for a full batch of streams, and for some prompt beside them.
    step_tokens = options.step_tokens or max(
        pace * max(defaults.step_tokens, _STEP_TOKENS_PER_THREAD * (options.threads or 1)),
        max_running + 32,
    )
    # The host's memory is taken only as pages are written, so old prefixes would fill it for good.
    is_frugal = device == "cpu" and not options.kv_cache_tokens
    idle_pages = max(pages // 4, pages_for(context)) if is_frugal else None
    return EngineLimits(max_running, step_tokens, pages, context, idle_pages)
