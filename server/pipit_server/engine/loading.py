"""Builds an engine for a decoder: the device, the kernels, the weights and the pool."""

from dataclasses import replace

import torch

from pipit_model.checkpoint.decoders import DecoderCheckpoint
from pipit_model.decoder import Decoder
from pipit_model.kernels.reference import ReferenceKernels
from pipit_model.kernels.selection import DTYPES, DeviceError, choose_device, choose_kernels
from pipit_model.spec import PAGE_TOKENS
from pipit_server.engine import host
from pipit_server.engine.device_queue import CudaQueue
from pipit_server.engine.engine import Engine
from pipit_server.engine.graphs import GraphRunner
from pipit_server.engine.limits import EngineOptions, resolve_limits
from pipit_server.engine.messages import DecoderFacts
from pipit_server.engine.runner import Runner


def load_engine(
    checkpoint: DecoderCheckpoint,
    options: EngineOptions,
    *,
    drawable: int | None = None,
    version: str = "",
) -> tuple[Engine, DecoderFacts]:
    """`drawable` is the size of the tokenizer, if the model's vocabulary is padded beyond it."""
    device, dtype = choose_device(options.device), checkpoint.resolve_dtype(options.dtype)
    threads = options.threads or host.default_threads()
    spec, item_bytes = checkpoint.spec, DTYPES[dtype].itemsize
    spec = replace(
        spec, context_length=min(spec.context_length, options.context_length or spec.context_length)
    )
    token_bytes, drawable = spec.kv_bytes_per_token(item_bytes), drawable or spec.vocab_size
    free_at_first, limits = _free_bytes(device), None
    try:
        kernels = choose_kernels(device, DTYPES[dtype], threads, options.deterministic)
        decoder = Decoder(spec, checkpoint.layout, kernels)
        free = _free_bytes(device)
        limits = resolve_limits(options, device.type, spec.context_length, token_bytes, free)
        # The reference kernels wait for the device, so they can be neither captured nor overlapped.
        if device.type == "cuda" and not isinstance(kernels, ReferenceKernels):
            runner = GraphRunner(decoder, limits, drawable, CudaQueue(device))
            engine = Engine(runner, limits, version=version, overlap=True)
        else:
            engine = Engine(Runner(decoder, limits, drawable), limits, version=version)
    except torch.OutOfMemoryError as error:
        need = f"the weights take {checkpoint.parameters * item_bytes >> 20:,} MiB in {dtype}"
        if limits:
            cache_bytes = limits.pages * PAGE_TOKENS * token_bytes
            need += (
                f", the KV cache takes {cache_bytes >> 20:,} MiB, and steps "
                f"of {limits.step_tokens:,} tokens and {limits.max_running:,} sequences need more "
                "than the rest: lower --kv-cache-tokens, --step-tokens or --max-running"
            )
        raise DeviceError(
            f"{device.type} ran out of memory: it had {free_at_first >> 20:,} MiB free, but {need}"
        ) from error
    return engine, DecoderFacts(device.type, dtype, kernels.name, kernels.deterministic, limits)


def _free_bytes(device: torch.device) -> int:
    return torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else host.free_memory()
