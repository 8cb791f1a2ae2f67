"""Recurrent state under the prefix cache, guesses, preemption and replay.

Several cases are failures that users have reported of other servers.
"""

import random
from dataclasses import replace

import pytest
import torch

from pipit_model.kernels.definitions import MOST_GUESSES, NO_SLOT
from pipit_model.kernels.formats import FORMATS
from pipit_model.kernels.sampling import SamplingParams
from pipit_server.engine import loading
from pipit_server.engine.decoder.engine import Engine
from pipit_server.engine.decoder.messages import Request
from pipit_server.engine.limits import (
    EngineLimits,
    EngineOptions,
    PoolTooLargeError,
    StateSizes,
    resolve_limits,
)
from tests.server.engine.decoder.test_scheduler import (
    VOCAB,
    ArithmeticRunner,
    expected_output,
    half_right_drafter,
)
from tests.support.audits import audit
from tests.support.engines import Outputs, drafter_of, fix_cost, open_engine, run
from tests.support.plain_reference import PlainReference
from tests.support.tiny_models import TINY_VOCAB, save_tiny_model

SAMPLING = SamplingParams(seed=9, logprobs=2)
MIB = 1 << 20


def text(length, seed=0, vocab=TINY_VOCAB):
    return random.Random(seed).choices(range(vocab), k=length)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    save_tiny_model(folder, "qwen3_5_text", max_position_embeddings=1024)
    return folder


@pytest.fixture(scope="module")
def alone(folder):
    """What a request gets with no cache, crowd or guesses."""
    engine, callers = open_engine(folder, speculation=False), map(str, range(1000))
    return lambda request: run(engine, replace(request, caller=next(callers)))[request.id]


@pytest.mark.parametrize("dtype", FORMATS)
def test_any_crowd_chunk_size_and_thread_count(folder, dtype):
    request = Request(0, text(37), 20, SAMPLING, score_prompt=True)
    crowd = [Request(n, text(9 * n, n), 20, SamplingParams(seed=n)) for n in range(1, 6)]
    expected = run(open_engine(folder, dtype=dtype), request)[0]
    for step_tokens, threads in [(1, 1), (5, 2), (17, 2)]:
        engine = open_engine(folder, dtype=dtype, step_tokens=step_tokens, threads=threads)
        for slots in engine.runner.cache[:2]:
            slots.matrices.fill(float("nan")), slots.inputs.fill(float("nan"))
        assert run(engine, *crowd[:3], request, *crowd[3:])[0] == expected


@pytest.mark.parametrize("dtype", ["int16", "int8", "int4"])
def test_integers_err_about_as_much_as_rounding_the_weights_does(folder, dtype, monkeypatch):
    def scores(dtype):
        request = Request(0, text(200), 1, SAMPLING, score_prompt=True)
        entries = run(open_engine(folder, dtype=dtype), request)[0].prompt_logprobs
        return torch.tensor([entry.chosen for entry in entries])

    exact, ours = scores("float32"), scores(dtype)
    reference = PlainReference(torch.device("cpu"), FORMATS[dtype])
    monkeypatch.setattr(loading, "choose_kernels", lambda *_: reference)
    # The C kernels also round the activations.
    assert (ours - exact).abs().mean() < 2 * (scores(dtype) - exact).abs().mean()


def test_a_short_prompt_comes_from_the_cache(folder, alone):
    engine, request = open_engine(folder), Request(0, text(40), 5, SAMPLING)
    outputs = [run(engine, request)[0] for _ in range(2)]
    assert [output.cached_tokens for output in outputs] == [0, 32]
    assert outputs == [alone(request)] * 2


@pytest.mark.parametrize("together", [False, True])
def test_a_shared_system_prompt_comes_from_the_cache(folder, alone, together):
    engine = open_engine(folder)
    requests = [Request(n, text(369) + text(25, n + 1), 4, SAMPLING) for n in range(4)]
    if together:
        outputs = run(engine, *requests)
    else:
        outputs = {request.id: run(engine, request)[request.id] for request in requests}
    assert [outputs[n].cached_tokens for n in range(4)] == [0, 352, 368, 368]
    assert outputs == {request.id: alone(request) for request in requests}


@pytest.mark.parametrize("keeps_reply", [True, False])
def test_each_turn_of_a_chat_reads_only_what_is_new(folder, alone, keeps_reply):
    """Qwen3.5's template opens the reasoning in a prompt, and leaves it out of earlier turns."""
    engine, chat, opening = open_engine(folder, kv_cache_tokens=1024), [], [1, 2, 3, 4]
    for turn in range(10):
        known = len(chat) if keeps_reply else len(chat) - 20
        chat += text(30 + turn, turn)
        request = Request(0, chat + opening, 40, SAMPLING)
        output = run(engine, request)[0]
        assert output.cached_tokens >= known - 20
        assert output == alone(request)
        chat += opening + output.token_ids if keeps_reply else output.token_ids[-20:]


@pytest.mark.parametrize("right", [0, 1, 3, 99])
def test_guesses_change_nothing_and_leave_no_wrong_snapshot(folder, alone, right):
    """Every third step has no guesses, so it must pick up those accepted in the step before."""
    request = Request(0, text(20), 70, SAMPLING)
    truth, steps = request.prompt_ids + alone(request).token_ids, iter(range(1000))

    def drafter(sequence, room):
        ahead = truth[len(sequence.tokens) :][: room if next(steps) % 3 else 0]
        return ahead[:right] + [(token + 1) % TINY_VOCAB for token in ahead[right:]]

    plain = open_engine(folder)
    engine = Engine(plain.runner, plain.limits, drafter=drafter_of(drafter))
    outputs = run(engine, request)
    assert outputs[0] == alone(request)
    assert outputs.steps < 50 or not right
    longer = Request(1, truth, 3, SAMPLING)
    from_cache = run(engine, longer)[1]
    assert (from_cache.cached_tokens, from_cache) == (80, alone(longer))


def test_a_recurrent_draft_rolls_back_with_its_model(folder):
    """With the same weights, a draft whose state is right guesses nearly every token."""
    request = Request(0, text(40), 120, SamplingParams(temperature=0.1, seed=1, logprobs=1))
    engine = open_engine(folder, folder, dtype="int4", threads=1)
    fix_cost(engine.runner, 50, 0.01)
    fix_cost(engine.drafter.draft_steps.draft.runner, 0.1, 0.01)
    outputs = run(engine, request)
    assert outputs == run(open_engine(folder, dtype="int4", speculation=False), request)
    assert outputs.steps < 30


def test_preempted_and_replayed_after_a_crash(folder, alone):
    requests = [Request(n, text(30, n), 60, SAMPLING) for n in range(3)]
    outputs = run(open_engine(folder, kv_cache_tokens=128), *requests)
    assert outputs.preemptions
    assert outputs == {request.id: alone(request) for request in requests}
    rest = run(open_engine(folder), replace(requests[0], output_ids=outputs[0].token_ids[:23]))[0]
    assert rest.logprobs == outputs[0].logprobs[23:]


class RecurrentArithmetic(ArithmeticRunner):
    """A slot holds the tokens that its state covers, and the guesses after them."""

    def __init__(self, limits):
        super().__init__(limits)
        self.states, self.writes = {NO_SLOT: ([], [])}, 0

    def launch(self, plan):
        result = super().launch(plan)
        for sequence, start, end, *_ in plan.chunks:
            source, position, *saves = sequence.recurrence
            covered, guessed = self.states[source]
            tokens = [self.rows[sequence.row][at] for at in range(end)]
            assert len(covered) == position
            assert covered + guessed[: start - position] == tokens[:start]
            for slot, after in zip(saves[::2], saves[1::2], strict=True):
                if slot != NO_SLOT:
                    cut = position + after
                    self.states[slot] = tokens[:cut], tokens[cut : cut + MOST_GUESSES]
                    self.writes += 1
        return result


def arithmetic_engine(max_running=4, step_tokens=100, pages=512, snapshots=8, **options):
    limits = EngineLimits(max_running, step_tokens, pages, pages * 16, snapshots=snapshots)
    return Engine(RecurrentArithmetic(limits), limits, **options)


@pytest.mark.parametrize("options", [{}, {"overlap": True}, {"drafter": half_right_drafter}])
def test_slots_add_up_and_hold_the_right_state_under_random_traffic(options):
    for seed in range(25):
        rng, outputs, requests = random.Random(seed), Outputs(), []
        sizes = rng.randint(1, 5), rng.choice([3, 17, 100]), rng.randint(8, 20), rng.randint(1, 9)
        engine = arithmetic_engine(*sizes, **options)
        while len(requests) < 8 or engine.has_work:
            if len(requests) < 8 and rng.random() < 0.2:
                prompt = [*text(rng.randrange(70), rng.randrange(2), VOCAB), rng.randrange(VOCAB)]
                requests.append(Request(len(requests), prompt, rng.randint(1, 40)))
                engine.add(requests[-1])
            if rng.random() < 0.01:
                engine.abort(rng.randrange(8))
            outputs.record(engine.step())
            audit(engine.scheduler.pool, engine.scheduler.running)
        for request in requests:
            drawn = outputs[request.id].token_ids
            assert (
                drawn
                == expected_output(request)[: None if outputs[request.id].finish else len(drawn)]
            )


def test_a_step_writes_one_state_however_many_tokens_it_guesses():
    engine = arithmetic_engine(drafter=half_right_drafter)
    outputs = run(engine, Request(0, [1], 160))
    assert engine.runner.writes <= outputs.steps + 160 // 16
    assert len(engine.runner.states) - 1 == 2  # the working slot, and a snapshot that moves along


def test_long_prompts_take_few_snapshots_and_never_more_than_the_limit():
    engine = arithmetic_engine(step_tokens=500, snapshots=9)
    used = []
    for seed in range(6):
        run(engine, Request(0, text(1000, seed, VOCAB), 1))
        used.append(len(engine.runner.states) - 1)
    assert (used[0], used[-1]) == (1 + 4, 1 + 9)
    # The fallbacks of later prompts have not pushed out where the first one ended.
    assert run(engine, Request(0, text(1000, 0, VOCAB), 1))[0].cached_tokens == 992


def test_the_slots_are_sized_to_the_memory():
    def limits(free, **options):
        chosen = EngineOptions(**options)
        return resolve_limits(
            chosen, "cpu", StateSizes(4096, 12 << 10, recurrent_bytes=24 * MIB), free
        )

    assert (limits(1 << 40).max_running, limits(1 << 40).snapshots) == (64, 21)
    assert limits(1 << 40, kv_cache_tokens=204_800).snapshots == 100
    assert (limits(960 * MIB).max_running, limits(960 * MIB).snapshots) == (10, 10)
    with pytest.raises(PoolTooLargeError, match=r"recurrent state of 64 .* --max-running"):
        limits(960 * MIB, max_running=64)


class Dictation:
    """Forces a text, though it lets the model depart from every fifth token."""

    is_ready = True

    def __init__(self):
        self.forced = text(200, seed=5)

    def fill_masks(self, masks):
        for ahead, (mask, token) in enumerate(zip(masks, self.forced, strict=False)):
            mask[:] = -1 if (len(self.forced) - ahead) % 5 == 0 else 0
            mask.view("uint32")[token // 32] |= 1 << token % 32

    def advance(self, token):
        del self.forced[0]


def test_forced_tokens_follow_a_prompt_and_roll_back(folder):
    outputs = []
    for step_tokens in (1, 100):  # a step of one token has no room for forced ones
        engine = open_engine(folder, step_tokens=step_tokens)
        engine.add(Request(0, text(45), 60, SAMPLING), Dictation())
        outputs.append(run(engine))
    assert outputs[0] == outputs[1]
    assert outputs[1].steps < 15
