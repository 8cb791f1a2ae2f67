"""Adapters that PEFT saved, served beside their base by the `pipit` command."""

import shutil
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from tests.support.producers import save_adapter, tiny_tokenizer
from tests.support.servers import TRANSPORTS, Refused, serving, wait_until
from tests.support.tiny_models import reference_logprobs, save_tiny_model

PROMPT = list(range(20, 60))
ADMIN = {"authorization": "Bearer admin"}


@pytest.fixture(scope="module")
def rig(tmp_path_factory):
    root = tmp_path_factory.mktemp("adapters")
    models = {"base": save_tiny_model(root / "base", "llama", max_position_embeddings=512)}
    tiny_tokenizer().save_pretrained(root / "base")
    models["a"] = save_adapter(root / "a", root / "base", target_modules="all-linear")
    models["b"] = save_adapter(root / "b", root / "base", seed=1)
    models["merged"] = save_adapter(root / "merged", root / "base", modules_to_save=["lm_head"])
    tiny_tokenizer(eos_token="!").save_pretrained(root / "b")
    sources = (root / name for name in ("a", "base", "b", "merged"))
    with serving(*sources, "--dtype", "float32", "--admin-key", "admin") as server:
        yield SimpleNamespace(server=server, models=models, root=root)


def ask(server, model, transport="rest", **fields):
    usual = {"prompt": PROMPT, "max_tokens": 30, "seed": 1, "logprobs": 0, "ignore_eos": True}
    reply = server.generate(transport, model=model, **usual | fields)
    return reply["token_ids"], [entry["logprob"] for entry in reply["logprobs"]]


def test_each_matches_peft_and_has_the_same_bits_among_the_others(rig):
    server, alone = rig.server, {}
    for name, model in rig.models.items():
        tokens, logprobs = alone[name] = ask(server, name)
        expected = reference_logprobs(model, PROMPT + tokens)[len(PROMPT) - 1 : -1]
        assert logprobs == pytest.approx(expected[range(30), tokens].tolist(), abs=1e-4)
    assert len({tuple(logprobs) for _, logprobs in alone.values()}) == 4
    names = [*rig.models] * 6
    with ThreadPoolExecutor(len(names)) as pool:
        assert list(pool.map(lambda name: ask(server, name), names)) == [alone[n] for n in names]
    for transport in TRANSPORTS:
        assert ask(server, "b", transport)[0] == alone["b"][0]
    server.wait_until_idle()


def test_they_share_weights_and_batches_but_no_prefix(rig):
    server = rig.server
    info = {model["name"]: model for model in server.http.get("/info").json()["models"]}
    bases = {name for name, own in info.items() if own["base_version"] == info["base"]["version"]}
    assert bases == {"base", "a", "b"}

    def cached(name):
        reply = server.generate(model=name, prompt=PROMPT[::-1], max_tokens=1)
        return reply["usage"]["cached_tokens"]

    assert [cached(name) for name in ("base", "a", "b", "a", "base")] == [0, 0, 0, 32, 32]

    def shared_steps():
        """Those of `b` that held another sequence too."""
        lone = server.metric("batch_size_bucket", model="b", le="1.0")
        return server.metric("batch_size_count", model="b") - lone

    def run_a_pair():
        with ThreadPoolExecutor(2) as pool:
            list(pool.map(lambda name: ask(server, name, max_tokens=400), "ab"))
        return shared_steps() > before

    before = shared_steps()
    wait_until(run_a_pair, 30)


def test_a_grammar_ends_with_its_own_model_s_token(rig):
    ends = [
        rig.server.generate(model=name, prompt="a", regex="[ab]{3}", logit_bias={1: 50})
        for name in "ab"
    ]
    assert [(own["token_ids"][-1], own["finish_reason"]) for own in ends] == [
        (0, "stop"),
        (1, "stop"),
    ]


def test_hot_loading_unloading_the_base_and_a_crash(rig):
    server = rig.server
    expected = ask(server, "a", max_tokens=400)
    shutil.copytree(rig.root / "a", rig.root / "copy")
    source = {"source": str(rig.root / "copy")}
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(ask, server, "a", max_tokens=400)
        assert server.http.put("/admin/models/late", json=source, headers=ADMIN).is_success
        assert server.http.delete("/admin/models/base", headers=ADMIN).is_success
        assert running.result() == expected
        running = pool.submit(ask, server, "late", max_tokens=400)
        server.worker.kill()
        assert running.result() == expected
    assert server.http.delete("/admin/models/a", headers=ADMIN).is_success
    assert ask(server, "late", max_tokens=400) == expected
    with pytest.raises(Refused, match="404"):
        ask(server, "a")
