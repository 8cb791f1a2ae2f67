"""clients/examples, and the .proto files that other languages start from."""

import sys

import pytest

from tests.clients.conftest import ROOT
from tests.support.programs import require

pytestmark = pytest.mark.slow

ANSWER = " John. I'm a writer, and"


def test_the_protos_pass_buf_lint(run):
    done = run(require("buf"), "lint", "proto")
    assert (done.returncode, done.stdout) == (0, "")


def test_curl(run, server):
    require("curl")
    done = run("clients/examples/curl.sh", server.url, PIPIT_API_KEY="not needed here")
    assert done.returncode == 0, done.stderr
    for part in (ANSWER, "data: {", '"tokens":[15496,995]', "Egyptian cat", '"label":"3"'):
        assert part in done.stdout


def test_grpcurl(run, server):
    require("grpcurl")
    done = run("clients/examples/grpcurl.sh", server.grpc_address)
    assert done.returncode == 0, done.stderr
    for part in (ANSWER, '"seed": "7"', "15496", "Egyptian cat"):
        assert part in done.stdout


@pytest.mark.parametrize("example", ["grpc_stub.py", "node/client.js"])
def test_grpc_programs(run, server, example):
    program = sys.executable
    if example.endswith(".js"):
        program = require("node")
        require(ROOT / "clients/examples/node/node_modules")
    done = run(program, f"clients/examples/{example}", server.grpc_address)
    assert done.returncode == 0, done.stderr
    text, tokens, label = done.stdout.splitlines()
    assert (text, tokens.replace(" ", "")) == (ANSWER, "[15496,995]")
    assert label.startswith("Egyptian cat: 0.7")
