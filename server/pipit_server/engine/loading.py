"""Builds an engine for a decoder: the device, the kernels, the weights and the pool."""

from dataclasses import replace

import torch

from pipit_model.checkpoint.decoders import DecoderCheckpoint
from pipit_model.decoder import Decoder
from pipit_model.kernels.selection import DTYPES, choose_device, choose_kernels
from pipit_server.engine import host
from pipit_server.engine.engine import Engine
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
    kernels = choose_kernels(device, DTYPES[dtype], threads)
    spec = checkpoint.spec
    spec = replace(
        spec, context_length=min(spec.context_length, options.context_length or spec.context_length)
    )
    decoder = Decoder(spec, checkpoint.layout, kernels)
    free = torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else host.free_memory()
    token_bytes = spec.kv_bytes_per_token(DTYPES[dtype].itemsize)
    limits = resolve_limits(options, device.type, spec.context_length, token_bytes, free)
    engine = Engine(Runner(decoder, limits, drawable or spec.vocab_size), limits, version=version)
    return engine, DecoderFacts(device.type, kernels.name, kernels.deterministic, dtype, limits)
