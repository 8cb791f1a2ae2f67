"""The unit for systemd, and the page that installs it."""

import configparser
import re
import shlex
import subprocess
import sys

import pytest

from pipit_server.config.settings import load_settings
from tests.deploy.programs import DEPLOY
from tests.support.programs import require

UNIT = (DEPLOY / "systemd/pipit.service").read_text()
PAGE = (DEPLOY.parent / "docs/systemd.md").read_text()


def complaints(unit, folder):
    """An unknown key or a bad value is only a warning, so the exit status is not enough."""
    (path := folder / "pipit.service").write_text(unit.replace("/opt/pipit", sys.prefix))
    command = [require("systemd-analyze"), "verify", "--recursive-errors=no", path]
    done = subprocess.run(command, capture_output=True, text=True)
    return done.returncode, done.stdout + done.stderr


@pytest.mark.slow
def test_systemd_accepts_the_unit_with_the_pages_limits(tmp_path):
    limits = re.search(r"```ini\n(.*?)```", PAGE, re.DOTALL)[1]
    assert complaints(UNIT + limits, tmp_path) == (0, "")
    assert "KillMood" in complaints(UNIT.replace("KillMode", "KillMood"), tmp_path)[1]


def test_the_pages_settings_need_a_key_and_drain_in_time(tmp_path):
    unit = configparser.ConfigParser(interpolation=None)
    unit.read_string(UNIT)
    *command, config = shlex.split(unit["Service"]["ExecStart"])
    assert command[1:] == ["serve", "--config"]
    assert f"`{config}`" in PAGE

    (tmp_path / "pipit.toml").write_text(re.search(r"```toml\n(.*?)```", PAGE, re.DOTALL)[1])
    (tmp_path / re.search(r"> /etc/pipit/(\S+)", PAGE)[1]).write_text("key\n")
    settings = load_settings([], {"config": str(tmp_path / "pipit.toml")}, {})
    assert list(settings.api_key) == ["key"]
    assert unit["Service"].getint("TimeoutStopSec") >= settings.grace_seconds + 10
