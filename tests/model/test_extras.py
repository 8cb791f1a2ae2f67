"""The advice on installing an extra."""

import re
import shlex
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from pipit_model.extras import missing_extra, missing_torch

ROOT = Path(__file__).parents[2]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
EXTRAS = {name: lines for name, lines in PROJECT["optional-dependencies"].items() if name != "dev"}


def command_for(extra):
    return shlex.split(missing_extra("It", extra).removeprefix("It needs an extra: "))


@pytest.mark.parametrize("extra", EXTRAS)
def test_the_advice_and_the_docs_name_the_packages_of_the_extra(extra):
    command = command_for(extra)
    assert command[:4] == [sys.executable, "-m", "pip", "install"]
    assert set(map(Requirement, command[4:])) == set(map(Requirement, EXTRAS[extra]))
    page = (ROOT / "docs/configuration.md").read_text()
    [documented] = re.findall(rf"^\| `{extra}` \|.*\| `(.*)` \|$", page, re.MULTILINE)
    assert shlex.split(documented) == EXTRAS[extra]


def test_the_advice_runs_in_any_folder_with_no_environment_activated(tmp_path):
    advice = missing_extra("It", "parquet").partition(": ")[2]
    done = subprocess.run(
        ["/bin/sh", "-c", f"{advice} --no-index --disable-pip-version-check"],
        cwd=tmp_path,
        env={"PATH": ""},
        capture_output=True,
        text=True,
        check=True,
    )
    assert "already satisfied: pyarrow" in done.stdout


def test_an_environment_without_pip_is_sent_to_uv(monkeypatch):
    monkeypatch.setitem(sys.modules, "pip", None)
    monkeypatch.setattr(sys, "executable", "/my tools/bin/python")
    expected = ["uv", "pip", "install", "--python", "/my tools/bin/python", *EXTRAS["heic"]]
    assert command_for("heic") == expected


def test_an_image_is_built_again_and_keeps_the_extras_that_it_had(monkeypatch, tmp_path):
    dockerfile = (ROOT / "deploy/Dockerfile").read_text()
    [listing] = re.findall(r'echo "\$EXTRAS" >/opt/pipit/(\S+)', dockerfile)
    (tmp_path / listing).write_text("tracing\n")
    monkeypatch.setattr(sys, "prefix", str(tmp_path))
    assert missing_extra("It", "heic").endswith("--build-arg EXTRAS=tracing,heic")
    assert "--build-arg EXTRAS=tracing,torch, or for a GPU" in missing_torch("It")
