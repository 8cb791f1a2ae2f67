"""The outside programs that check what is in deploy/."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

from tests.support.servers import clean_environment

DEPLOY = Path(__file__).parents[2] / "deploy"


def program(name):
    if (path := shutil.which(name)) is None:
        give_up = pytest.fail if os.environ.get("CI") else pytest.skip
        give_up(f"{name} is not installed; .ci/install-deploy-tools installs it")
    return path


def run(name, *arguments, stdin=None, succeeds=True):
    """Its output, or its errors if it is meant to fail."""
    done = subprocess.run(
        [program(name), *map(str, arguments)],
        input=stdin,
        capture_output=True,
        text=True,
        env=clean_environment(),
    )
    assert (done.returncode == 0) == succeeds, done.stdout + done.stderr
    return done.stdout if succeeds else done.stderr
