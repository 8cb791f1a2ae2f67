"""Every release must open the folders in data/version-1 and -2. Never write them again.

Beside each lie the answers that the torch module itself gave when it was exported.
"""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from pipit_model.checkpoint.errors import CheckpointError
from pipit_model.checkpoint.tensors import fingerprint
from pipit_model.classifiers.checkpoint import ClassifierCheckpoint
from tests.support.classifier_networks import network_of
from tests.support.tables import encode

VERSION_1 = Path(__file__).parent / "data" / "version-1"
VERSION_2 = VERSION_1.with_name("version-2")


@pytest.mark.parametrize("version", [VERSION_1, VERSION_2], ids=lambda path: path.name)
@pytest.mark.parametrize("kind", ["mlp", "cnn"])
def test_a_stored_folder_still_gives_its_answers(kind, version):
    expected = json.loads((version / f"{kind}.json").read_text())
    assert ClassifierCheckpoint.recognises(version / kind)
    checkpoint = ClassifierCheckpoint.open(version / kind)
    if kind == "mlp":
        x = encode(checkpoint.input, expected["rows"])
    else:
        x = checkpoint.input.decode((VERSION_1 / "cnn.png").read_bytes())[None]
    scores = checkpoint.score(network_of(checkpoint)(x).numpy())
    assert checkpoint.kind == kind
    np.testing.assert_allclose(scores.probabilities, expected["probabilities"], atol=1e-5)
    assert [checkpoint.labels[winner] for winner in scores.winners] == expected["labels"]


@pytest.mark.parametrize(
    ("kind", "change", "cause"),
    [
        ("mlp", lambda c: c.update(format_version=3), "is 3; it must be at most 2: upgrade"),
        ("mlp", lambda c: c.update(temperature=2), "`temperature` is unknown"),
        ("mlp", lambda c: c["layers"][0].update(type="lstm"), "`type` is 'lstm'"),
        ("mlp", lambda c: c["layers"][0].update(outputs=9), "`layers.0.weight` has shape"),
        ("mlp", lambda c: c["layers"][0].update(bias=False), "holds `layers.0.bias`"),
        ("mlp", lambda c: c["input"]["columns"][0].update(std=0), "`std` is 0"),
        ("mlp", lambda c: c["output"].update(threshold=1), "`threshold` is 1"),
        ("mlp", lambda c: c["layers"][1].update(inputs=[1]), "numbers of earlier layers"),
        ("mlp", lambda c: c["layers"][1].update(inputs=[0, -1]), "cannot take the shape"),
        ("mlp", lambda c: c["input"]["columns"][0].update(seen=[2, 1]), "the least value"),
        ("cnn", lambda c: c["labels"].pop(), r"gives \[3\], but 2 labels"),
        ("cnn", lambda c: c["input"].update(resize=4), "cannot be resized to 4"),
        ("cnn", lambda c: c["layers"][3].update(kernel=[50, 50]), "layers.3 leaves nothing"),
    ],
)
def test_a_faulty_folder_is_refused_by_name(tmp_path, kind, change, cause):
    folder = shutil.copytree(VERSION_1 / kind, tmp_path / kind)
    config = json.loads((folder / "config.json").read_text())
    change(config)
    (folder / "config.json").write_text(json.dumps(config))
    with pytest.raises(CheckpointError, match=cause):
        ClassifierCheckpoint.open(folder)


def test_the_version_follows_the_contents_and_not_the_place(tmp_path):
    folder = shutil.copytree(VERSION_1 / "mlp", tmp_path / "copy")
    original = fingerprint(ClassifierCheckpoint.open(VERSION_1 / "mlp").files)
    assert fingerprint(ClassifierCheckpoint.open(folder).files) == original
    config = folder / "config.json"
    config.write_text(config.read_text().replace('"yes"', '"oui"'))
    assert fingerprint(ClassifierCheckpoint.open(folder).files) != original
