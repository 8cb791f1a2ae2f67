import signal
import sys
from unittest.mock import Mock

import pytest

from pipit_client import Client, Internal, InvalidRequest
from pipit_server import LanguageModel
from pipit_server.config.options import ModelOptions
from pipit_server.engine.runners.replay import ReplayRunner
from tests.server.service.generate.test_structured_output import chain_of_arrays
from tests.support.scripted_model import cue, save_scripted_model

PROMPTS = ["Hello", "The pipit is a small bird that " * 8, [1, 2, 3], "\U0001f600", "a b"] * 2


@pytest.fixture(scope="module")
def model(tiny_folder):
    return LanguageModel(tiny_folder, device="cpu", max_running=3)


@pytest.mark.parametrize(
    "options",
    [
        {"temperature": 0, "logprobs": 2, "max_tokens": 5},
        {"top_p": 0.9, "repetition_penalty": 1.2, "stop": ["e", "ing"]},
        {"regex": "[a-z]{3} [0-9]{2}"},
    ],
)
def test_a_batch_gets_exactly_the_servers_replies(model, server, options):
    replies = model.generate(PROMPTS, seed=5, progress=False, **options)
    with Client(server.url) as client:
        expected = [client.generate(text, model="tiny", seed=5, **options) for text in PROMPTS]
    for name in ("text", "token_ids", "logprobs", "finish_reason", "seed", "model_version"):
        assert [getattr(r, name) for r in replies] == [getattr(r, name) for r in expected]


def test_chats_go_through_the_template(tiny_folder, tmp_path):
    template = tmp_path / "chat.jinja"
    template.write_text("{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}")
    model = LanguageModel(tiny_folder, device="cpu", chat_template=str(template))
    chat = [{"role": "user", "content": "Hi"}]
    assert model.detokenize(model.tokenize(chat)) == "user: Hi\n"
    options = {"seed": 1, "max_tokens": 4, "temperature": 1, "top_p": 1}
    first, second = model.generate([chat, "user: Hi\n"], progress=False, **options)
    assert first.token_ids == second.token_ids


def test_it_takes_every_flag_of_a_model(tiny_folder):
    flags = ModelOptions(speculation="off", step_tokens=7).model_dump() | {"tokenizer": tiny_folder}
    facts = LanguageModel(tiny_folder, device="cpu", **flags)._model.facts
    assert facts.limits.step_tokens == 7
    with pytest.raises(TypeError, match=r"unknown argument `port`.*speculation"):
        LanguageModel(tiny_folder, port=1)


def test_the_progress_bar(model, capsys):
    first, second = model.generate(iter(["a", "a"]), max_tokens=4)
    assert first.seed != second.seed
    assert "2/2" in capsys.readouterr().err
    assert len(model.generate("one text", max_tokens=1, progress=False)) == 1
    assert model.generate([], progress=False) == []
    assert capsys.readouterr().err == ""


def test_bad_input_is_named(model, tiny_folder):
    with pytest.raises(InvalidRequest, match=r"prompts\[1\]: .*must not be empty"):
        model.generate(["a", ""])
    with pytest.raises(InvalidRequest, match="`regex` cannot be used"):
        model.generate(["a"], regex="(")
    with pytest.raises(InvalidRequest, match="list of prompts"):
        model.generate([{"role": "user", "content": "Hi"}])
    with pytest.raises(ValueError, match="dtype must be"):
        LanguageModel(tiny_folder, dtype="half")
    with pytest.raises(ValueError, match="digits is a classifier"):
        LanguageModel("digits")


def test_a_failed_batch_leaves_the_model_usable(tmp_path, gpt2_folder):
    save_scripted_model(tmp_path, gpt2_folder)
    model = LanguageModel(tmp_path, device="cpu")
    with pytest.raises(Internal, match="not finite"):
        model.generate([cue(14), cue(1)], temperature=0, progress=False)
    [reply] = model.generate([cue(11)], temperature=0, progress=False)
    assert (reply.text, reply.finish_reason) == ("ab", "stop")


def test_an_interrupt_inside_a_step_does_not_spoil_the_cache(model, server, monkeypatch):
    prompt, options = list(range(100, 150)), {"max_tokens": 4, "seed": 1}
    launch = ReplayRunner.launch

    def interrupted(runner, plan):
        signal.raise_signal(signal.SIGINT)
        return launch(runner, plan)

    usual = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job has none
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(ReplayRunner, "launch", interrupted)
        model.generate([prompt], progress=False, **options)
    assert signal.signal(signal.SIGINT, usual) is signal.default_int_handler
    [reply] = model.generate([prompt], progress=False, **options)
    assert reply.usage.cached_tokens == 48
    assert reply.token_ids == server.generate(model="tiny", prompt=prompt, **options)["token_ids"]


def test_an_exception_inside_a_step_leaves_no_unwritten_page(model, server, monkeypatch):
    prompt, options = list(range(200, 250)), {"max_tokens": 4, "seed": 1, "logprobs": 0}
    with monkeypatch.context() as patch, pytest.raises(MemoryError):
        patch.setattr(ReplayRunner, "launch", Mock(side_effect=MemoryError))
        model.generate([prompt], progress=False, **options)
    [reply] = model.generate([prompt], progress=False, **options)
    with Client(server.url) as client:
        assert reply.logprobs == client.generate(prompt, model="tiny", **options).logprobs
    assert reply.usage.cached_tokens == 0


def test_a_schema_cannot_crash_the_callers_process(model):
    with pytest.raises(InvalidRequest, match="`json_schema` cannot be used: it is nested too"):
        model.generate(["a", "b"], json_schema=chain_of_arrays(2000), progress=False)
    assert model.generate("a", allowed_texts=["b"], progress=False)[0].text == "b"


def test_the_packages_import_without_torch(run):
    code = "import sys, pipit_server, pipit_client; print({'torch', 'grpc'} & set(sys.modules))"
    assert run(sys.executable, "-c", code).stdout == "set()\n"


def test_options_for_each_prompt_beat_the_shared_ones(model):
    each = [{"seed": 1}, {"seed": 2, "max_tokens": 2}]
    replies = model.generate(["a", "a"], per_prompt=each, seed=9, max_tokens=5, progress=False)
    for reply, options in zip(replies, each, strict=True):
        assert (
            reply.token_ids == model.stream("a", **{"max_tokens": 5} | options).result().token_ids
        )
    assert [(reply.seed, len(reply.token_ids)) for reply in replies] == [(1, 5), (2, 2)]
    with pytest.raises(InvalidRequest, match="for each of the 3 prompts"):
        model.generate(["a"] * 3, per_prompt=each)
