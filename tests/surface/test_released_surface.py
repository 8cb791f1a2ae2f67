"""What programs written against a release rely on. docs/api.md lists it."""

import pkgutil
from pathlib import Path

import pytest
import torch

import pipit_client
from pipit_model import export_classifier
from pipit_server import LanguageModel
from tests.surface.describe import PYTHON_NAMES, RELEASED, describe

ROOT = Path(__file__).parents[2]
RAY_PATHS = [
    "pipit_server.ray_serve.application:build",
    "pipit_server.ray_serve.proxy.add_services",
    "pipit_server.ray_serve.scaling:policy",
]


def test_nothing_is_lost_and_nothing_is_added_by_accident(server):
    released, present = set(RELEASED.read_text().splitlines()), describe(server)
    assert sorted(released - present) == [], "programs rely on these"
    assert sorted(present - released) == [], "if meant, run: python -m tests.surface.describe"


@pytest.mark.parametrize(
    ("source", "options", "error"),
    [
        ("./absent", {}, "pipit_model.checkpoint.errors.CheckpointError"),
        ("digits", {}, "builtins.ValueError"),
        (None, {"dtype": "half"}, "builtins.ValueError"),
        (None, {"device": "cuda"}, "pipit_model.kernels.selection.DeviceError"),
        (None, {"kv_cache_tokens": 2**40}, "pipit_server.engine.limits.PoolTooLargeError"),
    ],
)
def test_what_loading_a_model_raises(tiny_folder, monkeypatch, source, options, error):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(pkgutil.resolve_name(error)):
        LanguageModel(source or tiny_folder, **options)


def test_the_library_raises_the_clients_errors(tiny_folder):
    model = LanguageModel(tiny_folder, device="cpu")
    for error, call in [
        (pipit_client.InvalidRequest, lambda: model.generate("a", top_p=2)),
        (pipit_client.InvalidRequest, lambda: model.generate("a", max_tokens=10**6)),
        (pipit_client.InvalidRequest, lambda: model.tokenize([{"role": "user", "content": ""}])),
        (pipit_client.InvalidRequest, lambda: model.detokenize([-1])),
        (pipit_client.TooLarge, lambda: model.generate("a" * 2_000_001)),
    ]:
        with pytest.raises(error):
            call()


def test_what_exporting_raises(tmp_path):
    with pytest.raises(pkgutil.resolve_name("pipit_model.classifiers.errors.ExportError")):
        export_classifier(torch.nn.LSTM(2, 2), tmp_path / "out", labels="ab", columns="xy")


def test_the_api_page_names_the_python_surface():
    page = (ROOT / "docs/api.md").read_text()
    names = [name for name in PYTHON_NAMES if not name.startswith("pipit_client.")]
    assert [name for name in names + RAY_PATHS if name not in page] == []
