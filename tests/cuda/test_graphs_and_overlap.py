"""The graph runner and the overlapped loop, on a simulated device.

The C kernels are batch invariant, so every output must equal the plain engine's bit for bit.
"""

import logging
import random
from dataclasses import replace

import numpy as np
import pytest

from pipit_model.decoders.checkpoint import DecoderCheckpoint
from pipit_model.kernels.formats import FLOAT32
from pipit_model.kernels.sampling import SamplingParams
from pipit_server.engine.decoder.engine import Engine
from pipit_server.engine.decoder.messages import Request
from pipit_server.engine.limits import EngineLimits, WindowLimits
from pipit_server.engine.runners import graphs
from pipit_server.engine.runners.eager import Runner
from pipit_server.engine.runners.graphs import bucket_sizes
from tests.cuda.simulated_queue import SimulatedQueue, SimulatedRunner, watched_decoder
from tests.support.audits import audit
from tests.support.cpu_on_torch import CpuOnTorch
from tests.support.engines import Outputs, run
from tests.support.families import save_family
from tests.support.kernel_cases import keys_and_values, poison
from tests.support.sampling_cases import random_params
from tests.support.tiny_models import TINY_VOCAB

ROOMY = EngineLimits(max_running=6, step_tokens=40, pages=48, context_length=128)


@pytest.fixture(scope="module", params=["gpt2", "qwen3"])
def new_decoder(request, models):
    checkpoint = DecoderCheckpoint.open(models[request.param][0])
    kernels = CpuOnTorch(FLOAT32, 1)
    return lambda: watched_decoder(checkpoint, kernels)


@pytest.fixture(scope="module")
def plain(new_decoder):
    """What a request gives alone, with neither graphs nor overlap."""
    engine = Engine(Runner(new_decoder(), ROOMY, TINY_VOCAB), ROOMY)

    def output_of(request, constraint=None):
        engine.add(request, constraint)
        return run(engine)[request.id]

    return output_of


def overlapped(decoder, **changes):
    limits = replace(ROOMY, **changes)
    runner = SimulatedRunner(decoder, limits)
    for pages in runner.cache:
        poison(pages)
    return Engine(runner, limits, overlap=True)


def request_of(number, prompt_length=5, max_tokens=8, **rest):
    prompt = random.Random(number).choices(range(TINY_VOCAB), k=prompt_length)
    sampling = SamplingParams(seed=number, frequency_penalty=0.5, logprobs=2)
    return Request(number, prompt, max_tokens, sampling, **rest)


def step(engine, outputs, times):
    for _ in range(times):
        outputs.record(engine.step())


@pytest.mark.parametrize(
    ("largest", "sizes"),
    [(1, [1]), (6, [1, 2, 4, 6]), (32, [1, 2, 4, 8, 16, 32]), (70, [1, 2, 4, 8, 16, 32, 64, 70])],
)
def test_the_largest_batch_is_a_bucket(largest, sizes):
    assert bucket_sizes(largest) == sizes


def test_each_batch_size_is_padded_to_its_bucket(new_decoder, plain):
    engine = overlapped(new_decoder())
    requests = [request_of(n, max_tokens=2 + n) for n in range(6)]
    assert run(engine, *requests) == {r.id: plain(r) for r in requests}
    prompts, *decodes = engine.runner.queue.replays
    assert (prompts.tokens, [layout.sequences for layout in decodes]) == (32, [6, 6, 4, 4, 2, 1])


def test_a_sequence_moves_on_to_the_graphs_with_a_wide_table(new_decoder, plain, monkeypatch):
    monkeypatch.setattr(graphs, "SHORT_TABLE_PAGES", 1)
    engine, request = overlapped(new_decoder()), request_of(0, prompt_length=14, max_tokens=5)
    assert run(engine, request) == {0: plain(request)}
    assert [layout.pages for layout in engine.runner.queue.replays[1:]] == [1, 1, 8, 8]


def test_windows_and_shared_layers_in_padded_graphs(tmp_path):
    save_family(tmp_path, "gemma 4")
    checkpoint, kernels = DecoderCheckpoint.open(tmp_path), CpuOnTorch(FLOAT32, 1)
    requests = [request_of(n, prompt_length=3 + 13 * n, max_tokens=30) for n in range(6)]
    engine = Engine(Runner(watched_decoder(checkpoint, kernels), ROOMY, TINY_VOCAB), ROOMY)
    window = WindowLimits(checkpoint.spec.window, pages=9, sequence_pages=5)
    in_graphs = overlapped(watched_decoder(checkpoint, kernels), window=window)
    assert run(in_graphs, *requests) == run(engine, *requests)


def test_padding_writes_only_to_the_spare_page(new_decoder):
    engine = overlapped(new_decoder())
    run(engine, *(request_of(n) for n in range(3)))
    written = ~keys_and_values(engine.runner.cache[0])[0][:, 0, :, 0].isnan()  # [pages, slots]
    assert written.sum(1).tolist() == [5 + 7] * 3 + [0] * (ROOMY.pages - 3) + [1]


def test_a_step_is_launched_before_the_last_one_is_read(new_decoder):
    engine, outputs = overlapped(new_decoder()), Outputs()
    engine.add(request_of(0))
    step(engine, outputs, 3)
    assert len(outputs[0].token_ids) == 2
    assert engine.runner.queue.backlog == 3  # the input, the graph and the result


def test_a_third_step_may_not_take_the_buffers_of_an_unread_one(new_decoder):
    engine = overlapped(new_decoder())
    engine.add(request_of(0))
    for _ in range(2):
        engine.runner.launch(engine.scheduler.plan())
    with pytest.raises(RuntimeError, match="two steps are in flight"):
        engine.runner.launch(engine.scheduler.plan())


def test_a_stop_drops_the_token_in_flight_and_frees_its_row(new_decoder, plain):
    tokens = plain(request_of(0)).token_ids
    stopping, waiting = request_of(0, stop_token_ids=frozenset([tokens[3]])), request_of(1)
    engine = overlapped(new_decoder(), max_running=1)
    outputs = run(engine, stopping, waiting)
    assert (outputs[0].token_ids, outputs[0].finish) == (tokens[:4], "stop")
    assert outputs[1] == plain(waiting)
    assert len(engine.runner.queue.replays) == (4 + 1) + 8


@pytest.mark.parametrize("steps", [1, 2, 5])
def test_an_abort_with_a_step_in_flight_does_not_reach_the_next_owner(new_decoder, plain, steps):
    engine, outputs = overlapped(new_decoder(), max_running=1, pages=2), Outputs()
    engine.add(request_of(0))
    step(engine, outputs, steps)
    engine.abort(0)
    successor = replace(request_of(1), id=0)  # the same id, row and page
    assert run(engine, successor) == {0: plain(successor)}


def test_preemption_with_a_token_in_flight_loses_nothing(new_decoder, plain):
    requests = [request_of(n, prompt_length=10 + n, max_tokens=40) for n in range(4)]
    outputs = run(overlapped(new_decoder(), pages=7), *requests)
    assert outputs.preemptions > 1
    assert outputs == {r.id: plain(r) for r in requests}


def test_a_scored_prompt_comes_back_whole(new_decoder, plain):
    request = request_of(0, prompt_length=120, max_tokens=2, score_prompt=True)
    outputs = run(overlapped(new_decoder(), step_tokens=110), request)
    assert len(outputs[0].prompt_logprobs) == 119
    assert outputs[0] == plain(request)


class Rising:
    """Each token lies in the word of the mask after that of the token before it."""

    word, is_ready, forced = 0, True, ()

    def fill_masks(self, masks):
        masks[:] = np.where(np.arange(masks.shape[1]) == self.word, -1, 0)

    def advance(self, token):
        self.word = token // 32 + 1


def test_a_constraint_sees_each_token_before_it_gives_a_mask(new_decoder, plain):
    engine, free, bound = overlapped(new_decoder()), request_of(0, max_tokens=14), request_of(1)
    outputs = Outputs()
    engine.add(free)
    step(engine, outputs, 2)
    engine.add(bound, Rising())
    step(engine, outputs, 14)
    assert [token // 32 for token in outputs[1].token_ids] == list(range(8))
    assert outputs == {0: plain(free), 1: plain(bound, Rising())}
    assert len(engine.runner.queue.replays) == 14  # every step


class Foreseeing(Rising):
    """It allows one token of each word, and gives the next three as forced."""

    @property
    def forced(self):
        return [32 * word for word in range(self.word, self.word + 3)]

    def fill_masks(self, masks):
        masks[:] = np.eye(*masks.shape, self.word, np.int32)


def test_forced_tokens_go_through_together_beside_a_free_stream(new_decoder, plain):
    engine, free, bound = overlapped(new_decoder()), request_of(0, max_tokens=14), request_of(1)
    outputs = Outputs()
    engine.add(free)
    step(engine, outputs, 2)
    engine.add(bound, Foreseeing())
    step(engine, outputs, 2)
    assert outputs[1].token_ids == list(range(0, 256, 32))
    step(engine, outputs, 12)
    assert outputs == {0: plain(free), 1: plain(bound, Foreseeing())}


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(6))
def test_random_traffic(new_decoder, plain, seed):
    rng = random.Random(seed)
    engine = overlapped(new_decoder(), pages=rng.choice([5, 9]), step_tokens=rng.choice([3, 17]))
    shared = rng.choices(range(TINY_VOCAB), k=34)
    requests = [
        Request(
            number,
            shared[: rng.randint(0, 34)] + rng.choices(range(TINY_VOCAB), k=rng.randint(1, 6)),
            rng.randint(1, 24),
            random_params(rng, TINY_VOCAB),
            frozenset(rng.sample(range(TINY_VOCAB), 10)),
        )
        for number in range(10)
    ]
    to_add, aborted, outputs = list(requests), set(), Outputs()
    while to_add or engine.has_work:
        if to_add and rng.random() < 0.4:
            engine.add(to_add.pop())
        if engine.scheduler.running and rng.random() < 0.03:
            aborted.add(victim := rng.choice(engine.scheduler.running).request.id)
            engine.abort(victim)
        step(engine, outputs, 1)
        audit(engine.scheduler.pool, engine.scheduler.running)
    for request in requests:
        got, expected = outputs[request.id], plain(request)
        if request.id in aborted:
            assert got.token_ids == expected.token_ids[: len(got.token_ids)]
        else:
            assert got == expected


def test_a_failed_capture_is_loud_and_the_engine_still_answers(
    new_decoder, plain, monkeypatch, caplog
):
    def refuse(queue, work):
        raise RuntimeError("operation not permitted when stream is capturing")

    monkeypatch.setattr(SimulatedQueue, "capture", refuse)
    with caplog.at_level(logging.WARNING):
        engine = overlapped(new_decoder())
    assert "WITHOUT CUDA GRAPHS" in caplog.text
    assert "not permitted" in caplog.text
    assert run(engine, request_of(0)) == {0: plain(request_of(0))}
