"""The outside programs that check what is in deploy/."""

import subprocess
from pathlib import Path

from tests.support.programs import require
from tests.support.servers import clean_environment

DEPLOY = Path(__file__).parents[2] / "deploy"


def run(name, *arguments, stdin=None, succeeds=True):
    """Its output, or its errors if it is meant to fail."""
    done = subprocess.run(
        [require(name), *map(str, arguments)],
        input=stdin,
        capture_output=True,
        text=True,
        env=clean_environment(),
    )
    assert (done.returncode == 0) == succeeds, done.stdout + done.stderr
    return done.stdout if succeeds else done.stderr
