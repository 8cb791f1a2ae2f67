"""The workflow that builds the wheels, which cannot run here."""

import pytest

from tests.deploy.programs import DEPLOY, run


@pytest.mark.slow
def test_actionlint_finds_no_fault():
    assert run("actionlint", DEPLOY.parent / ".github/workflows/wheels.yml") == ""
