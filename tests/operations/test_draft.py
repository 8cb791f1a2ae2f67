"""`--draft`, as a user gives it."""

import json
import subprocess

import pytest

from pipit_client import Client
from pipit_model.checkpoint.errors import CheckpointError
from pipit_server import LanguageModel
from tests.operations.soak.clients import essence
from tests.support.producers import save_adapter, tiny_tokenizer
from tests.support.servers import PIPIT, clean_environment, serving, wait_until
from tests.support.tiny_models import save_tiny_model

REQUEST = {"prompt": "a b", "max_tokens": 150, "seed": 1, "logprobs": 2, "ignore_eos": True}
CONFIG = """
draft = "small"
[models.guessed]
source = "model"
[models.guessed-adapter]
source = "adapter"
[models.plain]
source = "model"
speculation = "off"
[models.plain-adapter]
source = "adapter"
speculation = "off"
"""


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("draft")
    for name in ("model", "small"):
        save_tiny_model(root / name, "llama", max_position_embeddings=512)
        tiny_tokenizer().save_pretrained(root / name)
    save_adapter(root / "adapter", root / "model")
    save_tiny_model(root / "narrow", "llama", vocab_size=100)
    (root / "pipit.toml").write_text(CONFIG)
    return root


@pytest.fixture(scope="module")
def drafted(root, with_faults):
    with serving(
        "--config", root / "pipit.toml", "--threads", 1, environment=with_faults
    ) as server:
        yield server


@pytest.mark.parametrize("suffix", ["", "-adapter"])
@pytest.mark.parametrize("more", [{}, {"regex": "(ab=[a-z]{3};){9}", "ignore_eos": False}], ids=len)
def test_the_reply_is_that_without_a_draft(drafted, suffix, more):
    guessed, plain = (
        essence(drafted.generate(model=name + suffix, **REQUEST | more))
        for name in ("guessed", "plain")
    )
    assert guessed == plain


def test_info_and_the_metrics_show_the_acceptance(drafted, root):
    drafted.generate(model="guessed", **REQUEST)
    made = drafted.metric("draft_tokens_total", model="guessed")
    right = drafted.metric("accepted_draft_tokens_total", model="guessed")
    assert 0 < right <= made
    for url in (drafted.url, f"grpc://{drafted.grpc_address}"):
        with Client(url) as client:
            shown = {model.name: (model.draft, model.draft_acceptance) for model in client.models()}
        assert shown["guessed"] == (str(root / "small"), right / made)
        assert shown["plain"] == (None, None)


@pytest.mark.slow
def test_a_reply_goes_on_unbroken_after_a_crash(drafted, brake, pool):
    expected = essence(drafted.generate(model="plain", **REQUEST))
    tokens = drafted.metric("generated_tokens_total")
    with brake():
        call = pool.submit(drafted.generate, model="guessed", **REQUEST)
        wait_until(lambda: drafted.metric("generated_tokens_total") > tokens + 4)
        drafted.worker.kill()
    assert essence(call.result()) == expected
    assert drafted.metric("engine_restarts_total") == 1


def test_a_draft_that_cannot_guess_for_the_model_is_refused_by_name(root, tiny_folder):
    for draft, cause in [
        (tiny_folder, "another vocabulary, in which token"),
        (root / "narrow", "another vocabulary, of 100 tokens"),
        (root / "adapter", "an adapter"),
        ("digits", "not a language model"),
        (root / "absent", "absent"),
    ]:
        with pytest.raises(CheckpointError, match=f"^{draft} cannot be the --draft of .*{cause}"):
            LanguageModel(root / "model", device="cpu", draft=draft)


@pytest.mark.slow
def test_batch_and_the_library_take_it(root, tmp_path):
    (tmp_path / "in.jsonl").write_text(json.dumps(REQUEST))
    files = [tmp_path / "in.jsonl", "--out", tmp_path / "out.jsonl"]
    command = [*PIPIT, "batch", root / "model", *files, "--draft", root / "small"]
    subprocess.run(command, check=True, env=clean_environment(PIPIT_DEVICE="cpu"))
    model = LanguageModel(root / "model", device="cpu", draft=root / "small")
    [reply] = model.generate("a b", max_tokens=150, seed=1, ignore_eos=True, progress=False)
    assert json.loads((tmp_path / "out.jsonl").read_text())["token_ids"] == reply.token_ids
    assert model.describe().draft_acceptance is not None
