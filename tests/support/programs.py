"""Outside programs that some tests need."""

import os
import shutil

import pytest


def require(name):
    """Finds a program, or a Path. Without it the test is skipped, or fails in CI."""
    path = shutil.which(name) if isinstance(name, str) else name.exists() and str(name)
    if not path:
        give_up = pytest.fail if os.environ.get("CI") else pytest.skip
        give_up(f"{name} is not installed; .ci/run shows how to install it")
    return path
