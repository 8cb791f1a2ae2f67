"""Every kind of model is served, in each way, where importing torch fails."""

import json
import shutil
import subprocess
import sys

import psutil
import pytest
import torch

from benchmarks.gpu_check.kind_checks import save_classifier
from pipit_model.kernels import devices, nvidia_driver
from pipit_model.kernels.definitions import CPU
from pipit_server import Classifier, Encoder, LanguageModel
from tests.support.families import CASES
from tests.support.producers import save_adapter
from tests.support.servers import PIPIT, clean_environment, serving
from tests.support.tiny_encoders import save_tiny_encoder
from tests.support.tiny_models import tiny_model

PICTURE = "docs/samples/cat.jpg"
SAMPLING = {"max_tokens": 24, "seed": 1, "logprobs": 1}
DECODERS = "llama", "adapter", "experts", "recurrent", "windows"

# The library's answers, as JSON.
ANSWERS = """
import json, sys
from pathlib import Path
from pipit_server import Classifier, Encoder, LanguageModel

folder, picture, sampling = Path(sys.argv[1]), Path(sys.argv[2]), json.loads(sys.argv[3])
drafted = LanguageModel(folder / "llama", dtype="int8", draft=folder / "llama")
print(json.dumps([
    drafted.generate("A small bird", **sampling)[0].token_ids,
    Encoder(folder / "bert").embed("A small bird").vectors.tolist(),
    repr(Classifier(folder / "vit").classify([picture])),
]))
"""


@pytest.fixture(scope="module")
def no_torch(tmp_path_factory):
    """Variables that reach the worker and the sandbox too."""
    folder = tmp_path_factory.mktemp("no-torch")
    (folder / "sitecustomize.py").write_text("import sys; sys.modules['torch'] = None")
    return {"PYTHONPATH": str(folder)}


@pytest.fixture(scope="module")
def models(tmp_path_factory, gpt2_folder):
    root = tmp_path_factory.mktemp("models")
    families = {
        "llama": ("llama", {}),
        "experts": CASES["qwen3 with experts"],
        "recurrent": CASES["qwen3.5"],
        "windows": CASES["gemma"],
    }
    for name, (family, settings) in families.items():
        model = tiny_model(family, vocab_size=50257, **settings)
        model.to(torch.bfloat16).save_pretrained(root / name)
        shutil.copy(gpt2_folder / "tokenizer.json", root / name)
    save_adapter(root / "adapter", root / "llama", target_modules="all-linear")
    save_tiny_encoder(root / "bert")
    for name in ("mlp", "resnet", "vit"):
        save_classifier(name, root / name)
    return root


def run(environment, *command):
    arguments = list(map(str, command))
    return subprocess.run(
        arguments, env=clean_environment(**environment), capture_output=True, text=True
    )


def test_a_server(models, no_torch, request):
    picture = request.config.rootpath / PICTURE
    with serving(*sorted(models.iterdir()), "--threads", 1, environment=no_torch) as server:
        for name in DECODERS:
            reply = server.generate(model=name, prompt="A small bird", **SAMPLING)
            [expected] = LanguageModel(models / name).generate("A small bird", **SAMPLING)
            assert reply["token_ids"] == list(expected.token_ids)
        reply = server.post("/v1/embeddings", {"model": "bert", "input": "A small bird"})
        [vector] = Encoder(models / "bert").embed("A small bird").vectors
        assert reply["data"][0]["embedding"] == pytest.approx(vector.tolist(), rel=1e-6)
        assert server.post("/classify", {"model": "mlp", "features": [[1] * 8]})["results"]
        for name in ("resnet", "vit"):
            reply = server.http.post(f"/classify?model={name}", content=picture.read_bytes())
            assert reply.json()["results"]
        assert "WARNING" not in server.log


@pytest.mark.slow
def test_the_library(models, no_torch, request):
    picture = request.config.rootpath / PICTURE
    done = run(no_torch, sys.executable, "-c", ANSWERS, models, picture, json.dumps(SAMPLING))
    assert done.returncode == 0, done.stderr
    [reply] = LanguageModel(models / "llama", dtype="int8").generate("A small bird", **SAMPLING)
    assert json.loads(done.stdout) == [
        list(reply.token_ids),
        Encoder(models / "bert").embed("A small bird").vectors.tolist(),
        repr(Classifier(models / "vit").classify([picture])),
    ]


@pytest.mark.slow
def test_the_commands(models, no_torch, request, tmp_path):
    (lines := tmp_path / "in.jsonl").write_text('{"prompt": "A small bird", "max_tokens": 2}')
    for command in [
        ("inspect", models / "adapter"),
        ("batch", models / "windows", lines, "--out", tmp_path / "out.jsonl"),
        ("classify", "--local", models / "resnet", request.config.rootpath / PICTURE),
    ]:
        done = run(no_torch, *PIPIT, *command)
        assert done.returncode == 0, done.stderr


@pytest.mark.slow
def test_what_needs_torch_says_how_to_get_it(no_torch, tmp_path):
    for feature, command in {
        "training": (*PIPIT, "train", "cnn", tmp_path, "--out", tmp_path / "out"),
        "device cuda": (*PIPIT, "serve", "digits", "--device=cuda", "--port=0", "--grpc-port=0"),
        "export_classifier": (sys.executable, "-c", "from pipit_model import export_classifier"),
    }.items():
        done = run(no_torch, *command)
        assert done.returncode == 1
        assert f"{feature} needs torch" in (last := done.stderr.splitlines()[-1])
        assert " install " in last


def test_a_gpu_that_goes_unused_is_mentioned(monkeypatch, caplog, tmp_path):
    (tmp_path / "0000:01:00.0").mkdir()
    monkeypatch.setattr(nvidia_driver, "_GPUS", tmp_path)
    monkeypatch.setitem(sys.modules, "torch", None)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert (devices.choose_device("auto"), caplog.text) == (CPU, "")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    assert (devices.choose_device("cpu"), caplog.text) == (CPU, "")
    assert devices.choose_device("auto") == CPU
    assert "although there is a GPU" in caplog.text
    assert "needs torch" in caplog.text


@pytest.mark.skipif(nvidia_driver.may_have_gpu(), reason="needs a machine without a GPU")
def test_an_installed_torch_is_not_imported_without_a_sign_of_a_gpu():
    with serving("digits", "--device", "auto") as server:
        for process in (server.worker, psutil.Process(server.process.pid)):
            assert not [area.path for area in process.memory_maps() if "libtorch" in area.path]
