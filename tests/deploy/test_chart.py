"""The Helm chart: linted, rendered, and its container's command run on loopback."""

import base64
import json
import re

import pytest
import yaml

from tests.deploy.kubernetes import cluster_with
from tests.deploy.programs import DEPLOY, run
from tests.support.servers import serving

pytestmark = pytest.mark.slow

CHART = DEPLOY / "helm/pipit"
MANUAL = (DEPLOY.parent / "docs/deployment.md").read_text()
LEAST = {"image": {"repository": "example/pipit"}}
EVERYTHING = LEAST | {
    "models": ["numbers=digits"],
    "settings": {
        "log_format": "text",
        "log_requests": True,
        "deterministic": False,
        "kv_cache_tokens": 2_000_000,
        "hang_seconds": 7.5,
        "cors_origin": ["https://a.example", "https://b.example"],
    },
    "env": [{"name": "PIPIT_THREADS", "value": "1"}],
    "keysSecret": "pipit-keys",
    "modelCache": {"existingClaim": "models"},
    "drain": {"delaySeconds": 3, "graceSeconds": 100},
    "serviceMonitor": {"enabled": True, "labels": {"release": "monitoring"}},
    "autoscaling": {"enabled": True},
    "grpcRoute": {"parentRefs": [{"name": "gateway"}]},
}


def render(values, *flags, release="pipit"):
    """By kind, the objects."""
    text = run("helm", "template", release, CHART, *flags, "--values=-", stdin=json.dumps(values))
    objects = {}
    for one in filter(None, yaml.safe_load_all(text)):
        objects.setdefault(one["kind"], []).append(one)
    return objects


def pod_of(objects):
    pod = objects["Deployment"][0]["spec"]["template"]["spec"]
    return pod, pod["containers"][0]


def targets_of(objects):
    metrics = [one["pods"] for one in objects["HorizontalPodAutoscaler"][0]["spec"]["metrics"]]
    return {one["metric"]["name"]: one["target"]["averageValue"] for one in metrics}


@pytest.fixture(scope="module")
def everything():
    return render(EVERYTHING)


@pytest.mark.parametrize("values", [LEAST, EVERYTHING], ids=["least", "everything"])
def test_it_passes_lint(values):
    report = run("helm", "lint", "--strict", CHART, "--values", "-", stdin=json.dumps(values))
    assert "0 chart(s) failed" in report


def test_the_defaults_need_no_operator():
    objects = render(LEAST, release="blue")
    assert objects.keys() == {"Deployment", "Service", "Secret", "PodDisruptionBudget"}
    assert objects["Deployment"][0]["metadata"]["name"] == "blue-pipit"
    assert objects["Deployment"][0]["spec"]["replicas"] == 2
    assert pod_of(objects)[0]["enableServiceLinks"] is False


def test_the_objects_refer_to_each_other(everything):
    [deployment], (service, headless) = everything["Deployment"], everything["Service"]
    [monitor], [budget] = everything["ServiceMonitor"], everything["PodDisruptionBudget"]
    labels = deployment["spec"]["template"]["metadata"]["labels"].items()
    ports = {port["name"]: port["containerPort"] for port in pod_of(everything)[1]["ports"]}
    for one in (deployment, budget):
        assert one["spec"]["selector"]["matchLabels"].items() <= labels
    for one in (service, headless):
        assert one["spec"]["selector"].items() <= labels
        assert all(ports[port["targetPort"]] == port["port"] for port in one["spec"]["ports"])
    arguments = set(pod_of(everything)[1]["args"])
    assert {f"--port={ports['http']}", f"--grpc-port={ports['grpc']}"} <= arguments
    assert headless["spec"]["clusterIP"] == "None"

    own_labels = service["metadata"]["labels"]
    assert monitor["spec"]["selector"]["matchLabels"].items() <= own_labels.items()
    assert own_labels[monitor["spec"]["jobLabel"]] == "pipit"
    assert monitor["metadata"]["labels"]["release"] == "monitoring"
    [rule] = everything["GRPCRoute"][0]["spec"]["rules"]
    assert rule["backendRefs"] == [{"name": service["metadata"]["name"], "port": ports["grpc"]}]
    target = everything["HorizontalPodAutoscaler"][0]["spec"]["scaleTargetRef"]
    assert target["name"] == deployment["metadata"]["name"]
    assert "replicas" not in deployment["spec"]  # or each upgrade would undo the autoscaler


@pytest.mark.parametrize(
    ("values", "running"),
    [
        ({}, "48"),
        ({"gpu": {"enabled": True}}, "192"),
        ({"settings": {"max_running": 10}}, "7.5"),
        ({"autoscaling": {"enabled": True, "runningPerPod": 20}}, "20"),
    ],
)
def test_the_autoscaler_follows_the_queue_the_batch_and_the_time_between_tokens(values, running):
    assert targets_of(render(LEAST | {"autoscaling": {"enabled": True}} | values)) == {
        "pipit_requests_waiting": "4",
        "pipit_requests_running": running,
        "pipit_inter_token_load_ratio": "0.8",
    }


def test_a_pod_has_time_to_drain(everything):
    pod, container = pod_of(everything)
    assert container["lifecycle"]["preStop"]["exec"]["command"] == ["sleep", "3"]
    assert "--grace-seconds=100" in container["args"]
    assert pod["terminationGracePeriodSeconds"] > 103


def test_a_gpu_is_reserved_and_required():
    _, container = pod_of(render(LEAST | {"gpu": {"enabled": True}}))
    assert container["resources"]["limits"] == {"cpu": 2, "memory": "3Gi", "nvidia.com/gpu": 1}
    assert "--device=cuda" in container["args"]


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({}, "image.repository must name"),
        (LEAST | {"settings": {"port": 1}}, "settings.port is set by the chart"),
        (LEAST | {"settings": {"api_key": "k"}}, "use a Secret"),
    ],
)
def test_values_that_cannot_work_are_refused(values, message):
    command = ("helm", "template", CHART, "--values", "-")
    assert message in run(*command, stdin=json.dumps(values), succeeds=False)


def test_each_installation_draws_a_key_and_an_upgrade_keeps_it(tmp_path):
    def secret_beside(secrets):
        with cluster_with(secrets, tmp_path) as flags:
            return render(LEAST, *flags, "--namespace=birds", "--is-upgrade")["Secret"][0]

    first, second = secret_beside({}), secret_beside({})
    assert len(base64.b64decode(first["data"]["api-keys"])) >= 32
    assert first["data"] != second["data"]
    assert secret_beside({("birds", first["metadata"]["name"]): first}) == first


def test_the_manual_and_the_notes_name_the_secret():
    name = render(LEAST)["Secret"][0]["metadata"]["name"]
    install = ("helm", "install", "pipit", CHART, "--dry-run=client", "--values=-")
    notes = run(*install, stdin=json.dumps(LEAST))
    for text in (notes, MANUAL):
        assert re.findall(r"kubectl get secret (\S+) .*{\.data\.api-keys}", text) == [name]


@pytest.mark.parametrize("spelling", ["no_auth", "no-auth"])
def test_doing_without_keys_must_be_asked_for(spelling):
    objects = render(LEAST | {"settings": {spelling: True}, "serviceMonitor": {"enabled": True}})
    assert "--no-auth" in pod_of(objects)[1]["args"]
    assert "secret" not in json.dumps(objects).lower().replace("imagepullsecrets", "")
    assert "authorization" not in objects["ServiceMonitor"][0]["spec"]["endpoints"][0]


@pytest.mark.parametrize("secret_name", ["pipit-keys", ""], ids=["given keys", "drawn key"])
def test_the_rendered_container_serves(secret_name, tmp_path):
    everything = render(EVERYTHING | {"keysSecret": secret_name})
    pod, container = pod_of(everything)
    if secret_name:
        assert "Secret" not in everything
        secret = {"api-keys": "first\nsecond\n", "scrape-key": "second"}
    else:
        [made] = everything["Secret"]
        secret_name = made["metadata"]["name"]
        secret = {name: base64.b64decode(data).decode() for name, data in made["data"].items()}
    volumes = {volume["name"]: volume for volume in pod["volumes"]}
    text = json.dumps([container["args"], {v["name"]: v["value"] for v in container["env"]}])
    for mount in sorted(container["volumeMounts"], key=lambda mount: mount["name"] != "tmp"):
        (folder := tmp_path / mount["name"]).mkdir()
        text = text.replace(f"{mount['mountPath']}/", f"{folder}/")
        if volumes[mount["name"]].get("secret") == {"secretName": secret_name}:
            for name, value in secret.items():
                (folder / name).write_text(value)
    (command, *arguments), environment = json.loads(text)
    assert command == "serve"
    assert "--kv-cache-tokens=2000000" in arguments

    loopback = ("--host=127.0.0.1", "--port=0", "--grpc-port=0")  # the last flag wins
    with serving(*arguments, *loopback, environment=environment) as server:
        for probe in ("startupProbe", "readinessProbe", "livenessProbe"):
            assert server.http.get(container[probe]["httpGet"]["path"]).status_code == 200
        assert server.http.get("/info").status_code == 401

        [endpoint] = everything["ServiceMonitor"][0]["spec"]["endpoints"]
        assert endpoint["authorization"]["credentials"]["name"] == secret_name
        key = secret[endpoint["authorization"]["credentials"]["key"]]
        server.http.headers["authorization"] = f"Bearer {key}"
        metrics = server.http.get(endpoint["path"]).text
        [offered] = re.findall(r'seriesQuery: .{__name__=~"(.*?)"', MANUAL)
        for name in targets_of(everything):  # also without a language model
            assert re.search(rf"^{name}[{{ ]", metrics, re.MULTILINE)
            assert re.fullmatch(offered, name)

        info = server.http.get("/info", headers={"origin": "https://b.example"})
        assert info.headers["access-control-allow-origin"] == "https://b.example"
        assert info.json()["threads"] == 1
        rows = {"model": "numbers", "features": [[0] * 64]}
        assert server.http.post("/classify", json=rows).status_code == 200
        server.process.terminate()
        assert server.process.wait() == 0
        assert 'endpoint="classify"' in server.log
