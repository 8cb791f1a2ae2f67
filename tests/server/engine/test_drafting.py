"""A draft model changes how many steps a reply takes, and nothing else."""

from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from pipit_model.kernels.devices import DeviceError
from pipit_model.kernels.reference import ReferenceKernels
from pipit_model.kernels.sampling import SamplingParams
from pipit_server.engine import loading
from pipit_server.engine.decoder.messages import Request
from pipit_server.engine.drafting.estimates import Acceptance, Guess, StepCost
from pipit_server.engine.drafting.lookup import Lookup
from tests.support.audits import audit
from tests.support.engines import Outputs, fix_cost, open_engine, run
from tests.support.tiny_models import save_tiny_model

CONTEXT = {"max_position_embeddings": 512}
SAMPLINGS = [
    SamplingParams(temperature=0),
    SamplingParams(seed=1, temperature=0.7, top_k=20, top_p=0.8, logprobs=2),
    SamplingParams(seed=2, top_p=0.9, logit_bias=((7, 3.0),)),
    SamplingParams(seed=3, repetition_penalty=1.5, frequency_penalty=1, logprobs=0),
]
REQUEST = Request(0, list(range(10, 47)), 100, SAMPLINGS[1])


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    """`model` is also a good draft for itself, and `stranger` is a useless one."""
    root = tmp_path_factory.mktemp("drafts")
    save_tiny_model(root / "model", "llama", **CONTEXT)
    save_tiny_model(root / "stranger", "gpt2", n_positions=512, vocab_size=320)
    save_tiny_model(root / "short", "llama", max_position_embeddings=48)
    return root


@pytest.fixture(scope="module")
def plain(root):
    return open_engine(root / "model", speculation=False, threads=1)


def with_draft(root, draft="model", model_cost=(50, 1), draft_cost=(3, 0.3), **options):
    engine = open_engine(root / "model", root / draft, threads=1, **options)
    small = engine.drafter.draft_steps.draft.runner
    fix_cost(engine.runner, *model_cost)
    fix_cost(small, *draft_cost)
    engine.draft_steps, launch = [], small.launch

    def noting_sizes(plan):
        engine.draft_steps.append([chunk.end - chunk.start for chunk in plan.chunks])
        return launch(plan)

    small.launch = noting_sizes
    return engine


@pytest.mark.parametrize("sampling", SAMPLINGS)
def test_the_same_bits_in_fewer_steps(root, plain, sampling):
    request = replace(REQUEST, sampling=sampling)
    outputs = run(with_draft(root), request)
    assert outputs == run(plain, request)
    assert outputs.steps < 80  # random weights lose much in four bits


def test_the_draft_follows_the_model_exactly_if_both_have_the_same_weights(root, monkeypatch):
    """So its pages and its penalties are right."""
    monkeypatch.setattr(Lookup, "guesses", lambda *_: iter(()))
    for sampling in (SAMPLINGS[0], SAMPLINGS[3], SamplingParams(temperature=0.2, min_p=0.1)):
        request = Request(0, [1, 2, 3, 4, 1, 2, 3, 5] * 3, 200, sampling)
        engine = with_draft(root, dtype="int4")
        outputs = run(engine, request)
        assert outputs.guessed == 200 - outputs.steps > 100


def test_the_draft_goes_on_from_guesses_by_look_up_and_rolls_back_the_wrong_ones(root, monkeypatch):
    request = Request(0, list(range(30)), 200, SAMPLINGS[3])
    truth = [*request.prompt_ids, *run(with_draft(root, dtype="int4"), request)[0].token_ids, 0]
    verdicts = []

    def sure_of_every_third(self, tokens, guessed):
        if (position := len(tokens) + len(guessed)) % 3 == 0:
            yield Guess(truth[position] ^ (position % 12 == 0), "look-up", 1)

    monkeypatch.setattr(Lookup, "guesses", sure_of_every_third)
    monkeypatch.setattr(Acceptance, "record", lambda _, *verdict: verdicts.append(verdict))
    outputs = run(with_draft(root, dtype="int4"), request)
    assert outputs[0].token_ids == truth[30:-1]
    by_look_up = [was_right for guess, was_right in verdicts if guess.evidence == "look-up"]
    by_draft = [was_right for guess, was_right in verdicts if guess.evidence != "look-up"]
    assert min(by_look_up.count(True), by_look_up.count(False)) > 10
    assert len(by_draft) > 80
    assert all(by_draft)


def test_a_model_and_a_draft_that_free_the_pages_behind_their_windows(tmp_path):
    save_tiny_model(tmp_path / "model", "mistral", sliding_window=21, **CONTEXT)
    request = Request(0, list(range(70)), 120, SamplingParams(seed=1, logprobs=0))
    expected = run(open_engine(tmp_path / "model", speculation=False, threads=1), request)
    engine = with_draft(tmp_path)
    outputs = run(engine, request)
    assert outputs == expected
    assert engine.drafter.draft_steps.draft.limits.window
    assert outputs.guessed > 30


@pytest.mark.slow
@settings(max_examples=25)
@given(
    arrivals=st.lists(
        st.tuples(st.integers(1, 60), st.integers(1, 40), st.integers(0, 3), st.integers(0, 5)),
        min_size=1,
        max_size=10,
    ),
    draft=st.sampled_from(["model", "stranger", "short"]),
    step_tokens=st.sampled_from([3, 17, 100]),
)
def test_any_traffic_in_a_small_pool(root, plain, arrivals, draft, step_tokens):
    engine = with_draft(root, draft, kv_cache_tokens=128, step_tokens=step_tokens)
    outputs, requests, small = Outputs(), [], engine.drafter.draft_steps.draft
    for length, tokens, sampling, pause in arrivals:
        prompt = [token % 9 for token in range(length)]
        requests.append(Request(len(requests), prompt, tokens, SAMPLINGS[sampling], frozenset({7})))
        engine.add(requests[-1])
        for _ in range(pause):
            outputs.record(engine.step())
            audit(small.pool, list(small.shadows.values()))
    while engine.has_work:
        outputs.record(engine.step())
    assert outputs == run(plain, *requests)


def test_sequences_share_the_drafts_steps(root):
    engine = with_draft(root)
    run(engine, *(replace(REQUEST, id=n, prompt_ids=[n, 5]) for n in range(3)))
    assert max(map(len, engine.draft_steps)) == 3


def test_the_draft_reads_a_prompt_in_steps_and_a_known_prefix_not_at_all(root):
    request, engine = (
        replace(REQUEST, prompt_ids=list(range(200))),
        with_draft(root, step_tokens=64),
    )
    run(engine, request)
    assert engine.draft_steps[:3] == [[64]] * 3
    engine.draft_steps.clear()
    run(engine, replace(request, id=1))
    assert engine.draft_steps[0] == [201 - 192]
    engine.draft_steps.clear()
    run(engine, replace(request, caller="another"))
    assert engine.draft_steps[0] == [64]


def test_it_rests_in_a_crowd_and_for_a_short_reply_to_a_long_prompt(root):
    engine = with_draft(root, step_tokens=512, draft_cost=(3, 1))
    run(engine, *(replace(REQUEST, id=n, prompt_ids=[n]) for n in range(9)))
    run(engine, Request(0, list(range(300)), 8))
    assert engine.draft_steps == []


@pytest.mark.parametrize(
    "changes", [{"draft": "stranger"}, {"draft_cost": (60, 0.1)}, {"model_cost": (1, 50)}], ids=str
)
def test_it_stops_where_it_does_not_pay_but_for_a_few_probes(root, changes):
    engine = with_draft(root, **{"draft_cost": (3, 0.1)} | changes)
    run(engine, Request(0, [5], 400, SamplingParams(seed=1, temperature=0.3, frequency_penalty=2)))
    assert 0 < len(engine.draft_steps) < 150


def test_a_steps_cost_is_learnt_in_spite_of_stalls():
    cost = StepCost()
    seconds = {1: 0.015, 4: 0.018, 6: 0.019, 7: 0.029, 100: 0.2}
    for step, tokens in enumerate([*seconds] * 40):
        cost.record(tokens, 5 if step % 51 == 10 else seconds[tokens])
    assert {tokens: cost.of(tokens) for tokens in seconds} == pytest.approx(seconds, rel=0.1)
    for _ in range(100):  # the machine gets busy, and only one size is timed
        cost.record(1, 0.03)
    assert cost.of(7) > cost.of(1) == pytest.approx(0.03, rel=0.01)
    for _ in range(1000):
        cost.record(1, 0.015)
    assert cost.of(7) < 0.02, "it would never be tried again"


@pytest.mark.parametrize(("device", "cause"), [("cuda", "only on the CPU"), ("cpu", "C kernels")])
def test_it_is_refused_by_name_without_the_c_kernels(root, monkeypatch, device, cause):
    def choose(checkpoint, options):
        return ReferenceKernels(torch.device(device), checkpoint.formats["float32"])

    monkeypatch.setattr(loading, "_choose_kernels", choose)
    with pytest.raises(DeviceError, match=f"--draft .*{cause}"):
        open_engine(root / "model", root / "model")
