"""`pipit train --from`: the folder serves by itself, and its own library reads it alike."""

import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
import transformers
from PIL import Image
from safetensors.numpy import load_file

from pipit_server.library import Classifier, Encoder
from tests.model.classifiers.record_references import TIMM_MODEL, pictures
from tests.model.classifiers.test_resnets import tiny_resnet
from tests.support.tiny_encoders import save_tiny_encoder

pytestmark = pytest.mark.slow

FOODS = "bread cheese soup apples rice pasta butter carrots honey beans".split()  # noqa: SIM905
BIRDS = "owls ravens gulls sparrows herons larks finches swans hawks wrens".split()  # noqa: SIM905


@pytest.fixture(autouse=True)
def data(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for path in pictures():
        Path("pictures", path.stem).mkdir(parents=True)
        for at in range(4):
            Image.open(path).rotate(5 * at).save(f"pictures/{path.stem}/{at}.jpg")
    texts = [f"I saw some {word}." for word in FOODS + BIRDS] + [""]
    frame = pd.DataFrame({"Said": texts, "kind": ["food"] * 10 + ["bird"] * 11})
    frame.to_csv("texts.csv", index=False)


def tiny_vit(folder, kind):
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 32}
    kind(transformers.ViTConfig(**sizes, intermediate_size=40)).save_pretrained(folder)
    transformers.ViTImageProcessorPil(size={"height": 32, "width": 32}).save_pretrained(folder)


@pytest.mark.parametrize(
    ("save", "processor"),
    [
        (tiny_resnet, transformers.ConvNextImageProcessorPil),
        (lambda to: tiny_vit(to, transformers.ViTModel), transformers.ViTImageProcessorPil),
        (
            lambda to: tiny_vit(to, transformers.ViTForImageClassification),
            transformers.ViTImageProcessorPil,
        ),
    ],
    ids=["ResNet", "ViT without a head", "ViT"],
)
def test_a_head_on_a_model_of_pictures(command, save, processor):
    save("base")
    done = command("train", "cnn", "pictures", "--from", "./base", "--out", "out")
    assert "(3 of 3)" in done.out
    assert "12 pictures in 3 classes" in done.out and "features" not in done.err
    shutil.rmtree("base")
    results = Classifier("./out", dtype="float32").classify(pictures(), logits=True)
    assert [result.label for result in results] == [path.stem for path in pictures()]
    model = transformers.AutoModelForImageClassification.from_pretrained("out")
    pixels = processor.from_pretrained("out")(
        list(map(Image.open, pictures())), return_tensors="pt"
    )
    expected = model(**pixels).logits.detach()
    np.testing.assert_allclose([result.logits for result in results], expected, atol=0.01)


def test_a_head_on_timms_resnet_is_replaced_only_while_the_folder_is_ours(command):
    arguments = ("train", "cnn", "pictures", "--from", TIMM_MODEL, "--out", "out", "--overwrite")
    assert command(*arguments).code == command(*arguments).code == 0
    assert command("classify", pictures()[0], "--local", "./out").out.split()[1] == "cat"
    Path("out/mine.txt").touch()
    assert "did not write" in command(*arguments).err


def test_a_head_on_the_usual_text_model(command):
    from sentence_transformers import SentenceTransformer

    done = command(
        "train", "text", "texts.csv", "--text", "said", "--label", "kind", "--out", "out"
    )
    assert "rows without a text are left out: 1, the first on line 22" in done.err
    assert not any(path.is_symlink() for path in Path("out").rglob("*"))
    Path("new.csv").write_text("Said,n\nI saw some eagles.,1\nI saw some pizza.,2\n")
    assert command("classify", "new.csv", "--local", "./out", "--out", "scored.csv").code == 0
    assert list(pd.read_csv("scored.csv").label) == ["bird", "food"]
    [result] = Encoder("./out", dtype="float32").classify_texts("A robin", logits=True)
    expected = SentenceTransformer("./out").encode("A robin", output_value="scores")
    np.testing.assert_allclose(result.logits, np.asarray(expected).ravel(), atol=1e-3)


def test_a_head_on_a_plain_encoder(command):
    save_tiny_encoder("base")
    table = ("texts.csv", "--text", "said", "--label", "kind")
    assert command("train", "text", *table, "--from", "./base", "--out", "out").code == 0
    vector = Encoder("./base").embed("owls", normalize=False).vectors[0]
    shutil.rmtree("base")
    head = load_file("out/2_Head/model.safetensors")
    [result] = Encoder("./out").classify_texts("owls", logits=True)
    assert result.logits == pytest.approx(
        head["linear.weight"] @ vector + head["linear.bias"], abs=0.1
    )
    assert (
        "text-classifier already"
        in command("train", "text", *table, "--from", "./out", "--out", "b").err
    )
    assert json.loads(Path("out/config.json").read_text())["pipit_training"]["base"] == "./base"


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("cnn pictures --from digits", "digits is not a ResNet or a ViT"),
        ("cnn pictures --from digits --epochs 3", "--epochs does not apply with --from"),
        ("text texts.csv --text said --label kind --from digits", "not an embedding model"),
        ("text texts.csv --text body --label kind", "no column 'body'; it has Said, kind"),
    ],
)
def test_a_mistake_is_named(command, arguments, cause):
    assert cause in command("train", *arguments.split(), "--out", "out").err
    assert not Path("out").exists()
