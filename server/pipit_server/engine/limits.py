"""How large an engine is: what the user asked for, and what it gets."""

from dataclasses import dataclass, field, replace
from typing import Self

from pipit_model.decoders.spec import DecoderSpec
from pipit_model.kernels.definitions import PAGE_TOKENS, pages_for
from pipit_model.kernels.formats import WeightFormat

MOST_DRAFTED = 8  # sequences for which a draft model guesses at once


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
    hang_seconds: float | None = None  # after which a grammar's idle process is replaced
    # The bytes that the ledger leaves for the caches. Engines are shared whatever it is.
    room: int | None = field(default=None, compare=False)


def draft_options(options: EngineOptions) -> EngineOptions:
    return replace(options, dtype="int4", max_running=MOST_DRAFTED, kv_cache_tokens=None)


@dataclass(frozen=True)
class StateSizes:
    """What a model keeps for a sequence."""

    context_length: int
    token_bytes: int  # in the KV cache
    window: int | None = None
    window_bytes: int = 0  # the part of `token_bytes` that only the last `window` tokens need
    recurrent_bytes: int = 0  # whatever the length

    @classmethod
    def of(cls, spec: DecoderSpec, weights: WeightFormat) -> Self:
        return cls(
            context_length=spec.context_length,
            token_bytes=spec.kv_bytes_per_token(weights.kv_bytes),
            window=spec.window,
            window_bytes=spec.kv_bytes_per_token(weights.kv_bytes, only_in_windows=True),
            recurrent_bytes=spec.recurrent_bytes,
        )


@dataclass(frozen=True)
class WindowLimits:
    """Layers with a sliding window have a pool of their own, since they need only recent pages."""

    tokens: int  # in the window
    pages: int
    sequence_pages: int  # the most that one sequence holds: a window and a step
    idle_pages: int | None = None


@dataclass(frozen=True)
class EngineLimits:
    max_running: int
    step_tokens: int  # the most tokens that one step feeds
    pages: int
    context_length: int  # never more than the pages hold, so any one request fits
    idle_pages: int | None = None  # the most that keep prefixes which no request is using
    short_length: int | None = None  # as in DecoderSpec
    window: WindowLimits | None = None
    snapshots: int = 0  # how many copies of recurrent state are cached; 0 if the model has none

    def cache_bytes(self, sizes: StateSizes) -> int:
        freed = self.pages - self.window.pages if self.window else 0
        return (self.pages * sizes.token_bytes - freed * sizes.window_bytes) * PAGE_TOKENS

    def state_bytes(self, sizes: StateSizes) -> int:
        """The KV cache and all recurrent state."""
        return self.cache_bytes(sizes) + (self.max_running + self.snapshots) * sizes.recurrent_bytes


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
_LEAST_WINDOWS = 16  # that a pool has room for, so that prefixes stay cached with a small batch
_FEWEST_SNAPSHOTS, _MOST_SNAPSHOTS = 8, 512


class PoolTooLargeError(Exception):
    """The KV cache does not fit in the device's memory."""


def resolve_limits(
    options: EngineOptions, device: str, sizes: StateSizes, free_bytes: int, pace: int = 1
) -> EngineLimits:
    """`free_bytes` is what the device has left beside the weights.

    `pace` is about how many times as fast as float32 arithmetic the products are.
    """
    defaults = DEFAULTS[device]
    max_running, snapshots = options.max_running or defaults.max_running, 0
    if sizes.recurrent_bytes:
        max_running, snapshots = _count_slots(options, device, sizes, free_bytes)
        free_bytes -= (max_running + snapshots) * sizes.recurrent_bytes
    context = min(options.context_length or sizes.context_length, sizes.context_length)
    # By default there is room for a full batch of streams, and for some prompt beside them.
    step_tokens = options.step_tokens or max(
        pace * max(defaults.step_tokens, _STEP_TOKENS_PER_THREAD * (options.threads or 1)),
        max_running + 32,
    )
    page_bytes, budget = sizes.token_bytes * PAGE_TOKENS, None
    if options.kv_cache_tokens:
        pages = pages_for(options.kv_cache_tokens)
    else:
        one_context, budget = pages_for(context), free_bytes // 2
        pages = max(min(max_running * one_context, defaults.pool_bytes // page_bytes), one_context)
    limits = EngineLimits(max_running, step_tokens, pages, context, snapshots=snapshots)
    if (window := sizes.window) and window < context:
        useful = max(max_running, _LEAST_WINDOWS) * (pages_for(window) + 1) + pages_for(step_tokens)
        one_sequence = pages_for(window + step_tokens) + 1
        limits = replace(limits, window=WindowLimits(window, min(pages, useful), one_sequence))
    if budget is not None and limits.cache_bytes(sizes) > budget:
        limits = _shrink(limits, budget // PAGE_TOKENS, sizes)
    tokens = limits.pages * PAGE_TOKENS
    if (needed := limits.cache_bytes(sizes)) > free_bytes:
        raise PoolTooLargeError(
            f"a KV cache of {tokens:,} tokens needs {needed >> 20:,} MiB, "
            f"but {device} has {free_bytes >> 20:,} MiB free beside the weights: "
            "lower --kv-cache-tokens, or free some memory"
        )
    limits = replace(limits, context_length=min(context, tokens))
    # The host's memory is taken only as pages are written, so old prefixes would fill it for good.
    return _with_few_idle_pages(limits) if device == "cpu" and budget is not None else limits


def _shrink(limits: EngineLimits, budget: int, sizes: StateSizes) -> EngineLimits:
    """So that the pools take `budget` bytes for each token of a page."""
    token_bytes, window_bytes = sizes.token_bytes, sizes.window_bytes
    one_pool = max(budget // token_bytes, 1)
    window, full_bytes = limits.window, token_bytes - window_bytes
    if window is None or one_pool <= window.sequence_pages:
        return replace(limits, pages=one_pool, window=None)
    # The windows get what the other layers leave, or half, or at least what one sequence needs.
    share = max(budget - limits.pages * full_bytes, budget // 2) // window_bytes
    window_pages = min(max(share, window.sequence_pages), window.pages, one_pool)
    left = budget - window_pages * window_bytes
    pages = min(limits.pages, left // full_bytes) if full_bytes else limits.pages
    return replace(limits, pages=pages, window=replace(window, pages=window_pages))


def _with_few_idle_pages(limits: EngineLimits) -> EngineLimits:
    if window := limits.window:
        window = replace(window, idle_pages=max(window.pages // 4, 2 * window.sequence_pages))
    idle_pages = max(limits.pages // 4, pages_for(limits.context_length))
    return replace(limits, idle_pages=idle_pages, window=window)


def _count_slots(
    options: EngineOptions, device: str, sizes: StateSizes, free_bytes: int
) -> tuple[int, int]:
    """How many sequences run, and how many snapshots are kept, in half of the free memory."""
    defaults, slot_bytes = DEFAULTS[device], sizes.recurrent_bytes
    slots = free_bytes // 2 // slot_bytes
    max_running = options.max_running or max(min(defaults.max_running, slots // 2), 1)
    budget = (options.kv_cache_tokens or 0) * sizes.token_bytes or defaults.pool_bytes
    wanted = min(max(budget // slot_bytes, _FEWEST_SNAPSHOTS), _MOST_SNAPSHOTS)
    snapshots = max(min(wanted, slots - max_running), 1)
    if (needed := (max_running + snapshots) * slot_bytes) > free_bytes:
        raise PoolTooLargeError(
            f"the recurrent state of {max_running:,} sequences needs {needed >> 20:,} MiB, "
            f"but {device} has {free_bytes >> 20:,} MiB free beside the weights: "
            "lower --max-running, or free some memory"
        )
    return max_running, snapshots
