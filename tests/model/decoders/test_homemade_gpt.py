"""State dicts of nanoGPT and of Raschka's book, and the manual's way to serve one."""

import json
import pickle
import re
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file, save_file, save_model

from pipit_client import InvalidRequest
from pipit_model.checkpoint.errors import CheckpointError
from pipit_model.text.tokenizer import TextError, Tokenizer
from pipit_server import LanguageModel
from pipit_server.kinds import open_checkpoint
from tests.support.homemade_gpts import BookGPT, NanoGPT
from tests.support.mock_hub import mock_hub
from tests.support.references import assert_matches_transformers
from tests.support.servers import serving
from tests.support.tiny_models import randomised

NANO = {"n_layer": 2, "n_head": 3, "n_embd": 48, "block_size": 128, "vocab_size": 300}
BOOK = {"n_layers": 2, "n_heads": 3, "emb_dim": 48, "context_length": 128, "vocab_size": 300}
BOOK |= {"qkv_bias": False, "drop_rate": 0.1}
PAGE = (Path(__file__).parents[3] / "docs/your-gpt.md").read_text()
TRAIN, SAVE, CONVERT, WRITE_TOKENIZER = re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL)


def save(folder, config, prefix=None):
    """Without a prefix, a tied matrix is stored under one name, and with one under both."""
    model = randomised((BookGPT if "emb_dim" in config else NanoGPT)(**config))
    (folder / "config.json").write_text(json.dumps(config))
    if prefix is None:
        save_model(model, folder / "model.safetensors")
    else:
        state = {prefix + name: tensor.clone() for name, tensor in model.state_dict().items()}
        save_file(state, folder / "model.safetensors")
    return model


class AsTransformers:
    device = "cpu"

    def __init__(self, model):
        self.model = model

    def __call__(self, ids):
        return SimpleNamespace(logits=self.model(ids))


@pytest.mark.parametrize(
    ("config", "prefix"),
    [
        (NANO, None),
        (NANO | {"bias": False, "dropout": 0.2}, "_orig_mod."),
        (NANO | {"activation_function": "gelu_new"}, None),
        (NANO | {"activation_function": "relu", "learning_rate": 0.1, "eos_token_id": 3}, None),
        (BOOK, None),
        (BOOK | {"qkv_bias": True}, "module._orig_mod."),
    ],
)
def test_it_matches_torch(tmp_path, config, prefix):
    assert_matches_transformers(tmp_path, AsTransformers(save(tmp_path, config, prefix)))


def change_tensors(folder, change):
    save_file(change(load_file(folder / "model.safetensors")), folder / "model.safetensors")


def transpose_the_oblong(state):
    return {
        name: tensor.T.contiguous() if re.search(r"(c_attn|mlp|ff)\..*weight", name) else tensor
        for name, tensor in state.items()
    }


def to_pickle(folder, name):
    state = {k: v.clone() for k, v in load_file(folder / "model.safetensors").items()}
    (folder / "model.safetensors").unlink()
    torch.save(state, folder / name)


def write_config(folder, **values):
    (folder / "config.json").write_text(json.dumps(values))


MISTAKES = {
    r"ckpt\.pt holds pickled.*save_file": lambda f: to_pickle(f, "ckpt.pt"),
    r"model\.safetensors holds pickled": lambda f: to_pickle(f, "model.safetensors"),
    r"if gpt\.safetensors holds all the weights, rename": lambda f: (
        f / "model.safetensors"
    ).rename(f / "gpt.safetensors"),
    r"config\.json is missing.*the dict that built it": lambda f: (f / "config.json").unlink(),
    "does not give the model's sizes.*the dict that built it": lambda f: write_config(f, width=48),
    "the other way round.*with no matrix transposed": lambda f: change_tensors(
        f, transpose_the_oblong
    ),
    r"holds `gain\.weight`": lambda f: change_tensors(
        f, lambda state: state | {"gain.weight": torch.ones(48)}
    ),
    "300 tokens are not GPT-2's": lambda f: None,
}


@pytest.mark.parametrize("config", [NANO, BOOK], ids=["nanoGPT", "book"])
@pytest.mark.parametrize("message", MISTAKES)
def test_a_mistake_gets_a_message_that_says_what_to_do(tmp_path, config, message):
    save(tmp_path, config)
    MISTAKES[message](tmp_path)
    with pytest.raises(CheckpointError, match=message):
        open_checkpoint(str(tmp_path))[1].locate_tokenizer()


@pytest.mark.parametrize("config", [NANO, BOOK], ids=["nanoGPT", "book"])
@pytest.mark.parametrize(
    "key", ["activation", "layer_norm_epsilon", "window_size", "logit_softcap", "causal", "mine"]
)
def test_a_key_that_may_change_the_result_is_refused(tmp_path, config, key):
    save(tmp_path, config)
    write_config(tmp_path, **config, batch_size=8, attn_pdrop=0.1, **{key: False})
    with pytest.raises(CheckpointError, match=f"has `{key}`, which"):
        open_checkpoint(str(tmp_path))


def test_the_tanh_gelu_is_not_taken_for_the_exact_one(tmp_path):
    """The two differ by less than the comparison with torch allows."""
    save(tmp_path, NANO | {"activation_function": "gelu_new"})
    assert open_checkpoint(str(tmp_path))[1].spec.layers[0].feed_forward.activation == "gelu_tanh"


@pytest.mark.parametrize("config", [NANO, None])
def test_the_gpt_of_the_video_lecture_is_named(tmp_path, config):
    names = "token_embedding_table", "blocks.0.sa.heads.0.key", "blocks.0.ffwd.net.0"
    save_file({f"{n}.weight": torch.ones(4, 4) for n in names}, tmp_path / "model.safetensors")
    if config:
        write_config(tmp_path, **config)
    with pytest.raises(CheckpointError, match="video lecture, with matrices for each head"):
        open_checkpoint(str(tmp_path))


def test_calling_it_gpt2_does_not_lead_to_transposing_matrices(tmp_path):
    save(tmp_path, NANO)
    write_config(tmp_path, model_type="gpt2", **NANO)
    with pytest.raises(CheckpointError, match=r"leave the weights as they are.*nothing added"):
        open_checkpoint(str(tmp_path))


def test_one_on_the_hub_comes_with_its_tokenizer(tmp_path):
    (folder := tmp_path / "model").mkdir()
    save(folder, BOOK)
    (folder / "tokenizer.json").write_text("{}")
    with mock_hub(tmp_path / "home") as hub:
        hub.publish("org/mine", folder)
        assert (open_checkpoint("org/mine")[1].locate_tokenizer() / "tokenizer.json").exists()


def test_the_manual_converts_a_checkpoint_of_characters(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    letters, config = "\n !,.Babcdeé", NANO | {"vocab_size": 12}
    model = randomised(NanoGPT(**config))
    for folder in ("out", "data/shakespeare_char"):
        Path(folder).mkdir(parents=True)
    torch.save({"model": model.state_dict(), "model_args": config}, "out/ckpt.pt")
    meta = {"stoi": {letter: at for at, letter in enumerate(letters)}}
    Path("data/shakespeare_char/meta.pkl").write_bytes(pickle.dumps(meta))
    exec(CONVERT + WRITE_TOKENIZER, {})
    ids = [letters.index(letter) for letter in " Bad,  é\n\n"]
    served = LanguageModel("converted", dtype="float32", threads=1)
    [reply] = served.generate(" Bad,  é\n\n", temperature=0, max_tokens=9, progress=False)
    for _ in range(9):
        ids.append(int(model(torch.tensor([ids]))[0, -1].argmax()))
    assert reply.text == "".join(letters[token] for token in ids[-9:])
    with pytest.raises(InvalidRequest, match=r"no token for 'ü', at character 4$"):
        served.generate("Bé üx", progress=False)
    with pytest.raises(TextError, match=r"no token for '\\t', at character 80,001$"):
        Tokenizer(Path("converted")).encode("Bad " * 20_000 + "\t")


class Trainable(NanoGPT):
    """With nanoGPT's way to build it and to get its loss."""

    def __init__(self, config):
        super().__init__(**config)
        torch.nn.init.normal_(self.transformer.wpe.weight, std=0.02)

    def forward(self, ids, targets):
        logits = super().forward(ids)
        return logits, torch.nn.functional.cross_entropy(logits[0], targets[0])


@pytest.mark.slow
def test_the_manual_leads_from_a_training_loop_to_a_reply(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, "model", SimpleNamespace(GPT=Trainable, GPTConfig=dict))
    exec(TRAIN + SAVE, {})
    command, printed = re.search(r"```console\n\$ (.*?)\n(.*?)```", PAGE, re.DOTALL).groups()
    with serving(tmp_path / "my-gpt") as server:
        command = command.replace("http://127.0.0.1:8000", f"--noproxy '*' {server.url}")
        command = command.replace("python ", f"{sys.executable} ")
        assert subprocess.check_output(command, shell=True, text=True) == printed
