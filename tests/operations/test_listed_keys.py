"""What Pipit tells its users to run works in a shell whose PIPIT_API_KEY lists several keys."""

import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from tests.operations.support import ALICE, BOB
from tests.support.programs import require
from tests.support.servers import clean_environment, wait_until

ROOT = Path(__file__).parents[2]


def output_of(command):
    variables = clean_environment(PIPIT_API_KEY=f"{ALICE},{BOB}", no_proxy="*")
    done = subprocess.run(command, shell=True, env=variables, cwd=ROOT, capture_output=True)
    return (done.stdout + done.stderr).decode()


def test_the_command_in_the_start_up_message(keyed):
    require("curl")
    command = wait_until(lambda: keyed.log.partition("Try:\n")[2]).splitlines()[0]
    assert '"finish_reason"' in output_of(command)


@pytest.mark.slow
def test_the_examples(keyed):
    """Each gets as far as tokenizing. Their picture needs a model that this server lacks."""
    for program in ("curl", "grpcurl", "node", ROOT / "clients/examples/node/node_modules"):
        require(program)
    for command in (
        f"clients/examples/curl.sh {keyed.url}",
        f"clients/examples/grpcurl.sh {keyed.grpc_address}",
        f"{shlex.quote(sys.executable)} clients/examples/grpc_stub.py {keyed.grpc_address}",
        f"node clients/examples/node/client.js {keyed.grpc_address}",
    ):
        assert "15496" in output_of(command), command
