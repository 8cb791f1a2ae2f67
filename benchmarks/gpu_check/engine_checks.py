"""Whole engines against transformers and against each other."""

import random
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any

import torch

from benchmarks.gpu_check.models import load_decoder, load_in_transformers, new_engine
from benchmarks.gpu_check.subjects import Subject
from pipit_model.kernels.definitions import pages_for
from pipit_server.engine.decoder.engine import Engine
from pipit_server.engine.decoder.messages import Request
from pipit_server.engine.limits import EngineLimits
from pipit_server.engine.runners.eager import Runner
from tests.support.engines import open_engine, run
from tests.support.sampling_cases import random_params

# On a logprob, against float32 arithmetic on the same weights.
_TOLERANCE = {"float32": 2e-3, "float16": 2e-2, "bfloat16": 1.5e-1, "int8": 1.5e-1}
_NEW_TOKENS = 24


def _limits(subject: Subject) -> EngineLimits:
    context = subject.long_prompt + 2 * _NEW_TOKENS
    if subject.on_gpu:
        return EngineLimits(70, 1024, pages_for(context) + 70 * 8, context)
    return EngineLimits(5, 20, 40, context)


def _traffic(subject: Subject, vocab: int) -> list[Request]:
    """More requests than rows, with shared prefixes, that end at different times. One is long."""
    rng = random.Random(0)
    prefix = rng.choices(range(vocab), k=34)
    prompts = [rng.choices(range(vocab), k=subject.long_prompt)] + [
        prefix[: rng.randint(0, 34)] + rng.choices(range(vocab), k=rng.randint(1, 20))
        for _ in range(_limits(subject).max_running + 5)
    ]
    return [
        Request(
            number,
            prompt,
            rng.randint(2, _NEW_TOKENS) if number else _NEW_TOKENS,
            replace(random_params(rng, vocab), logprobs=2),
        )
        for number, prompt in enumerate(prompts)
    ]


def _assert_same_bits(outputs: dict[int, Any], expected: dict[int, Any]) -> str:
    assert all(output.finish in ("stop", "length") for output in expected.values()), "an error"
    differing = [number for number in expected if outputs[number] != expected[number]]
    assert not differing, f"requests {differing} of {len(expected)} differ"
    return f"{sum(len(output.token_ids) for output in expected.values())} tokens, bit for bit"


def against_transformers(subject: Subject, dtype: str) -> str:
    """The engine as the server loads it."""
    limits = _limits(subject)
    engine = open_engine(
        subject.folder,
        device=subject.device,
        dtype=dtype,
        max_running=limits.max_running,
        kv_cache_tokens=3 * limits.context_length,
        context_length=limits.context_length,
    )
    require_own_kernels(engine.runner.decoder.kernels.name, subject.device)
    assert not subject.on_gpu or engine.runner.has_graphs, "a capture failed"
    return _score(subject, engine, _TOLERANCE[dtype])


def fallback_against_transformers(subject: Subject) -> str:
    engine = new_engine(load_decoder(subject, "torch"), _limits(subject))
    return _score(subject, engine, 2 * _TOLERANCE[subject.dtype])  # its logits may be in 16 bits


def require_own_kernels(name: str, device: str) -> None:
    assert device == "cpu" or name.startswith("triton"), f"it fell back to {name}"


def _score(subject: Subject, engine: Engine, tolerance: float) -> str:
    """transformers scores the tokens that the engine drew."""
    requests = _traffic(subject, engine.runner.drawable)
    outputs, errors = run(engine, *requests), []
    model = load_in_transformers(subject, "float32")
    for request in requests:
        output = outputs[request.id]
        assert output.finish == "length", f"request {request.id} ended with {output.finish}"
        ids = torch.tensor([request.prompt_ids + output.token_ids[:-1]], device=model.device)
        with torch.no_grad():
            logits = model(ids, logits_to_keep=len(output.token_ids)).logits[0]
        rows = logits.log_softmax(-1).cpu()
        for row, token, entry in zip(rows, output.token_ids, output.logprobs, strict=True):
            errors += [row[id_] - value for id_, value in [(token, entry.chosen), *entry.top]]
            errors.append(row.max() - entry.top[0][1])
    worst = float(torch.stack(errors).abs().max())
    assert worst <= tolerance, f"a logprob is off by {worst:.3g}"
    return f"logprobs within {worst:.2g}"


def graphs_against_eager(subject: Subject) -> str:
    decoder, limits = load_decoder(subject, "default"), _limits(subject)
    requests = _traffic(subject, decoder.spec.vocab_size)
    eager = run(new_engine(decoder, limits, graphs=False), *requests)
    return _assert_same_bits(run(new_engine(decoder, limits), *requests), eager)


def overlap_against_synchronous(subject: Subject) -> str:
    """With stops and preemption."""
    decoder = load_decoder(subject, "default")
    limits = replace(_limits(subject), pages=8, context_length=8 * 16)
    stops = frozenset(range(0, decoder.spec.vocab_size, 40))
    requests = [
        replace(request, max_tokens=40, stop_token_ids=stops)
        for request in _traffic(subject, decoder.spec.vocab_size)[1:17]
    ]
    expected = run(new_engine(decoder, limits, overlap=False), *requests)
    outputs = run(new_engine(decoder, limits), *requests)
    assert outputs.preemptions, "nothing was preempted"
    return f"{_assert_same_bits(outputs, expected)}, {outputs.preemptions} preemptions"


def invariance(subject: Subject, dtype: str = "") -> str:
    """In a crowd with graphs, against alone with neither graphs, padding nor the same chunks."""
    subject = replace(subject, dtype=dtype or subject.dtype)
    decoder, limits = load_decoder(subject, "default"), _limits(subject)
    requests = _traffic(subject, decoder.spec.vocab_size)
    lonely = replace(limits, max_running=1, step_tokens=limits.step_tokens // 3)
    engine = Engine(Runner(decoder, lonely, decoder.spec.vocab_size), lonely)
    alone = run(engine, *(replace(r, caller=str(r.id)) for r in requests))
    return _assert_same_bits(run(new_engine(decoder, limits), *requests), alone)


def launches_never_wait(subject: Subject) -> str:
    decoder = load_decoder(subject, "default")
    engine = new_engine(decoder, _limits(subject))
    for request in _traffic(subject, decoder.spec.vocab_size):
        engine.add(request)
    steps = 0
    while (plan := engine.scheduler.plan()).chunks:
        _forbid_waiting(subject, True)
        try:
            read = engine.runner.launch(plan)
        finally:
            _forbid_waiting(subject, False)
        read()
        steps += 1
    return f"{steps} steps"


def _forbid_waiting(subject: Subject, forbidden: bool) -> None:
    if subject.on_gpu:
        torch.cuda.set_sync_debug_mode("error" if forbidden else "default")


def capture_while_serving(subject: Subject) -> str:
    """As in the worker, one thread builds an engine while another steps one."""
    decoder, limits = load_decoder(subject, "default"), _limits(subject)
    requests, serving = _traffic(subject, decoder.spec.vocab_size), new_engine(decoder, limits)
    expected = run(serving, *requests)
    with ThreadPoolExecutor(1) as pool:
        loading = pool.submit(new_engine, decoder, limits)
        while not loading.done():
            _assert_same_bits(run(serving, *requests), expected)
    return _assert_same_bits(run(loading.result(), *requests), expected)
