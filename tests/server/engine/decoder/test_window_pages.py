"""Pages that have left a sliding window are freed, and no request can tell."""

import random
from dataclasses import replace

import pytest

from pipit_model.kernels.sampling import SamplingParams
from pipit_server.engine.decoder.engine import Engine
from pipit_server.engine.decoder.messages import Request
from pipit_server.engine.limits import EngineOptions, StateSizes, WindowLimits, resolve_limits
from pipit_server.engine.runners.eager import Runner
from pipit_server.engine.runners.replay import ReplayRunner
from tests.support.audits import audit
from tests.support.engines import Outputs, open_engine, run
from tests.support.families import CASES
from tests.support.kernel_cases import poison
from tests.support.tiny_models import save_tiny_model

WINDOW, STEP, CONTEXT = 40, 24, 512
ONE_SEQUENCE = 5  # pages for a window and a step


@pytest.fixture(
    scope="module",
    params=[("gemma 4", "int16"), ("gemma", "float32"), ("mistral", "int8")],
    ids="-".join,
)
def loaded(request, tmp_path_factory):
    (case, dtype), folder = request.param, tmp_path_factory.mktemp("model")
    family, settings = CASES[case]
    sizes = {"sliding_window": WINDOW, "max_position_embeddings": CONTEXT}
    save_tiny_model(folder, family, **settings | sizes)
    return open_engine(folder, dtype=dtype, max_running=4, step_tokens=STEP)


def rebuilt(loaded, window_pages, **options):
    """With no `window_pages`, every page is kept as for any other layer."""
    window = window_pages and WindowLimits(WINDOW, window_pages, ONE_SEQUENCE)
    limits = replace(loaded.limits, window=window)
    kind = Runner if options.get("overlap") else ReplayRunner
    runner = kind(loaded.runner.decoder, limits, 300)
    for pages in runner.cache:
        poison(pages)
    return Engine(runner, limits, **options)


def scored(number, prompt, max_tokens):
    sampling = SamplingParams(seed=number, temperature=number % 2, logprobs=0)
    return Request(number, prompt, max_tokens, sampling)


def noise(count, seed=0):
    return random.Random(seed).choices(range(6), k=count)  # few tokens, so that guesses are made


@pytest.mark.parametrize(
    ("window_pages", "mode"),
    [
        pytest.param(pages, mode, marks=() if pages == 13 else pytest.mark.slow)
        for pages in (ONE_SEQUENCE, 13, 60)
        for mode in ("plain", "overlap", "guessing")
    ],
)
def test_the_same_bits_as_with_every_page_kept(loaded, window_pages, mode):
    rng = random.Random(window_pages)
    requests = [
        scored(n, noise(rng.randint(0, 200)) + noise(rng.randint(1, 9), n), rng.randint(30, 90))
        for n in range(8)
    ]
    expected = run(rebuilt(loaded, None), *requests)
    options = {"overlap": {"overlap": True}, "guessing": {"drafter": loaded.drafter}}
    engine, outputs = rebuilt(loaded, window_pages, **options.get(mode, {})), Outputs()
    for request in requests:
        engine.add(request)
    while engine.has_work:
        outputs.record(engine.step())
        running = engine.scheduler.running
        audit(engine.scheduler.pool, running)
        assert all(len(sequence.window_pages) <= ONE_SEQUENCE for sequence in running)
    assert outputs == expected
    if window_pages == 60:
        assert any(output.cached_tokens > WINDOW for output in outputs.values())
    for request in requests[:3]:  # as after a crash, whatever is still cached
        done = expected[request.id]
        resumed = run(engine, replace(request, output_ids=done.token_ids[:20]))[request.id]
        assert resumed.logprobs == done.logprobs[20:]


def test_sequences_that_outgrow_the_window_pool_are_preempted_and_finish(loaded):
    requests = [scored(n, [n], 100) for n in range(4)]
    outputs = run(rebuilt(loaded, 8), *requests)
    assert outputs.preemptions
    assert outputs == run(rebuilt(loaded, None), *requests)


def test_a_request_resumes_wherever_its_last_window_is_still_cached(loaded):
    engine, prompt = rebuilt(loaded, 10), noise(400)
    reply = run(engine, scored(0, prompt, 20))[0].token_ids
    next_turn, late_fork, early_fork = [*prompt, *reply, 7], [*prompt[:355], 7], [*prompt[:100], 7]
    outputs = [run(engine, scored(0, p, 1))[0] for p in (next_turn, late_fork, early_fork)]
    assert [output.cached_tokens for output in outputs] == [416, 352, 0]
    assert run(engine, scored(0, [*prompt[:100], 8], 1))[0].cached_tokens == 96


@pytest.mark.parametrize("full_bytes", [20 << 10, 0])
@pytest.mark.parametrize("free_gib", [1, 4, 8, 64])
def test_the_pools_fit_in_half_of_the_memory_and_hold_a_longer_context(full_bytes, free_gib):
    """Gemma 3 4B's sizes, and those of a model with a window in every layer."""
    in_window, free = 116 << 10, free_gib << 30
    sizes = StateSizes(2**17, in_window + full_bytes, window=1024, window_bytes=in_window)
    limits = resolve_limits(EngineOptions(), "cpu", sizes, free)
    before = resolve_limits(EngineOptions(), "cpu", replace(sizes, window=None), free)
    assert limits.cache_bytes(sizes) <= free // 2
    assert limits.window.pages >= limits.window.sequence_pages
    assert limits.context_length >= min(3 * before.context_length, 2**17)


def test_a_window_that_covers_the_context_needs_no_pool():
    options = EngineOptions(context_length=1024)
    assert (
        resolve_limits(options, "cpu", StateSizes(2**17, 2000, 1024, 1000), 1 << 40).window is None
    )
