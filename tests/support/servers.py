"""Real `pipit serve` processes on loopback, and real clients for them."""

import contextlib
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import grpc
import httpx
import psutil
from google.protobuf.json_format import MessageToDict
from google.rpc import error_details_pb2
from grpc_status import rpc_status
from prometheus_client.parser import text_string_to_metric_families

from pipit_proto.v1 import inference_pb2 as pb
from pipit_proto.v1 import inference_pb2_grpc

PIPIT = [sys.executable, "-m", "pipit_server"]
TRANSPORTS = ["rest", "sse", "grpc", "grpc-stream"]


def wait_until(condition, seconds=120):
    """The condition's first true value. The limit only keeps a broken test from hanging."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.02)
    return value


def clean_environment(**extra):
    """Without the user's settings, and with the tests' weight cache."""
    kept = {
        k: v for k, v in os.environ.items() if not k.startswith("PIPIT_") or k == "PIPIT_CACHE_DIR"
    }
    return kept | extra


class Refused(Exception):
    def __init__(self, type, message, param, status, **details):
        super().__init__(f"{status} {type}: {message}")
        self.type, self.message, self.param, self.status = type, message, param, status
        self.details = details


class Server:
    def __init__(self, process, log):
        self.process, self._log = process, log

    def connect(self):
        def announced():
            assert self.process.poll() is None, self.log
            return re.search(r"REST +(http\S+).*\n +gRPC +(\S+)\n", self.log)

        self.url, self.grpc_address = wait_until(announced).groups()
        self.http = httpx.Client(base_url=self.url, timeout=120, trust_env=False)
        self.channel = grpc.insecure_channel(self.grpc_address, [("grpc.enable_http_proxy", 0)])
        self.stub = inference_pb2_grpc.InferenceStub(self.channel)

    @property
    def log(self):
        return self._log.read_text()

    @property
    def worker(self):
        [child] = self.children("pipit_server.worker.main")
        return child

    def children(self, word):
        """Those whose command has this word."""
        found = []
        for child in psutil.Process(self.process.pid).children():
            with contextlib.suppress(psutil.NoSuchProcess):
                found += [child] * (word in " ".join(child.cmdline()))
        return found

    def post(self, path, body):
        """The reply's JSON. Python's own encoder, since httpx refuses NaN and lone surrogates."""
        response = self.http.post(path, content=json.dumps(body))
        _raise_if_refused(response)
        return response.json()

    def events(self, path, body):
        with self.http.stream("POST", path, content=json.dumps(body)) as response:
            if response.status_code != 200:
                response.read()
                _raise_if_refused(response)
            for line in response.iter_lines():
                if line:
                    event = json.loads(line.removeprefix("data: "))
                    if "error" in event:
                        raise Refused(**event["error"], status=200)
                    yield event

    def generate(self, transport="rest", **fields):
        """The whole reply in REST's form, by any of TRANSPORTS."""
        if transport == "rest":
            return self.post("/generate", fields)
        if transport == "sse":
            return join(list(self.events("/generate", fields | {"stream": True})))
        if isinstance(fields.get("prompt"), list):
            fields["prompt_token_ids"] = fields.pop("prompt")
        if isinstance(fields.get("stop"), str):
            fields["stop"] = [fields["stop"]]
        if "json_schema" in fields:
            fields["json_schema"] = json.dumps(fields["json_schema"])
        with as_refusal():
            if transport == "grpc":
                messages = [self.stub.Generate(pb.GenerateRequest(**fields))]
            else:
                messages = list(self.stub.GenerateStream(pb.GenerateStreamRequest(**fields)))
        reply = join([as_dict(message) for message in messages])
        return reply | {"seed": int(reply["seed"])}

    def metric(self, name, **labels):
        """The sum of the series that have these labels."""
        return sum(
            sample.value
            for sample in self.samples()
            if sample.name == f"pipit_{name}" and sample.labels.items() >= labels.items()
        )

    def samples(self):
        families = text_string_to_metric_families(self.http.get("/metrics").text)
        return [sample for family in families for sample in family.samples]

    def wait_until_idle(self):
        gauges = {"pipit_requests_running", "pipit_requests_waiting", "pipit_kv_cache_usage_ratio"}
        wait_until(lambda: not any(s.value for s in self.samples() if s.name in gauges))


@contextlib.contextmanager
def serving(*arguments, command=PIPIT, environment=None, connect=True):
    with tempfile.TemporaryDirectory() as folder:
        log = Path(folder, "log")
        with log.open("w") as output:
            process = subprocess.Popen(
                [*command, "serve", "--port", "0", "--grpc-port", "0", *map(str, arguments)],
                stdout=output,
                stderr=output,
                cwd=folder,
                env=clean_environment(PIPIT_DEVICE="cpu", **environment or {}),
            )
        server = Server(process, log)
        try:
            if connect:
                server.connect()
            yield server
        finally:
            for client in ("http", "channel"):
                if hasattr(server, client):
                    getattr(server, client).close()
            process.kill()
            process.wait()
            print(server.log)  # pytest shows it if the test failed


@contextlib.contextmanager
def as_refusal():
    try:
        yield
    except grpc.RpcError as error:
        status, info = rpc_status.from_call(error), error_details_pb2.ErrorInfo()
        if status is None:
            raise
        status.details[0].Unpack(info)
        raise Refused(
            info.reason, status.message, info.metadata.get("param"), error.code()
        ) from None


def as_dict(message):
    return MessageToDict(
        message, preserving_proto_field_name=True, always_print_fields_with_no_presence=True
    )


def join(deltas):
    """A stream as one reply."""
    assert not any(delta.get("finish_reason") for delta in deltas[:-1])
    return deltas[-1] | {
        "text": "".join(delta["text"] for delta in deltas),
        "token_ids": [token for delta in deltas for token in delta["token_ids"]],
        "logprobs": [entry for delta in deltas for entry in delta.get("logprobs", [])],
    }


def _raise_if_refused(response):
    if response.status_code != 200:
        raise Refused(**response.json()["error"], status=response.status_code)
