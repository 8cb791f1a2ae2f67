"""Servers that listen on every interface, as the image's does. Each has a network of its own."""

import json
import os
import re
import shlex
import signal
import socket
import sys

import httpx
import pytest

from tests.deploy.programs import DEPLOY, run
from tests.support.programs import require
from tests.support.servers import serving, wait_until

pytestmark = pytest.mark.slow

IMAGE = dict(re.findall(r"(PIPIT_HOST)=(\S+)", (DEPLOY / "Dockerfile").read_text()))
MANUAL = (DEPLOY.parent / "docs/deployment.md").read_text()
ADDRESS = "192.0.2.1"  # given to the namespace's `lo`, so that a call need not come by loopback


def isolated(check, *arguments):
    """Calls a function of this file in a namespace that has no interface but `lo`."""
    ip = require("ip")
    network = f'{ip} link set lo up && {ip} address add {ADDRESS} dev lo && exec "$@"'
    code = f"from tests.deploy.test_exposure import *; {check.__name__}(*{arguments!r})"
    user = ["--map-root-user"] if os.geteuid() else []
    python = ("env", f"--chdir={DEPLOY.parent}", sys.executable, "-c", code)
    run("unshare", "--net", *user, "sh", "-c", network, "-", *python)


def in_the_image(flags, variables, **more):
    assert [name for _, name in socket.if_nameindex()] == ["lo"]
    return serving("digits", *flags, environment=IMAGE | variables, **more)


def does_not_start(flags):
    with in_the_image(flags, {}, connect=False) as server:
        assert server.process.wait(120) == 1
        assert re.fullmatch(r"pipit: anyone who can reach 0\.0\.0\.0 .*--no-auth.*\n", server.log)


def serves(flags, variables):
    key = variables.get("PIPIT_API_KEY")
    with in_the_image(flags, variables) as server:
        url = server.url.replace("127.0.0.1", ADDRESS)

        def status(**headers):
            row = {"features": [0] * 64}
            reply = httpx.post(f"{url}/classify", json=row, headers=headers, trust_env=False)
            return reply.status_code

        server.process.send_signal(signal.SIGHUP)
        wait_until(lambda: "Read the API keys" in server.log)
        assert status(authorization=f"Bearer {key or 'any'}") == 200
        assert status() == status(origin=url) == (401 if key else 200)
        assert status(origin="https://foreign.example") == (401 if key else 403)
        if variables.get("PIPIT_PUBLIC_METRICS"):
            assert server.http.get("/metrics", headers={"host": "pipit:8000"}).status_code == 200


def stays_closed_when_its_key_is_removed(config):
    with in_the_image(["--config", config], {}) as server:
        os.truncate(config, 0)
        server.process.send_signal(signal.SIGHUP)
        wait_until(lambda: "needs a restart" in server.log)
        assert server.http.get("/info").status_code == 401


@pytest.mark.parametrize("flags", [[], ["--admin-key", "admin"]])
def test_the_image_does_not_start_without_a_key(flags):
    isolated(does_not_start, flags)


@pytest.mark.parametrize("command", re.findall(r"^docker run .*", MANUAL, re.MULTILINE))
def test_the_manuals_docker_commands_serve_and_only_loopback_goes_without_a_key(command):
    variables = dict.fromkeys(re.findall(r"--env (\w+)", command), "key")
    assert "PIPIT_API_KEY" in variables or "--publish 127.0.0.1:" in command
    _model, *flags = shlex.split(command.partition(" pipit serve ")[2])
    isolated(serves, flags, variables)


@pytest.mark.parametrize("key", ["", "key"])
def test_compose_serves_with_a_key_and_without(key):
    compose = (require("docker-compose"), f"--file={DEPLOY}/compose.yaml")
    config = json.loads(run("env", f"PIPIT_API_KEY={key}", *compose, "config", "--format=json"))
    variables = config["services"]["pipit"]["environment"]
    isolated(serves, [], {name: value for name, value in variables.items() if "PIPIT_" in name})


def test_reading_the_keys_again_cannot_open_a_server(tmp_path):
    (config := tmp_path / "pipit.toml").write_text("api_key = ['key']")
    isolated(stays_closed_when_its_key_is_removed, str(config))
