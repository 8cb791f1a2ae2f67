"""A local Ray that runs deploy/ray/serve.yaml. Its ports are fixed, as the namespace is ours."""

import contextlib
import os
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import grpc
import httpx
import pytest
import yaml
from huggingface_hub.constants import HF_HUB_CACHE
from prometheus_client.parser import text_string_to_metric_families

from pipit_proto.v1 import inference_pb2_grpc
from tests.support.servers import wait_until

CONFIG = Path(__file__).parents[2] / "deploy/ray/serve.yaml"
KEY = {"authorization": "Bearer ray-key"}
METRICS_PORT = 8080
CONTEXT = 1 << 17  # so that a reply that fills it is still running when a test wants it to be
ENDLESS = {"prompt": "On and on", "max_tokens": CONTEXT // 2 - 16, "ignore_eos": True}


class Cluster:
    def __init__(self, http, channel):
        self.http, self.channel = http, channel
        self.stub = inference_pb2_grpc.InferenceStub(channel)

    def post(self, session, path="/generate", **fields):
        return self.http.post(path, json=fields, headers={"x-session-id": session})

    def sessions(self):
        """By replica, a session id that leads to it."""
        replies = {
            session: self.http.get("/ready", headers={"x-session-id": session})
            for session in map(str, range(24))
        }
        return {
            reply.headers["x-pipit-replica"]: session
            for session, reply in replies.items()
            if reply.status_code == 200
        }

    def wait_for_sessions(self, replicas):
        def found():
            time.sleep(0.5)  # polling must not starve the replica that is starting
            with contextlib.suppress(httpx.ConnectError):
                return sessions if len(sessions := self.sessions()) == replicas else None

        return wait_until(found)

    @contextlib.contextmanager
    def endless_stream(self, session="any"):
        body, headers = ENDLESS | {"stream": True}, {"x-session-id": session}
        with self.http.stream("POST", "/generate", json=body, headers=headers) as response:
            lines = response.iter_lines()
            assert '"token_ids"' in next(lines)
            yield lines

    def metric(self, session, name, **labels):
        """From the /metrics of the session's replica."""
        text = self.http.get("/metrics", headers={"x-session-id": session}).text
        return total(text, f"pipit_{name}", **labels)

    def rays_metrics(self):
        token = (Path.home() / ".ray/auth_token").read_text().strip()  # made by our `ray.init`
        url = f"http://127.0.0.1:{METRICS_PORT}/metrics"
        reply = self.http.get(url, headers={"authorization": f"Bearer {token}"})
        return reply.raise_for_status().text


def total(text, name, **labels):
    ours = "\n".join(line for line in text.splitlines() if line.startswith(name))
    return sum(
        sample.value
        for family in text_string_to_metric_families(ours)
        for sample in family.samples
        if sample.name == name and sample.labels.items() >= labels.items()
    )


def replica_count():
    """Those that are starting too."""
    from ray import serve

    return sum(serve.status().applications["pipit"].deployments["Pipit"].replica_states.values())


def metadata(session):
    return (*KEY.items(), ("session_id", session))


@contextlib.contextmanager
def running_cluster(model_folder):
    if (interfaces := [name for _, name in socket.if_nameindex()]) != ["lo"]:
        pytest.exit(f"Ray would reach {interfaces}: run these tests with .ci/test-ray", 2)
    with contextlib.ExitStack() as stack:
        # Short, because Ray puts Unix sockets under it.
        home = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="ray")))
        _set_environment(stack.enter_context(pytest.MonkeyPatch.context()), home)
        import ray  # only now, since it reads the environment

        stack.callback(ray.shutdown)
        head = ray.init(
            address="local",
            include_dashboard=False,
            resources={"TPU": 0},
            num_cpus=2,
            num_gpus=2,  # only tokens that Ray hands out; the replicas find no device behind them
            object_store_memory=100 << 20,
            log_to_driver=False,
            _temp_dir=str(home),
            _metrics_export_port=METRICS_PORT,
        )
        command = [Path(sys.executable).with_name("serve"), "run", _config(home, model_folder)]
        serve = subprocess.Popen([*command, "--address", head.address_info["gcs_address"]])
        stack.callback(serve.wait)
        stack.callback(serve.kill)
        http = httpx.Client(
            base_url="http://127.0.0.1:8000", headers=KEY, timeout=120, trust_env=False
        )
        channel = grpc.insecure_channel("127.0.0.1:50051", [("grpc.enable_http_proxy", 0)])
        cluster = Cluster(stack.enter_context(http), stack.enter_context(channel))
        cluster.wait_for_sessions(1)
        yield cluster


def _set_environment(patch, home):
    (home / "ray_bootstrap_config.yaml").write_text("{}")  # skips the cloud metadata look-up
    for name in [name for name in os.environ if name.startswith(("PIPIT_", "RAY_"))]:
        if name != "PIPIT_CACHE_DIR":  # or the user's own weight cache would be written
            patch.delenv(name)
    patch.setenv("HF_HUB_CACHE", HF_HUB_CACHE)  # which would move with the home folder
    patch.setenv("HOME", str(home))
    patch.setenv("RAY_USAGE_STATS_ENABLED", "0")
    patch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")  # keeps 127.0.0.1 as the node's address
    patch.setenv("RAY_metrics_report_interval_ms", "1000")
    # On a busy machine, Ray's usual 15 starves the replicas, and a replica that takes over 0.1 s
    # to tell its queue's length loses its sessions.
    patch.setenv("RAY_worker_niceness", "0")
    patch.setenv("RAY_SERVE_QUEUE_LENGTH_RESPONSE_DEADLINE_S", "10")
    patch.setenv("RAY_SERVE_MAX_QUEUE_LENGTH_RESPONSE_DEADLINE_S", "10")
    patch.setenv("PIPIT_API_KEY", "ray-key")


def _config(home, model_folder):
    """The shipped config, with small models and an eager autoscaler."""
    config = yaml.safe_load(CONFIG.read_text())
    [application] = config["applications"]
    application["args"] |= {
        "models": [f"tiny={model_folder}", "digits", "sentence-transformers/all-MiniLM-L6-v2"],
        "threads": 1,
        "kv_cache_tokens": CONTEXT,
        "target_token_seconds": 1e-6,  # so that any crowd is too slow
    }
    application["deployments"][0]["autoscaling_config"] |= {
        "max_replicas": 2,
        "downscale_delay_s": 3600,
        "upscale_delay_s": 0,
        "metrics_interval_s": 0.5,
        "look_back_period_s": 1,
    }
    path = home / "serve.yaml"
    path.write_text(yaml.safe_dump(config))
    return path
