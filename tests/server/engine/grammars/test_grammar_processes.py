"""The gate and its real processes. A suspended process stands for a grammar that is slow."""

import gc
import pickle
import signal
import threading
from dataclasses import replace
from unittest import mock

import psutil
import pytest

from pipit_model.kernels.sampling import SamplingParams
from pipit_model.text.tokenizer import Tokenizer
from pipit_server.engine.decoder.messages import Grammar, Request
from pipit_server.engine.grammars.constrained import ConstrainedEngine
from pipit_server.engine.grammars.processes import GrammarLauncher
from tests.operations.support import has_ended
from tests.support.engines import Outputs, fix_cost, open_engine
from tests.support.servers import wait_until

pytestmark = pytest.mark.slow

EOS = frozenset({50256})
LETTERS = "[a-z ]{2000}"


class WatchedLauncher(GrammarLauncher):
    def __init__(self, tokenizer):
        super().__init__(pickle.dumps(tokenizer), EOS)
        self.children, self.suspends = [], False

    def fork(self):
        child = super().fork()
        process = psutil.Process(child.pid)
        if self.suspends:
            process.suspend()
        self.children.append(process)
        return child


class Rig:
    def __init__(self, engine, launcher):
        self.has_news, self.outputs, self.reasons = threading.Event(), Outputs(), {}
        self.gate = ConstrainedEngine(engine, {0: launcher}, self.has_news.set)

    def add(self, number, pattern=None, tokens=8, **rest):
        grammar = pattern and Grammar("regex", pattern)
        request = Request(number, [5], tokens, SamplingParams(seed=3), EOS, grammar=grammar)
        self.gate.add(replace(request, **rest))

    def run_until(self, condition):
        """As the worker does, it steps only with work or after a nudge."""
        while not condition():
            assert self.gate.has_work or self.has_news.wait(60)
            self.has_news.clear()
            self.outputs.record(report := self.gate.step())
            self.reasons |= {update.request_id: update.reason for update in report.updates}

    def finish(self, *numbers):
        self.run_until(lambda: all(self.outputs[number].finish for number in numbers))
        return [self.outputs[number] for number in numbers]


@pytest.fixture(scope="module")
def tokenizer(tiny_folder):
    return Tokenizer(tiny_folder)


@pytest.fixture(scope="module")
def shared_launcher(tokenizer):
    return WatchedLauncher(tokenizer)


@pytest.fixture
def launcher(shared_launcher):
    """No grammar's process may outlive its requests."""
    shared_launcher.children, shared_launcher.suspends = [], False
    yield shared_launcher
    wait_until(lambda: not any(child.is_running() for child in shared_launcher.children))


@pytest.fixture
def rig(tiny_folder, launcher):
    return Rig(open_engine(tiny_folder, max_running=16), launcher)


def test_many_prompts_share_one_compilation(rig, launcher):
    for number in range(40):
        rig.add(number, LETTERS, tokens=3)
    first, *others = rig.finish(*range(40))
    assert (len(launcher.children), others) == (1, [first] * 39)


def test_one_callers_slow_grammars_hold_up_no_other_caller(rig, launcher):
    launcher.suspends = True
    for number in range(10):
        rig.add(number, f"a{{{number}}}", caller="slow")
    rig.add(10, caller="slow")
    rig.finish(10)
    wait_until(lambda: len(launcher.children) == 4)
    launcher.suspends = False
    rig.add(11, "b", caller="other")
    assert rig.finish(11)[0].finish == "stop"
    assert len(launcher.children) == 5
    for number in range(10):
        rig.gate.abort(number)


def test_steps_go_on_without_a_late_mask_and_the_reply_is_the_same(rig, launcher):
    rig.add(0, LETTERS)
    rig.run_until(lambda: rig.outputs[0].token_ids)
    launcher.children[0].suspend()
    rig.add(1, tokens=20)
    rig.finish(1)
    rig.run_until(lambda: not rig.gate.has_work)
    assert len(rig.outputs[0].token_ids) <= 2
    launcher.children[0].resume()
    rig.finish(0)
    rig.add(2, LETTERS)
    assert rig.finish(2) == [rig.outputs[0]]


def test_forced_text_takes_one_step_and_keeps_its_bits(tiny_folder, launcher):
    pattern = "(The meadow pipit sings above the heather at [0-9] in the morning\\. ){3}"
    sampling = SamplingParams(seed=3, frequency_penalty=0.5, logprobs=2)
    outputs, draws = [], []
    for step_tokens in (1, 5, 96):  # a step of one token has no room for forced ones
        rig = Rig(engine := open_engine(tiny_folder, step_tokens=step_tokens), launcher)
        with mock.patch.object(engine.runner, "launch", wraps=engine.runner.launch) as launch:
            rig.add(0, pattern, tokens=99, sampling=sampling)
            outputs += rig.finish(0)
        draws.append(launch.call_count)
    assert outputs == outputs[:1] * 3
    assert draws[0] == len(outputs[0].token_ids) > 40
    assert draws[2] <= 7
    rig.add(1, pattern, tokens=6, sampling=sampling)
    assert rig.finish(1)[0].token_ids == outputs[0].token_ids[:6]


@pytest.mark.parametrize("has_draft", [False, True])
def test_guesses_that_the_grammar_allows_save_steps_and_keep_the_bits(
    tiny_folder, launcher, has_draft
):
    sampling = SamplingParams(seed=3, top_k=20, frequency_penalty=0.5, logprobs=2)
    # The first teaches guesses, of which the last forbids some.
    patterns = "[^0-9]{2000}", "[^0-9]{2000}", "[^0-9z]{90}, and then [^0-9a]{2000}"
    plain = Rig(open_engine(tiny_folder, dtype="int4", speculation=False), launcher)
    engine = open_engine(tiny_folder, tiny_folder if has_draft else None, dtype="int4")
    fix_cost(engine.runner, 50, 0.1)
    if has_draft:
        fix_cost(engine.drafter.draft_steps.draft.runner, 1, 0.01)
    guessing, steps = Rig(engine, launcher), []
    for number, pattern in enumerate(patterns):
        with mock.patch.object(engine.runner, "launch", wraps=engine.runner.launch) as launch:
            for rig in (plain, guessing):
                rig.add(number, pattern, tokens=60, sampling=sampling)
            assert guessing.finish(number) == plain.finish(number)
        steps.append(launch.call_count)
    assert steps[1] < 25
    assert steps[0] < 55 if has_draft else steps[0] > 55


def test_preempted_sequences_go_on_as_they_would_alone(tiny_folder, launcher):
    rig = Rig(open_engine(tiny_folder, max_running=4, kv_cache_tokens=96), launcher)
    for number in range(4):
        rig.add(number, LETTERS + "?" * (number % 2), tokens=40, caller=str(number))
    outputs = rig.finish(*range(4))
    rig.add(4, LETTERS, tokens=40)
    assert rig.outputs.preemptions
    assert outputs == rig.finish(4) * 4


def test_sequences_whose_caches_outgrow_the_limit_together_are_served(rig):
    for number in range(16):
        rig.add(number, r"(\w{1,20} ){150,200}", tokens=100)
    outputs = rig.finish(*range(16))
    assert [output.finish for output in outputs] == ["length"] * 16
    assert len({tuple(output.token_ids) for output in outputs}) == 1


def test_a_mask_that_is_too_hard_fails_its_own_request(rig):
    rig.add(0, "[a-z ]*[a-m][a-z ]{200}x", tokens=200)
    rig.add(1, LETTERS)
    assert [output.finish for output in rig.finish(0, 1)] == ["rejected", "length"]
    assert "too complex for the limits" in rig.reasons[0]


def test_a_limit_is_blamed_on_the_grammar(rig, launcher):
    rig.add(0, LETTERS)
    rig.run_until(lambda: rig.outputs[0].token_ids)
    launcher.children[0].send_signal(signal.SIGPROF)
    assert rig.finish(0)[0].finish == "rejected"
    assert "limit of 5 s" in rig.reasons[0]


@pytest.mark.parametrize("victim", [lambda child: child, psutil.Process.parent])
def test_sequences_resume_after_a_kill_from_outside(rig, launcher, victim):
    counted = "[a-m]{30}[0-9]{12}[n-z]{300}"  # each mask depends on all that came before
    rig.add(0, counted, tokens=30)
    rig.run_until(lambda: len(rig.outputs[0].token_ids) > 2)
    rig.add(1, counted, tokens=30)
    rig.run_until(lambda: len(rig.outputs[1].token_ids) > 2)
    victim(launcher.children[0]).kill()
    outputs = rig.finish(0, 1)
    assert len(launcher.children) == 2
    rig.add(2, counted, tokens=30)
    assert outputs == rig.finish(2) * 2


def test_a_sequence_resumes_after_its_process_froze(rig, launcher, monkeypatch):
    monkeypatch.setattr(launcher, "hang_seconds", 0.3)
    rig.add(0, LETTERS, tokens=20)
    rig.run_until(lambda: rig.outputs[0].token_ids)
    launcher.children[0].suspend()
    outputs = rig.finish(0)
    assert has_ended(launcher.children[0])
    rig.add(1, LETTERS, tokens=20)
    assert outputs == rig.finish(1)


def test_a_launcher_whose_engine_died_while_it_started_is_silent(tokenizer, capfd):
    launcher = GrammarLauncher(pickle.dumps(tokenizer)[:-1000], EOS)
    with pytest.raises(ConnectionError):
        launcher.fork()
    assert capfd.readouterr().err == ""


def test_a_process_that_is_killed_again_and_again_is_an_error(rig, launcher):
    launcher.suspends = True
    rig.add(0, LETTERS)
    rig.gate.step()
    for count in (1, 2, 3):
        wait_until(lambda count=count: len(launcher.children) == count)
        launcher.children[-1].kill()
    assert rig.finish(0)[0].finish == "error"
    assert "the log says" in rig.reasons[0]


def test_an_exception_of_our_own_is_logged_and_is_no_rejection(rig, caplog):
    rig.add(0, grammar=Grammar("allowed_texts", "private, and not JSON"))
    assert rig.finish(0)[0].finish == "error"
    assert "JSONDecodeError" in caplog.text
    assert "private" not in caplog.text


def test_the_launcher_starts_late_comes_back_and_ends_with_its_model(tiny_folder, tokenizer):
    before, launcher = psutil.Process().children(), WatchedLauncher(tokenizer)

    def launchers():
        return [child for child in psutil.Process().children() if child not in before]

    rig = Rig(open_engine(tiny_folder), launcher)
    rig.add(0)
    rig.finish(0)
    assert launchers() == []
    rig.add(1, "a")
    rig.finish(1)
    [first] = launchers()
    wait_until(lambda: not first.children())
    first.kill()
    wait_until(lambda: has_ended(first))
    rig.add(2, "a")
    assert rig.finish(2) == [rig.outputs[1]]
    [second] = launchers()
    del rig, launcher
    wait_until(lambda: gc.collect() is not None and has_ended(second))
