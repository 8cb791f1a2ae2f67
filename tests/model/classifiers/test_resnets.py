"""ResNets against transformers, and against what timm and torchvision were recorded to answer."""

import json
import pickle
import subprocess
import sys

import numpy as np
import pytest
import torch
import transformers
from PIL import Image
from safetensors.torch import load_file, save_file

from pipit_model.checkpoint.errors import CheckpointError
from pipit_model.checkpoint.source import locate
from pipit_model.classifiers.checkpoint import ClassifierCheckpoint
from pipit_model.kernels.formats import FORMATS
from pipit_model.kernels.selection import choose_kernels
from pipit_server.kinds import checkpoint_type
from tests.model.classifiers.record_references import (
    REFERENCES,
    TIMM_MODEL,
    pictures,
    seeded_weights,
)
from tests.support.classifier_networks import network_of
from tests.support.plain_reference import PlainReference

RECORDED = json.loads(REFERENCES.read_text())


def decode(checkpoint):
    return torch.from_numpy(np.stack([checkpoint.input.decode(p.read_bytes()) for p in pictures()]))


def tiny_resnet(folder, processor=None, **settings):
    torch.manual_seed(0)
    labels = {number: f"class {number}" for number in range(12)}
    config = transformers.ResNetConfig(
        embedding_size=8, hidden_sizes=[16, 32], depths=[2, 1], id2label=labels, **settings
    )
    model = transformers.ResNetForImageClassification(config)
    model(torch.randn(4, 3, 32, 32))  # moves the running statistics
    model.save_pretrained(folder)
    processor = processor or transformers.ConvNextImageProcessorPil(size={"shortest_edge": 32})
    processor.save_pretrained(folder)
    return model.eval(), processor


@pytest.mark.slow
def test_resnet_50_matches_transformers_from_files():
    folder = locate("microsoft/resnet-50", checkpoint_type)
    checkpoint = ClassifierCheckpoint.open(folder)
    model = transformers.ResNetForImageClassification.from_pretrained(folder).eval()
    processor = transformers.ConvNextImageProcessorPil.from_pretrained(folder)
    pixels = processor([Image.open(p) for p in pictures()], return_tensors="pt").pixel_values
    with torch.no_grad():
        expected = model(pixels).logits.softmax(1).numpy()
    network = network_of(checkpoint)
    order, x = [0, 1, 2, 1, 0], decode(checkpoint)
    scores = checkpoint.score((logits := network(x[order])).numpy())
    assert logits[1:2].equal(network(x[1:2]))
    np.testing.assert_allclose(scores.probabilities, expected[order], atol=1e-4)
    assert (np.argsort(-scores.probabilities)[:, :5] == np.argsort(-expected[order])[:, :5]).all()
    assert "cat" in checkpoint.labels[scores.winners[0]]
    assert checkpoint.parameters == model.num_parameters()
    fast = network_of(checkpoint, choose_kernels(torch.device("cpu"), "int16", 2))
    logits = fast(x)
    assert logits[1:2].equal(fast(x[1:2]))
    np.testing.assert_allclose(logits.softmax(1), expected, atol=0.01)


@pytest.mark.slow
def test_resnet_18_matches_timm_from_files():
    checkpoint = ClassifierCheckpoint.open(locate(TIMM_MODEL, checkpoint_type))
    x = decode(checkpoint)
    scores = checkpoint.score(network_of(checkpoint)(x).numpy())
    for path, pixels, row in zip(pictures(), x, scores.probabilities, strict=True):
        expected = RECORDED["timm"]["pictures"][path.name]
        np.testing.assert_allclose(pixels.flatten()[::5003], expected["pixels"], atol=1e-5)
        assert np.argsort(-row)[:5].tolist() == expected["top"]
        np.testing.assert_allclose(row[expected["top"]], expected["probabilities"], atol=1e-4)
    assert checkpoint.labels[281] == "tabby, tabby cat"


@pytest.mark.slow
@pytest.mark.parametrize(("name", "prefix"), [("basic", ""), ("grouped", "module.")])
def test_a_bare_state_dict_matches_torchvision(tmp_path, name, prefix):
    recorded = RECORDED["torchvision"]["models"][name]
    weights = seeded_weights(recorded["shapes"])
    save_file({prefix + key: w for key, w in weights.items()}, tmp_path / "model.safetensors")
    assert ClassifierCheckpoint.recognises(tmp_path)
    checkpoint = ClassifierCheckpoint.open(tmp_path)
    logits = network_of(checkpoint)(decode(checkpoint))
    np.testing.assert_allclose(logits, recorded["logits"], atol=1e-4)
    assert checkpoint.labels == tuple("0123456")


@pytest.mark.parametrize("in_c", [True, False])
@pytest.mark.parametrize(
    "settings",
    [
        {"layer_type": "basic"},
        {"downsample_in_bottleneck": True, "downsample_in_first_stage": True},
    ],
)
def test_variants_match_transformers_on_either_backend(tmp_path, settings, in_c):
    model, _ = tiny_resnet(tmp_path, **settings)
    checkpoint = ClassifierCheckpoint.open(tmp_path)
    x = decode(checkpoint).contiguous(memory_format=torch.channels_last)
    before, expected = x.clone(), model(x).logits.detach()
    for dtype, tolerance in (("float32", 1e-4), ("bfloat16", 0.1), ("int8", 0.1)):
        cpu = torch.device("cpu")
        kernels = choose_kernels(cpu, dtype, 2) if in_c else PlainReference(cpu, FORMATS[dtype])
        logits = network_of(checkpoint, kernels)(x)
        torch.testing.assert_close(logits, expected, atol=tolerance, rtol=tolerance)
    assert x.equal(before)
    assert checkpoint.labels == tuple(f"class {number}" for number in range(12))


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("ConvNext", {"size": {"shortest_edge": 45}, "crop_pct": 0.7, "resample": 1}),
        ("ConvNext", {"size": {"shortest_edge": 384}, "image_std": [0.1, 0.2, 0.3]}),
        ("ConvNext", {"size": {"shortest_edge": 32}, "do_normalize": False, "do_rescale": False}),
        ("ViT", {"size": {"height": 40, "width": 56}, "image_mean": [0.3, 0.2, 0.1]}),
    ],
)
def test_the_checkpoints_own_preprocessing_is_used(tmp_path, family, settings):
    processor = getattr(transformers, f"{family}ImageProcessorPil")(**settings)
    tiny_resnet(tmp_path, processor)
    expected = processor([Image.open(p) for p in pictures()], return_tensors="pt").pixel_values
    torch.testing.assert_close(decode(ClassifierCheckpoint.open(tmp_path)), expected.float())


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda config, weights: config.update(hidden_act="gelu"), "`hidden_act` is 'gelu'"),
        (lambda config, weights: config.update(depths=[1, 1]), "has no place for"),
        (lambda config, weights: config["id2label"].pop("11"), "12 labels"),
        (lambda config, weights: weights.pop("classifier.1.bias"), "lack the tensor `classifier"),
        (lambda config, weights: weights["classifier.1.bias"].fill_(np.nan), "holds NaN"),
    ],
)
def test_a_faulty_checkpoint_is_refused_by_name(tmp_path, change, cause):
    tiny_resnet(tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    weights = {k: w.clone() for k, w in load_file(tmp_path / "model.safetensors").items()}
    change(config, weights)
    (tmp_path / "config.json").write_text(json.dumps(config))
    save_file(weights, tmp_path / "model.safetensors")
    with pytest.raises(CheckpointError, match=cause):
        network_of(ClassifierCheckpoint.open(tmp_path))


def test_pickled_weights_are_refused(tmp_path):
    torch.save({}, tmp_path / "resnet50.pth")
    assert ClassifierCheckpoint.recognises(tmp_path)
    with pytest.raises(CheckpointError, match=r"resnet50\.pth holds pickled weights"):
        ClassifierCheckpoint.open(tmp_path)


def test_the_front_ends_half_pickles_and_needs_no_torch(tmp_path):
    tiny_resnet(tmp_path)
    checkpoint = ClassifierCheckpoint.open(tmp_path)
    assert pickle.loads(pickle.dumps(checkpoint)) == checkpoint
    script = """
import sys, pathlib
from pipit_model.classifiers.checkpoint import ClassifierCheckpoint
folder, picture = map(pathlib.Path, sys.argv[1:])
ClassifierCheckpoint.open(folder).input.decode(picture.read_bytes())
assert "torch" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script, tmp_path, pictures()[0]], check=True)
