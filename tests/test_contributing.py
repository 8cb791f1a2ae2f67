"""The contributors' pages name files that exist, and their example works."""

import re
import textwrap
from pathlib import Path

import pytest

from pipit_model.decoders.checkpoint import FAMILIES
from tests.support.references import assert_matches_transformers
from tests.support.tiny_models import save_tiny_model

ROOT = Path(__file__).parents[1]


def test_the_example_family_matches_transformers(tmp_path, monkeypatch):
    [code] = re.findall(r"```python\n(.*?)```", (ROOT / "CONTRIBUTING.md").read_text(), re.DOTALL)
    module = {}
    exec(textwrap.dedent(code), module)
    monkeypatch.setitem(FAMILIES, "seed_oss", module["describe"])
    assert_matches_transformers(tmp_path, save_tiny_model(tmp_path, "seed_oss"))


@pytest.mark.parametrize("page", ["CONTRIBUTING.md", "docs/architecture.md"])
def test_the_source_files_that_it_names_exist(page):
    files = [
        path for top in ("model", "server", "tests") for path in (ROOT / top).rglob("*.[pch]*")
    ]
    named = set(re.findall(r"`([\w/]+\.(?:py|c|h))`", (ROOT / page).read_text()))
    missing = [name for name in named if not any(path.match(name) for path in files)]
    assert [name for name in missing if "seed_oss" not in name] == []
