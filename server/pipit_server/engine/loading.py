"""Builds an engine for a decoder: the device, the kernels, the weights and the pool."""

import logging
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, cast

from pipit_model.decoders.checkpoint import DecoderCheckpoint
from pipit_model.decoders.decoder import Decoder
from pipit_model.decoders.roles import value_ranges
from pipit_model.decoders.spec import DecoderSpec
from pipit_model.kernels.devices import DeviceError, choose_device
from pipit_model.kernels.interface import Kernels
from pipit_model.kernels.selection import choose_kernels
from pipit_model.system import return_freed_memory
from pipit_model.weight_cache.matrices import cached_packing
from pipit_server.engine.decoder.engine import Engine
from pipit_server.engine.decoder.messages import DecoderFacts, DecoderRecipe, Request
from pipit_server.engine.drafting.draft_model import DraftModel
from pipit_server.engine.drafting.draft_steps import DraftSteps
from pipit_server.engine.drafting.drafter import MeasuredDrafter
from pipit_server.engine.drafting.timed_runner import TimedRunner
from pipit_server.engine.fallback import build_or_fall_back, decoder_sizes
from pipit_server.engine.host import default_threads, free_bytes
from pipit_server.engine.limits import (
    EngineLimits,
    EngineOptions,
    StateSizes,
    draft_options,
    resolve_limits,
)
from pipit_server.engine.runners.eager import Runner
from pipit_server.engine.shared import SharedEngine

logger = logging.getLogger(__name__)


def load(recipe: DecoderRecipe, wake: Callable[[], None]) -> tuple[SharedEngine, DecoderFacts]:
    engine, facts = load_engine(
        recipe.checkpoint, recipe.options, drawable=recipe.drawable, draft=recipe.draft
    )
    return SharedEngine(engine, cast(Runner, engine.runner).decoder, wake), facts


def load_engine(
    checkpoint: DecoderCheckpoint,
    options: EngineOptions,
    *,
    drawable: int | None = None,
    draft: DecoderCheckpoint | None = None,
) -> tuple[Engine, DecoderFacts]:
    """An adapter's `pairs` are left for the caller to add."""
    checkpoint = _capped(checkpoint, options.context_length)
    kernels, spec = _choose_kernels(checkpoint, options), checkpoint.spec
    if draft and kernels.device.type != "cpu":
        raise DeviceError("--draft runs only on the CPU: leave it out, or add --device cpu")
    if draft and kernels.replay != "recordings":
        raise DeviceError("--draft needs the C kernels, which cannot be used here")
    if options.deterministic and not _is_deterministic(spec, kernels) and kernels.deterministic:
        raise DeviceError(
            "--deterministic was asked for, but on a GPU this model's recurrent layers run on "
            "torch's operations, whose results depend on the load: add --device cpu"
        )
    build = partial(_load_on, checkpoint, options, drawable or spec.vocab_size, draft)
    sizes = decoder_sizes(spec, checkpoint.layout)
    return build_or_fall_back(kernels, sizes, build, options.deterministic)


def _is_deterministic(spec: DecoderSpec, kernels: Kernels[Any]) -> bool:
    return kernels.deterministic and not (spec.recurrent_bytes and kernels.device.type == "cuda")


def _capped(checkpoint: DecoderCheckpoint, *lengths: int | None) -> DecoderCheckpoint:
    context_length = min(filter(None, (checkpoint.spec.context_length, *lengths)))
    return replace(checkpoint, spec=replace(checkpoint.spec, context_length=context_length))


def _choose_kernels(checkpoint: DecoderCheckpoint, options: EngineOptions) -> Kernels[Any]:
    return choose_kernels(
        choose_device(options.device),
        options.dtype,
        options.threads or default_threads(),
        value_ranges(checkpoint.spec, checkpoint.layout),
    )


def _load_on(
    checkpoint: DecoderCheckpoint,
    options: EngineOptions,
    drawable: int,
    draft: DecoderCheckpoint | None,
    kernels: Kernels[Any],
) -> tuple[Engine, DecoderFacts]:
    spec, device = checkpoint.spec, kernels.device
    free_at_first, limits = free_bytes(device), None
    dtype, sizes = kernels.weights.name, StateSizes.of(spec, kernels.weights)
    try:
        decoder = load_decoder(checkpoint, kernels, options)
        limits = _find_limits(decoder, options)
        if draft:
            reserved = limits.state_bytes(sizes)
            engine = _build_with_draft(decoder, limits, drawable, draft, options, reserved)
        else:
            engine = _build_engine(decoder, limits, drawable, options.speculation)
    except kernels.out_of_memory as error:
        weight_bytes = checkpoint.weight_bytes(kernels.weights)
        need = f"the weights take {weight_bytes >> 20:,} MiB in {dtype}"
        if limits:
            cache_bytes = limits.cache_bytes(sizes)
            need += (
                f", the KV cache takes {cache_bytes >> 20:,} MiB, and steps "
                f"of {limits.step_tokens:,} tokens and {limits.max_running:,} sequences need more "
                "than the rest: lower --kv-cache-tokens, --step-tokens or --max-running"
            )
        raise DeviceError(
            f"{device.type} ran out of memory: it had {free_at_first >> 20:,} MiB free, but {need}"
        ) from error
    return engine, DecoderFacts(
        device=device.type,
        dtype=dtype,
        max_running=limits.max_running,
        kernels=kernels.name,
        deterministic=_is_deterministic(spec, kernels),
        limits=limits,
    )


def load_decoder(
    checkpoint: DecoderCheckpoint, kernels: Kernels[Any], options: EngineOptions
) -> Decoder[Any]:
    """Through the weight cache, where one entry serves for any context length."""
    spec, layout, files = checkpoint.spec, checkpoint.layout, checkpoint.base_files
    model, threads = (replace(spec, context_length=0), layout), options.threads or 1
    with cached_packing(
        kernels, files, model, threads, is_on=not options.no_weight_cache
    ) as packing:
        return Decoder(spec, layout, kernels, packing=packing)


def _find_limits(decoder: Decoder[Any], options: EngineOptions, reserved: int = 0) -> EngineLimits:
    """`reserved` bytes look free, but belong to a KV cache that has not been written yet."""
    spec, kernels = decoder.spec, decoder.kernels
    return_freed_memory()
    sizes, free = StateSizes.of(spec, kernels.weights), free_bytes(kernels.device)
    room = free if options.room is None else min(free, options.room)
    limits = resolve_limits(options, kernels.device.type, sizes, room - reserved, kernels.pace)
    if limits.context_length < spec.context_length:
        logger.warning(
            "The context is capped from %d to the %d tokens that the KV cache holds. "
            "--kv-cache-tokens raises it.",
            spec.context_length,
            limits.context_length,
        )
    return replace(limits, short_length=spec.short_length)


def _build_with_draft(
    decoder: Decoder[Any],
    limits: EngineLimits,
    drawable: int,
    draft: DecoderCheckpoint,
    options: EngineOptions,
    reserved: int,
) -> Engine:
    draft = _capped(draft, limits.context_length, draft.spec.short_length)
    options = draft_options(options)
    small = load_decoder(draft, _choose_kernels(draft, options), options)
    small_limits = _find_limits(small, options, reserved)
    small_runner = TimedRunner(small, small_limits, drawable)
    runner = TimedRunner(decoder, limits, drawable)
    draft_steps = DraftSteps(DraftModel(small_runner, small_limits), runner.cost, small_runner.cost)
    return Engine(runner, limits, drafter=MeasuredDrafter(runner.cost, draft_steps))


def _build_engine(
    decoder: Decoder[Any], limits: EngineLimits, drawable: int, speculation: bool
) -> Engine:
    kernels = decoder.kernels
    if kernels.replay == "recordings":
        timed = TimedRunner(decoder, limits, drawable)
        return Engine(timed, limits, drafter=MeasuredDrafter(timed.cost) if speculation else None)
    # Torch's recurrence and experts wait for the device, so they cannot be captured or overlapped.
    if kernels.replay == "graphs" and not (
        decoder.spec.recurrent_bytes or decoder.spec.has_experts
    ):
        from pipit_server.engine.runners.device_queue import CudaQueue
        from pipit_server.engine.runners.graphs import GraphRunner

        runner = GraphRunner(decoder, limits, drawable, CudaQueue(kernels.device))
        return Engine(runner, limits, overlap=True)
    engine = Engine(Runner(decoder, limits, drawable), limits)
    if kernels.needs_warm_up:
        _warm_up(engine, kernels.compiles_on_demand)
    return engine


def _warm_up(engine: Engine, compiles: bool) -> None:
    """So that an error shows at the start, and does not take the worker down under a request."""
    longest = min(engine.limits.context_length - 1, engine.limits.step_tokens)
    # Each size of step may have a tile of its own to compile.
    for halvings in range(longest.bit_length() if compiles else 1):
        engine.add(Request(0, [0] * (longest >> halvings), 2, caller=f"warm-up {halvings}"))
        while engine.has_work:
            engine.step()
