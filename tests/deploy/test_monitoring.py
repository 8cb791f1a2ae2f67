"""The rules and the dashboard, on a real Prometheus that scrapes a server under load."""

import contextlib
import json
import math
import re
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import pytest
import yaml

from tests.deploy.programs import DEPLOY, run
from tests.support.programs import require
from tests.support.servers import Refused, serving, wait_until

pytestmark = pytest.mark.slow

CONFIG = DEPLOY / "prometheus/prometheus.yml"
CASES = Path(__file__).with_name("alert_cases.yml")
[GROUP] = yaml.safe_load((DEPLOY / "prometheus/alerts.yml").read_text())["groups"]
ALERTS = {rule["alert"]: rule["expr"] for rule in GROUP["rules"]}
DASHBOARD = json.loads((DEPLOY / "grafana/dashboards/pipit.json").read_text())
PANELS = {panel["title"]: panel["targets"] for panel in DASHBOARD["panels"]}


class Prometheus:
    def __init__(self, http):
        self.http = http

    def values(self, query):
        reply = self.http.get("/api/v1/query", params={"query": query})
        assert reply.status_code == 200, reply.text
        return [float(series["value"][1]) for series in reply.json()["data"]["result"]]

    def is_ready(self):
        with contextlib.suppress(httpx.ConnectError):
            return self.http.get("/-/ready").status_code == 200

    def wait_for_scrape(self):
        """The second from now, since the next may have begun already."""

        def scrapes():
            return sum(self.values("count_over_time(up[1h])"))

        before = scrapes()
        wait_until(lambda: scrapes() >= before + 2)


@pytest.fixture(scope="module")
def small_server(tiny_folder):
    require("prometheus")
    limits = ("--max-running", 2, "--max-waiting", 2, "--threads", 1)
    with serving(f"tiny={tiny_folder}", "digits", *limits) as server:
        yield server


@pytest.fixture(scope="module")
def prometheus(small_server, tmp_path_factory):
    """Runs the shipped config, only faster and aimed at our server, and has seen a load."""
    folder, config = tmp_path_factory.mktemp("prometheus"), yaml.safe_load(CONFIG.read_text())
    config["global"] = {"scrape_interval": "500ms", "evaluation_interval": "500ms"}
    config["rule_files"] = [str(CONFIG.parent / name) for name in config["rule_files"]]
    [job] = config["scrape_configs"]
    job["static_configs"] = [{"targets": [small_server.url.removeprefix("http://")]}]
    (folder / "prometheus.yml").write_text(yaml.safe_dump(config))
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    process = subprocess.Popen(
        [
            require("prometheus"),
            f"--config.file={folder}/prometheus.yml",
            f"--storage.tsdb.path={folder}/data",
            f"--web.listen-address={address}",
        ]
    )
    try:
        with httpx.Client(base_url=f"http://{address}", timeout=60, trust_env=False) as http:
            prometheus = Prometheus(http)
            wait_until(prometheus.is_ready)
            for _ in range(2):  # a rate needs two samples of each series
                send_load(small_server)
                wait_until(lambda: prometheus.values("up") == [1])
                prometheus.wait_for_scrape()
                small_server.wait_until_idle()
            yield prometheus
    finally:
        process.kill()
        process.wait()


def send_load(server):
    """Replies with a shared prefix, a full queue, a missed deadline and a classification."""
    fields = {"model": "tiny", "prompt": list(range(40)), "max_tokens": 32, "ignore_eos": True}

    def outcome(transport, **more):
        try:
            server.generate(transport, **fields | more)
        except Refused as refusal:
            return refusal.type
        return "ok"

    with ThreadPoolExecutor(12) as threads:
        wait_until(lambda: {"ok", "overloaded"} <= set(threads.map(outcome, ["rest", "grpc"] * 6)))
    assert outcome("rest", max_tokens=900, timeout=0.001) == "deadline_exceeded"
    server.post("/classify", {"model": "digits", "features": [[0] * 64]})


def test_the_config_and_rules_are_valid():
    assert f"{len(ALERTS)} rules found" in run("promtool", "check", "config", CONFIG)


def test_every_alert_fires_when_it_should_and_only_then():
    assert "SUCCESS" in run("promtool", "test", "rules", CASES)
    tests = yaml.safe_load(CASES.read_text())["tests"]
    cases = [case for test in tests for case in test["alert_rule_test"]]
    assert {case["alertname"] for case in cases if case["exp_alerts"]} == ALERTS.keys()


def test_the_metrics_follow_prometheus_conventions(small_server, prometheus):
    text = small_server.http.get("/metrics").text
    assert "pipit_requests_total{" in text
    run("promtool", "check", "metrics", stdin=text)


def test_prometheus_counts_what_the_server_counts(small_server, prometheus):
    generated = small_server.metric("generated_tokens_total")
    assert generated > 0
    wait_until(lambda: prometheus.values("pipit_generated_tokens_total") == [generated])


@pytest.mark.parametrize("title", PANELS)
def test_every_query_of_a_panel_has_data(prometheus, title):
    for target in PANELS[title]:
        query = target["expr"].replace("$__rate_interval", "5m").replace("$model", "tiny")
        values = prometheus.values(query)
        assert values and all(map(math.isfinite, values)), query
        if not re.search("preemptions|restarts|running|waiting|usage", query):
            assert max(values) > 0, query


def test_the_manuals_queries_have_data(prometheus):
    page = (DEPLOY.parent / "docs/operations.md").read_text()
    queries = re.search(r"```promql\n(.*?)```", page, re.DOTALL).group(1).splitlines()
    [load], [waiting], [between_tokens], first_token = map(prometheus.values, queries)
    assert 0 < load < 1  # a batch of two is never a crowd
    assert waiting >= 0
    assert between_tokens > 0
    assert any(own > 0 for own in first_token)


def test_a_crowd_saturates_a_server_although_none_waits(tiny_folder):
    """No machine meets this target, so only the number of streams decides."""
    with serving(tiny_folder, "--threads", 1, "--target-token-seconds", 1e-6) as server:

        def load_after(streams):
            body = {"prompts": [[1]] * streams, "max_tokens": 500, "ignore_eos": True}
            server.post("/generate", body)
            return server.metric("inter_token_load_ratio")

        assert 0 < load_after(1) <= 1 / 8
        wait_until(lambda: load_after(48) > 1)  # the batch has room for 64


def test_the_dashboard_offers_every_model(prometheus):
    [variable] = [v for v in DASHBOARD["templating"]["list"] if v["name"] == "model"]
    series, label = re.fullmatch(r"label_values\((\w+), (\w+)\)", variable["query"]).groups()
    reply = prometheus.http.get(f"/api/v1/label/{label}/values", params={"match[]": series})
    assert reply.json()["data"] == ["digits", "tiny"]


@pytest.mark.parametrize("alert", ALERTS)
def test_every_alert_measures_something_that_the_server_exports(prometheus, alert):
    """A misspelt name would only keep an alert quiet, so look without the threshold."""
    measure = re.fullmatch(r"(.+) (?:>|==) [\d.]+", ALERTS[alert]).group(1)
    assert any(map(math.isfinite, prometheus.values(measure)))


def test_a_crash_of_the_worker_raises_its_alert(small_server, prometheus):
    firing = 'ALERTS{alertname="PipitEngineRestarted", alertstate="firing"}'
    assert not prometheus.values(firing)
    small_server.worker.kill()
    wait_until(lambda: prometheus.values(firing))
    [group] = prometheus.http.get("/api/v1/rules").json()["data"]["groups"]
    assert {rule["name"]: rule["health"] for rule in group["rules"]} == dict.fromkeys(ALERTS, "ok")
