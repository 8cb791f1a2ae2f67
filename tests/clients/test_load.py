"""Locust, as a subprocess."""

import json
import re
import socket
import sys

import psutil
import pytest

from tests.support.servers import serving

pytestmark = pytest.mark.slow

FILES = ",".join(f"clients/load/locust_{name}.py" for name in ("rest", "sse", "grpc"))
# Ends the run once each transport has had each kind of outcome, however slow the machine is.
UNTIL_ALL_SEEN = """
import gevent
from locust import events

@events.init.add_listener
def watch(environment, **_):
    seen = set()

    @events.request.add_listener
    def note(request_type, name, exception, **_):
        if (outcome := (request_type, name, exception is None)) not in seen:
            seen.add(outcome)
            if len(seen) == 3 * 4:
                gevent.spawn(environment.runner.quit)
"""
UNTIL_ANY_ANSWER = """
import gevent
from locust import events
from locust.runners import WorkerRunner

@events.init.add_listener
def watch(environment, **_):
    def wait():
        while not environment.stats.total.num_requests:
            gevent.sleep(0.1)
        environment.runner.quit()

    if not isinstance(environment.runner, WorkerRunner):
        gevent.spawn(wait)
"""


@pytest.fixture(scope="module")
def target(tmp_path_factory, tiny_folder):
    """The logits of `broken` are NaN once a reply is under way, whatever its prompt."""
    import safetensors.torch

    folder = tmp_path_factory.mktemp("broken")
    for name in ("config.json", "tokenizer.json"):
        (folder / name).symlink_to(tiny_folder / name)
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").unlink()
    (folder / "config.json").write_text(json.dumps(config | {"tie_word_embeddings": False}))
    tensors = safetensors.torch.load_file(tiny_folder / "model.safetensors")
    # Locust's prompts have no rare tokens, and this head draws nothing else.
    embeddings, bias = tensors["transformer.wte.weight"], tensors["transformer.ln_f.bias"]
    tensors["lm_head.weight"] = head = embeddings * 0
    bias[0], head[50000, 0], embeddings[50000] = 100, 1, float("nan")
    safetensors.torch.save_file(tensors, folder / "model.safetensors")
    with serving(f"tiny={tiny_folder}", f"broken={folder}", "digits") as server:
        yield server


def test_its_counts_are_the_servers_and_errors_in_streams_fail_it(run, target, tmp_path):
    (ending := tmp_path / "ending.py").write_text(UNTIL_ALL_SEEN)
    done = run(
        *(sys.executable, "-m", "locust", "-f", f"{FILES},{ending}", "--headless"),
        *("--host", target.url, "--grpc-url", f"grpc://{target.grpc_address}", "--json"),
        *("--users", 30, "--spawn-rate", 30, "--run-time", 40),
        *("--max-first-token-ms", -1, "--only-summary"),
    )
    assert done.returncode == 1, done.stderr
    assert "over --max-error-ratio" in done.stderr
    assert "Missed: SSE first token took" in done.stderr
    assert "raised an exception" not in done.stderr
    rows = json.loads(done.stdout)

    def counted(column, transports, name):
        found = (
            row for row in rows if row["method"] in transports and row["name"].startswith(name)
        )
        return sum(row[column] for row in found)

    for transport, ours in (("rest", ("REST", "SSE")), ("grpc", ("gRPC",))):
        for endpoint in ("generate", "tokenize", "classify"):
            labels = {"transport": transport, "endpoint": endpoint}
            served = target.metric("requests_total", **labels)
            failed = served - target.metric("requests_total", outcome="ok", **labels)
            assert counted("num_requests", ours, endpoint) == served
            assert counted("num_failures", ours, endpoint) == failed
    everywhere = ("REST", "SSE", "gRPC")
    for transport in everywhere:
        assert counted("num_failures", [transport], "generate") > 0
    tokens = target.metric("generated_tokens_total", model="tiny")
    assert counted("total_content_length", everywhere, "generate") == tokens > 0
    assert f"Generated {tokens:.0f} tokens" in done.stderr
    assert target.metric("generated_tokens_total", model="broken") > 0  # so streams had begun
    replies = target.metric("requests_total", endpoint="generate", outcome="ok")
    assert counted("num_requests", everywhere, "first token") == replies


@pytest.mark.parametrize("processes", [(), ("--processes", 1)], ids=["alone", "with a worker"])
def test_a_run_in_which_no_generation_completes_fails(run, target, tmp_path, processes):
    (ending := tmp_path / "ending.py").write_text(UNTIL_ANY_ANSWER)
    files = f"clients/load/locust_rest.py,{ending}"
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    master = "--master-bind-host", "127.0.0.1", "--master-bind-port", port, "--master-port", port
    target.worker.suspend()
    try:
        done = run(
            *(sys.executable, "-m", "locust", "-f", files, "--headless"),
            *("--host", target.url, "--users", 30, "--spawn-rate", 30, "--run-time", 60),
            *("--stop-timeout", 0, "--only-summary", *master, *processes),
        )
    finally:
        target.worker.resume()
    assert done.returncode == 1
    assert re.findall("Missed: (.*)", done.stderr) == ["no generation was completed"]


def test_the_runner_writes_a_report_and_leaves_no_server(run, tiny_folder, tmp_path):
    report, name = tmp_path / "reports/load.html", f"{tmp_path.name}={tiny_folder}"
    flags = ("--models", name, "--seconds", 2, "--users", 12, "--report", report)
    lenient = ("--max-first-token-ms", 1e6, "--max-latency-ms", 1e6)
    # No prompt fits this context unless it is cut.
    settings = {"PIPIT_DEVICE": "cpu", "PIPIT_CONTEXT_LENGTH": "8"}
    done = run(sys.executable, "clients/load/run.py", *flags, *lenient, **settings)
    assert done.returncode == 0, done.stderr
    assert "first token" in report.read_text()
    assert not any(name in (p.info["cmdline"] or ()) for p in psutil.process_iter(["cmdline"]))
