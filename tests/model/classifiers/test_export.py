import json

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

from pipit_model import export_classifier
from pipit_model.classifiers.checkpoint import ClassifierCheckpoint
from pipit_model.classifiers.errors import ExportError
from pipit_model.classifiers.tables import CategoryColumn, NumberColumn
from tests.support.classifier_networks import network_of
from tests.support.ordinary_cnn import Ordinary
from tests.support.tables import encode


class Apply(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def classify(folder, rows):
    checkpoint = ClassifierCheckpoint.open(folder)
    logits = network_of(checkpoint)(encode(checkpoint.input, rows))
    return checkpoint.score(logits.numpy())


def xor():
    module = nn.Sequential(nn.Linear(2, 2), nn.ReLU(), nn.Linear(2, 1, bias=False))
    values = {"0.weight": [[1, 1], [1, 1]], "0.bias": [0, -1], "2.weight": [[1, -2]]}
    module.load_state_dict({name: torch.tensor(value) for name, value in values.items()})
    return module


@pytest.mark.parametrize("ending", [[], [nn.Sigmoid()], [Apply(lambda x: x.squeeze(1).sigmoid())]])
def test_xor_classifies_all_four_inputs(tmp_path, ending):
    export_classifier(nn.Sequential(xor(), *ending), tmp_path, labels=["same", "different"])
    scores = classify(tmp_path, [[0, 0], [0, 1], [1, 0], {"x1": 1, "x2": 1}])
    assert scores.winners.tolist() == [0, 1, 1, 0]  # a score of exactly 0.5 is not above it
    np.testing.assert_allclose(scores.probabilities[:2], [[0.5, 0.5], [0.2689, 0.7311]], atol=1e-4)


def test_the_stored_threshold_decides(tmp_path):
    export_classifier(xor(), tmp_path, labels="ab", threshold=0.75)
    assert classify(tmp_path, [[0, 1]]).winners.tolist() == [0]


def test_an_overflow_is_flagged_for_its_row_alone(tmp_path):
    export_classifier(xor(), tmp_path, labels="ab")
    assert classify(tmp_path, [[3e38, 3e38], [0, 1]]).finite.tolist() == [False, True]


@pytest.mark.parametrize(
    "middle",
    [
        nn.ReLU(inplace=True),
        nn.GELU(),
        nn.GELU("tanh"),
        nn.SiLU(),
        nn.Tanh(),
        nn.Sigmoid(),
        Apply(lambda x: (x > 0).float()),
        Apply(lambda x: (F.relu(x) >= 0).to(x.dtype)),
        Apply(lambda x: torch.heaviside(x, torch.zeros(1))),
        Apply(lambda x: x @ torch.eye(5).flip(0) + torch.arange(5.0)),
        nn.LayerNorm(5),
        nn.LayerNorm(5, elementwise_affine=False),
        nn.BatchNorm1d(5),
        nn.Dropout(),
        nn.LeakyReLU(0.2),
        nn.ReLU6(),
        nn.Hardswish(),
        nn.Hardsigmoid(),
        nn.GroupNorm(1, 5),
        Apply(lambda x: x + x.relu() * x),
    ],
    ids=lambda module: type(module).__name__,
)
def test_an_mlp_gives_its_modules_probabilities(tmp_path, middle):
    module = nn.Sequential(nn.Linear(3, 5), middle, nn.Linear(5, 4), nn.LogSoftmax(1))
    rows, mean, std = torch.randn(9, 3) * 10, torch.tensor([1.0, 2, 3]), 4
    module(rows)
    export_classifier(module, tmp_path, labels="abcd", columns="xyz", mean=mean, std=std)
    assert module.training
    expected = module.eval()((rows - mean) / std).exp().detach()
    np.testing.assert_allclose(classify(tmp_path, rows.tolist()).probabilities, expected, atol=1e-5)


CNNS = {
    "strided": lambda: [nn.Conv2d(3, 4, (5, 2), (2, 1), (2, 0)), nn.BatchNorm2d(4), nn.ReLU()],
    "uneven padding": lambda: [nn.Conv2d(3, 4, 4, padding="same"), nn.Tanh(), nn.BatchNorm2d(4)],
    "grouped": lambda: [nn.Conv2d(3, 6, 3, dilation=2, groups=3), nn.MaxPool2d(2, ceil_mode=True)],
    "mean pool": lambda: [nn.Conv2d(3, 4, 1), nn.AvgPool2d(3, 2, 1, True, False)],
    "global max": lambda: [nn.Conv2d(3, 4, 3, bias=False), nn.AdaptiveMaxPool2d(1)],
    "adaptive": lambda: [nn.Conv2d(3, 4, 3), nn.AdaptiveAvgPool2d((3, 4))],
    "functions": lambda: [nn.Conv2d(3, 4, 3), Apply(lambda x: F.max_pool2d(x, 2).mean((2, 3)))],
}


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("name", CNNS)
def test_a_cnn_gives_its_modules_logits(tmp_path, name):
    flatten = Apply(lambda x: x.view(x.size(0), -1))
    module = nn.Sequential(*CNNS[name](), flatten, nn.LazyLinear(3))
    x = torch.randn(5, 3, 11, 14)
    module(x * 3 + 1)
    export_classifier(module, tmp_path, labels="abc", image_shape=(3, 11, 14))
    checkpoint = ClassifierCheckpoint.open(tmp_path)
    assert checkpoint.kind == "cnn"
    assert checkpoint.parameters == sum(p.numel() for p in module.parameters())
    torch.testing.assert_close(network_of(checkpoint)(x), module.eval()(x).detach())


def test_an_ordinary_cnn_gives_its_modules_logits_and_the_same_bits_in_any_batch(tmp_path):
    module, x = Ordinary(), torch.randn(7, 3, 21, 22) * 3
    module(x)
    export_classifier(module, tmp_path, labels="abc", image_shape=(3, 21, 22))
    network = network_of(ClassifierCheckpoint.open(tmp_path))
    torch.testing.assert_close(network(x), module.eval()(x).detach(), atol=1e-4, rtol=1e-4)
    assert network(x).equal(torch.cat([network(own) for own in x.split([1, 2, 4])]))


def test_a_folder_is_written_in_the_newest_version(tmp_path):
    export_classifier(nn.Linear(2, 2), tmp_path, labels="ab")
    assert json.loads((tmp_path / "config.json").read_text())["format_version"] == 2


@pytest.mark.parametrize(
    ("middle", "cause"),
    [
        (nn.PReLU(), r"layer `1` \(PReLU\), which calls `prelu`"),
        (nn.LSTM(2, 2), r"layer `1` \(LSTM\)"),
        (Apply(lambda x: x - x.relu()), "layer `1` .* only be added, multiplied or concat"),
        (Apply(lambda x: torch.cat([x, x])), "layer `1` .* along their channels"),
        (Apply(lambda x: x[:, [1, 0]]), "layer `1` .* reorders it"),
        (Apply(lambda x: torch.add(x, x.relu(), alpha=2)), "layer `1` .* these arguments"),
        (nn.Hardtanh(), "layer `1` .* bounds must be 0 and 6"),
        (Apply(lambda x: x * 2), "layer `1` .* calls `mul`"),
        (nn.Softmax(1), "layer `1` .* must come last"),
        (nn.Linear(3, 2), r"fails on an input of shape \[3, 2\]"),
        (Apply(lambda x: x.relu() if len(x) > 5 else x), "disagree"),
    ],
)
def test_what_cannot_be_exported_is_named_and_nothing_is_written(tmp_path, middle, cause):
    module = nn.Sequential(nn.Linear(2, 2), middle, nn.Linear(2, 2))
    with pytest.raises(ExportError, match=cause):
        export_classifier(module, tmp_path / "out", labels="ab")
    assert not list(tmp_path.iterdir())


def test_columns_may_be_described_with_numpys_and_torchs_values(tmp_path):
    columns = [
        NumberColumn("mass", np.float32(1.5), torch.tensor(2.0), np.int64(3)),
        CategoryColumn("colour", np.array(["red", "blue"])),
    ]
    export_classifier(nn.Linear(3, 2), tmp_path, labels="ab", columns=columns)
    assert ClassifierCheckpoint.open(tmp_path).input.columns == (
        NumberColumn("mass", 1.5, 2, 3),
        CategoryColumn("colour", ("red", "blue")),
    )


def test_the_labels_must_fit_the_outputs(tmp_path):
    with pytest.raises(ExportError, match=r"gives \[3\], but 2 labels"):
        export_classifier(nn.Linear(2, 3), tmp_path, labels="ab")


def test_a_folder_is_replaced_only_on_request_and_only_if_it_is_ours(tmp_path):
    folder = export_classifier(xor(), tmp_path / "model", labels="ab")
    with pytest.raises(ExportError, match="already exists"):
        export_classifier(xor(), folder, labels="cd")
    with pytest.raises(ExportError, match="labels"):
        export_classifier(xor(), folder, labels="c", overwrite=True)
    assert ClassifierCheckpoint.open(folder).labels == ("a", "b")
    export_classifier(xor(), folder, labels="cd", overwrite=True)
    assert ClassifierCheckpoint.open(folder).labels == ("c", "d")
    (folder / "notes.txt").write_text("mine")
    with pytest.raises(ExportError, match="did not write"):
        export_classifier(xor(), folder, labels="ef", overwrite=True)
    assert list(tmp_path.iterdir()) == [folder]
