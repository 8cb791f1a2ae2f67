"""Tokens per second in the engine and in transformers' `generate`, prompts included."""

import random
import statistics
import time
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch

from benchmarks.gpu_check.models import load_in_transformers, new_engine, new_kernels
from benchmarks.gpu_check.subjects import Subject, Workload
from pipit_model.decoders.checkpoint import DecoderCheckpoint
from pipit_model.decoders.decoder import Decoder
from pipit_model.kernels.definitions import pages_for
from pipit_model.kernels.devices import choose_device
from pipit_model.kernels.formats import FORMATS
from pipit_model.kernels.sampling import SamplingParams
from pipit_server.engine.decoder.engine import Engine
from pipit_server.engine.decoder.messages import Request
from pipit_server.engine.limits import DEFAULTS, EngineLimits

REPEATS = 3
_GREEDY = SamplingParams(temperature=0)
_SAMPLED = SamplingParams(temperature=0.8, top_k=50, top_p=0.9)


def describe_machine(device: str) -> str:
    import triton

    choose_device(device)
    name = torch.cuda.get_device_name() if device == "cuda" else "the CPU"
    return f"{name}, torch {torch.__version__}, Triton {triton.__version__}"


def copy_bandwidth(device: str) -> float:
    """Bytes read and written per second by a large copy."""
    source = torch.zeros(1 << (28 if device == "cuda" else 16), device=device)
    target, copies = torch.empty_like(source), 10

    def copy() -> None:
        for _ in range(copies):
            target.copy_(source)
        target[0].item()

    return 2 * copies * source.nbytes / median_seconds(copy)


def bytes_per_token(subject: Subject) -> dict[Workload, float]:
    """The least that decoding reads: the weights once a step, and each stream's own cache."""
    checkpoint, size = (
        DecoderCheckpoint.open(subject.folder),
        FORMATS[subject.dtype].dtype.itemsize,
    )
    positions = checkpoint.layout.positions
    weights = (checkpoint.parameters - (positions.parameters if positions else 0)) * size
    cached = checkpoint.spec.kv_bytes_per_token(FORMATS[subject.dtype].kv_bytes)
    return {
        load: weights / load.streams + cached * (load.prompt_tokens + load.new_tokens / 2)
        for load in (*subject.workloads, subject.long_workload)
    }


def time_pipit(subject: Subject, variant: str, sampled: bool) -> dict[Workload, float]:
    """After its first run, the long prompt comes from the prefix cache."""
    checkpoint = DecoderCheckpoint.open(subject.folder)
    decoder = Decoder(checkpoint.spec, checkpoint.layout, new_kernels(subject, variant))
    loads = (*subject.workloads, subject.long_workload)
    limits = EngineLimits(
        max_running=max(load.streams for load in loads),
        step_tokens=DEFAULTS[subject.device].step_tokens,
        pages=sum(w.streams * (pages_for(w.prompt_tokens + w.new_tokens) + 1) for w in loads),
        context_length=checkpoint.spec.context_length,
    )
    engine, sampling = new_engine(decoder, limits), _SAMPLED if sampled else _GREEDY
    rates = {}
    for load in loads:
        prompts = _prompts(load, decoder.spec.vocab_size)
        requests = [Request(n, ids, load.new_tokens, sampling) for n, ids in enumerate(prompts)]
        rates[load] = _rate(load, partial(_serve, engine, requests))
    return rates


def _serve(engine: Engine, requests: list[Request]) -> None:
    for request in requests:
        engine.add(request)
    tokens = 0
    while engine.has_work:
        tokens += sum(len(update.token_ids) for update in engine.step().updates)
    assert tokens == sum(request.max_tokens for request in requests), "a request ended early"


def compile_transformers(subject: Subject, load: Workload) -> str:
    """Apart from the timing, so that several can compile at once."""
    import torch._inductor.config

    torch._inductor.config.compile_threads = 1
    _generate(subject, load, static=True)
    has_compiled = hasattr(_model(subject), "_compiled_call")
    assert has_compiled or not subject.on_gpu, "transformers did not compile its forward pass"
    return "compiled" if has_compiled else "static, but transformers compiles only on a GPU"


def time_transformers(subject: Subject, load: Workload, static: bool) -> dict[Workload, float]:
    return {load: _rate(load, partial(_generate, subject, load, static))}


@cache
def _model(subject: Subject) -> Any:
    model = load_in_transformers(subject, subject.dtype)
    model.generation_config.eos_token_id = None
    return model


def _generate(subject: Subject, load: Workload, static: bool) -> None:
    model = _model(subject)
    ids = torch.tensor(_prompts(load, model.config.vocab_size), device=model.device)
    output = model.generate(
        ids,
        attention_mask=torch.ones_like(ids),
        max_new_tokens=load.new_tokens,
        do_sample=False,
        pad_token_id=0,
        **({"cache_implementation": "static"} if static else {}),
    ).cpu()
    assert output.shape[1] == load.prompt_tokens + load.new_tokens, "generate ended early"


def _prompts(load: Workload, vocab: int) -> list[list[int]]:
    rng = random.Random(load.streams)
    return [rng.choices(range(vocab), k=load.prompt_tokens) for _ in range(load.streams)]


def _rate(load: Workload, work: Callable[[], None]) -> float:
    return load.streams * load.new_tokens / median_seconds(work)


def median_seconds(work: Callable[[], None]) -> float:
    work()
    seconds = []
    for _ in range(REPEATS):
        start = time.perf_counter()
        work()
        seconds.append(time.perf_counter() - start)
    return statistics.median(seconds)
