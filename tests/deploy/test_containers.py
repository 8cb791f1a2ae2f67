"""What can be checked of the image and the compose files without a container engine."""

import json
import os
import re
import socket
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
import trustme
import yaml

from pipit_server.config.settings import load_settings
from tests.deploy.programs import DEPLOY, run
from tests.support.servers import clean_environment, serving, wait_until

pytestmark = pytest.mark.slow

DOCKERFILE = (DEPLOY / "Dockerfile").read_text()


def services(*names):
    files = [f"--file={DEPLOY / name}" for name in names]
    return json.loads(run("docker-compose", *files, "config", "--format=json"))["services"]


@pytest.fixture(scope="module")
def stack():
    return services("compose.yaml")


def test_ports_are_published_on_loopback_only(stack):
    hosts = {port.get("host_ip") for service in stack.values() for port in service["ports"]}
    assert hosts == {"127.0.0.1"}


def test_the_builds_name_targets_of_the_dockerfile(stack):
    with_gpu = services("compose.yaml", "compose.cuda.yaml")
    builds = [one["pipit"]["build"] for one in (stack, with_gpu)]
    assert [build["target"] for build in builds] == ["cpu", "cuda"]
    for build in builds:
        text = Path(build["context"], build["dockerfile"]).read_text()
        assert build["target"] in re.findall(r"^FROM \S+ AS (\w+)$", text, re.MULTILINE)


def test_torchs_index_need_not_have_the_pinned_versions_of_its_dependencies(tmp_path):
    constraints = (DEPLOY.parent / "constraints.txt").read_text()
    version = re.search(r"^torch==(\S+)", constraints, re.MULTILINE)[1] + "+cpu"
    name = f"torch-{version}-py3-none-any.whl"
    (folder := tmp_path / "torch").mkdir()
    (folder / "index.html").write_text(f'<!DOCTYPE html><a href="{name}">{name}</a>')
    with zipfile.ZipFile(folder / name, "w") as wheel:
        metadata = f"Metadata-Version: 2.1\nName: torch\nVersion: {version}\nRequires-Dist: sympy\n"
        wheel.writestr(f"torch-{version}.dist-info/METADATA", metadata)
        wheel.writestr(f"torch-{version}.dist-info/WHEEL", "Wheel-Version: 1.0\n")

    step = re.search(r"/pip (install .*? torch) ;;", DOCKERFILE, re.DOTALL)[1]
    pip = f"'{sys.executable}' -m pip --disable-pip-version-check"
    done = subprocess.run(
        ["sh", "-c", f"{pip} {step} --dry-run --ignore-installed"],
        cwd=DEPLOY.parent,
        env={"TORCH_INDEX": tmp_path.as_uri(), "PIP_CONFIG_FILE": os.devnull},  # no other index
        capture_output=True,
        text=True,
    )
    assert f"Would install torch-{version}" in done.stdout, done.stderr


def test_the_services_find_each_other_and_their_files(stack):
    def outside(service, path):
        mounts = [m for m in stack[service]["volumes"] if Path(path).is_relative_to(m["target"])]
        return Path(mounts[0]["source"], Path(path).relative_to(mounts[0]["target"]))

    def read(service, path):
        return yaml.safe_load(outside(service, path).read_text())

    variables = dict(re.findall(r"(PIPIT_HOST)=(\S+)", DOCKERFILE)) | stack["pipit"]["environment"]
    settings = load_settings([], {}, variables)
    assert settings.host == "0.0.0.0" and settings.public_metrics
    assert int(stack["pipit"]["stop_grace_period"].removesuffix("s")) > settings.grace_seconds
    [job] = read("prometheus", "/etc/prometheus/prometheus.yml")["scrape_configs"]
    assert job["static_configs"] == [{"targets": [f"pipit:{settings.port}"]}]

    provisioning = "/etc/grafana/provisioning"
    [source] = read("grafana", f"{provisioning}/datasources/prometheus.yaml")["datasources"]
    assert source["url"] == f"http://prometheus:{stack['prometheus']['ports'][0]['target']}"
    [provider] = read("grafana", f"{provisioning}/dashboards/pipit.yaml")["providers"]
    home = stack["grafana"]["environment"]["GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH"]
    dashboards = outside("grafana", provider["options"]["path"]).iterdir()
    assert list(dashboards) == [outside("grafana", home)]


@pytest.mark.parametrize("tls", [[], ["cert", "key"], ["cert", "key", "client_ca"]], ids=len)
def test_the_health_check_finds_the_server_by_its_flags_config_and_variables(tmp_path, tls):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    pem, config = tmp_path / "server.pem", tmp_path / "pipit.toml"
    trustme.CA().issue_cert("pipit.example").private_key_and_cert_chain_pem.write_to_path(pem)
    config.write_text("".join(f"tls_{name} = 'server.pem'\n" for name in tls))
    variables = {"PIPIT_CONFIG": str(config), "PIPIT_API_KEY": "key"}

    def check(pid, **more):
        command = [sys.executable, DEPLOY / "healthcheck.py", str(pid)]
        environment = clean_environment(**variables, **more)
        done = subprocess.run(command, env=environment, capture_output=True, text=True)
        assert done.returncode == int(bool(done.stderr))
        return done.stderr

    assert "no answer" in check(os.getpid(), PIPIT_PORT=str(port))
    faulty_worker = DEPLOY.parent / "tests/operations/faulty_worker"
    faults = {"PYTHONPATH": str(faulty_worker), "FAULT_SWITCHES": str(tmp_path)}
    with serving("digits", "--port", port, environment=variables | faults, connect=False) as server:
        wait_until(lambda: "gRPC" in server.log)
        assert check(server.process.pid) == check(os.getpid(), PIPIT_PORT=str(port)) == ""
        if "client_ca" not in tls:
            (tmp_path / "cannot-start").touch()  # a restart alone can be over before a check begins
            server.worker.kill()
            wait_until(lambda: "the engine cannot start" in check(server.process.pid))
