"""The engine on real kernels: nothing but the request decides its bits."""

from dataclasses import replace

import pytest

from pipit_model.kernels.sampling import SamplingParams
from pipit_server.engine.decoder.engine import Engine
from pipit_server.engine.decoder.messages import Request
from tests.support.engines import drafter_of, open_engine, run
from tests.support.kernel_cases import poison
from tests.support.tiny_models import TINY_VOCAB, save_tiny_model

SAMPLING = SamplingParams(
    seed=9,
    top_k=50,
    repetition_penalty=1.2,
    presence_penalty=0.5,
    frequency_penalty=0.3,
    logprobs=2,
)
REQUEST = Request(0, list(range(10, 47)), 30, SAMPLING, score_prompt=True)
CROWD = [Request(n, [n] * (4 * n), 40, SamplingParams(seed=n)) for n in range(1, 8)]


@pytest.fixture(scope="module", params=["gpt2", "qwen3"])
def folder(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    save_tiny_model(folder, request.param)
    return folder


@pytest.fixture(scope="module")
def alone(folder):
    output = run(open_engine(folder), REQUEST)[0]
    assert (len(output.logprobs), len(output.prompt_logprobs)) == (30, 36)
    return output


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16", "int16", "int8"])
def test_any_crowd_chunk_size_and_thread_count(folder, dtype):
    expected = run(open_engine(folder, dtype=dtype), REQUEST)[0]
    for step_tokens, threads in [(1, 1), (5, 2), (16, 3), (17, 8), (500, 2)]:
        engine = open_engine(folder, dtype=dtype, step_tokens=step_tokens, threads=threads)
        assert run(engine, *CROWD[:3], REQUEST, *CROWD[3:])[0] == expected


def test_preempted(folder, alone):
    outputs = run(open_engine(folder, kv_cache_tokens=96), CROWD[2], REQUEST)
    assert outputs.preemptions > 0
    assert outputs[0] == alone


def test_resumed_from_its_output_so_far(folder, alone):
    rest = run(open_engine(folder), replace(REQUEST, output_ids=alone.token_ids[:11]))[0]
    assert (rest.token_ids, rest.logprobs) == (alone.token_ids[11:], alone.logprobs[11:])


def test_a_cached_prefix_does_not_skip_prompt_logprobs(folder, alone):
    engine = open_engine(folder)
    assert [run(engine, REQUEST)[0] for _ in range(2)] == [alone, alone]


@pytest.mark.parametrize(("length", "cached"), [(15, 0), (16, 0), (17, 16), (32, 16)])
def test_prompts_at_page_edges_twice(folder, length, cached):
    engine, request = open_engine(folder), Request(0, list(range(length)), 5, SAMPLING)
    first, second = run(engine, request)[0], run(engine, request)[0]
    assert (first.cached_tokens, second.cached_tokens) == (0, cached)
    assert first == second


def test_a_shared_second_page_is_not_a_shared_prefix(folder):
    engine = open_engine(folder)
    first, second = (Request(0, [token] * 16 + [7] * 17, 5, SAMPLING) for token in (1, 2))
    run(engine, first)
    output = run(engine, second)[0]
    assert output.cached_tokens == 0
    assert output == run(open_engine(folder), second)[0]


def test_free_pages_full_of_nan(folder, alone):
    engine = open_engine(folder)
    for pages in engine.runner.cache:
        poison(pages)
    assert run(engine, *CROWD, REQUEST)[0] == alone


def test_guesses_right_or_wrong_change_nothing(folder, alone):
    truth = REQUEST.prompt_ids + alone.token_ids

    @drafter_of
    def drafter(sequence, room):
        ahead = range(len(truth))[len(sequence.tokens) :][: min(room, 5)]
        return [truth[at] if at % 7 else (truth[at] + 1) % TINY_VOCAB for at in ahead]

    plain = open_engine(folder)
    engine = Engine(plain.runner, plain.limits, drafter=drafter)
    outputs = run(engine, REQUEST)
    assert outputs[0] == alone
    assert outputs.steps < 15
    # Had a wrong guess been published, this would read its keys.
    longer = Request(1, truth, 3, SAMPLING)
    from_cache = run(engine, longer)[1]
    assert from_cache.cached_tokens == 64
    assert from_cache == run(open_engine(folder), longer)[1]
