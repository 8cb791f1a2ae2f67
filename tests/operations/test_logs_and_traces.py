"""What a server tells of its requests, and what it keeps to itself."""

import contextlib
import http.server
import json
import threading
import types

import grpc
import httpx
import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from pipit_proto.v1 import inference_pb2 as pb
from pipit_server.service.admission.call import Call
from pipit_server.service.tracing import Tracing
from tests.operations.support import ALICE, bearer
from tests.support.servers import serving, wait_until

pytestmark = pytest.mark.slow

TRACES = {"rest": "1" * 32, "grpc": "2" * 32, "unsampled": "3" * 32}
PARENT = "00f067aa0ba902b7"
REQUEST = {"prompt": "private words", "max_tokens": 3, "ignore_eos": True}


class Collector(http.server.BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["content-length"]))
        self.server.received.append((self.path, body))
        self.send_response(200)
        self.end_headers()


@contextlib.contextmanager
def collecting():
    with http.server.HTTPServer(("127.0.0.1", 0), Collector) as collector:
        collector.received = []
        threading.Thread(target=collector.serve_forever, args=(0.05,), daemon=True).start()
        yield collector
        collector.shutdown()


@pytest.fixture(scope="module")
def run(tiny_folder):
    """Some calls to a server, and all that it had written and sent by its exit."""

    def headers(name, flags="01"):
        parent = f"00-{TRACES[name]}-{PARENT}-{flags}"
        return bearer(ALICE) | {"traceparent": parent, "x-request-id": f'my "{name}"'}

    with (
        collecting() as collector,
        serving(
            *(f"tiny={tiny_folder}", "--api-key", ALICE, "--log-format", "json", "--log-requests"),
            *("--otlp-endpoint", f"http://127.0.0.1:{collector.server_port}"),
            environment={"NO_PROXY": "*", "no_proxy": "*"},
            connect=False,
        ) as server,
    ):
        wait_until(lambda: '"Ready"' in server.log and server.log.endswith("\n"))
        ready = json.loads(server.log.splitlines()[-1])
        with httpx.Client(base_url=f"http://127.0.0.1:{ready['port']}", trust_env=False) as rest:
            reply = rest.post("/generate", json=REQUEST, headers=headers("rest"))
            rest.post("/generate", json={"seed": "private"}, headers=headers("unsampled", "00"))
            rest.post("/generate", json=REQUEST, headers=bearer("wrong-secret"))
            admin = rest.delete("/admin/models/tiny", headers=bearer(ALICE))
            foreign = rest.get("/health", headers={"origin": "https://app.example"})
        address, options = f"127.0.0.1:{ready['grpc_port']}", [("grpc.enable_http_proxy", 0)]
        with grpc.insecure_channel(address, options) as channel:
            _, call = channel.unary_unary("/pipit.v1.Inference/Generate").with_call(
                pb.GenerateRequest(**REQUEST).SerializeToString(),
                metadata=list(headers("grpc").items()),
            )
        server.process.terminate()
        assert server.process.wait() == 0
        log = server.log
    return types.SimpleNamespace(
        log=log, exports=collector.received, reply=reply, call=call, admin=admin, foreign=foreign
    )


def test_request_ids_come_back(run):
    assert run.reply.headers["x-request-id"] == 'my "rest"'
    assert dict(run.call.trailing_metadata())["x-request-id"] == 'my "grpc"'


def test_every_log_line_is_json_and_each_request_has_one(run):
    lines = [json.loads(line) for line in run.log.splitlines()]
    requests = [line for line in lines if line["message"] == "Request"]
    assert [line["outcome"] for line in requests] == [
        *("ok", "invalid_request", "unauthenticated", "forbidden", "ok")
    ]
    expected = {"id": run.reply.json()["id"], "request_id": 'my "rest"', "caller": "key-1"}
    assert requests[0].items() >= (expected | {"model": "tiny", "completion_tokens": 3}).items()


def test_no_prompt_or_key_gets_out(run):
    everything = run.log.encode() + b"".join(body for _, body in run.exports)
    assert b"private" not in everything
    assert b"secret" not in everything


def test_traces_continue_the_callers(run):
    assert {path for path, _ in run.exports} == {"/v1/traces"}
    spans = [
        span
        for _, body in run.exports
        for resource in ExportTraceServiceRequest.FromString(body).resource_spans
        for scope in resource.scope_spans
        for span in scope.spans
    ]
    for transport in ("rest", "grpc"):
        by_name = {span.name: span for span in spans if span.trace_id.hex() == TRACES[transport]}
        whole, phases = (
            by_name["generate"],
            [by_name[name] for name in ("queue", "prefill", "decode")],
        )
        assert whole.parent_span_id.hex() == PARENT
        assert {phase.parent_span_id for phase in phases} == {whole.span_id}
        times = [whole.start_time_unix_nano, *(s.end_time_unix_nano for s in (*phases, whole))]
        assert times == sorted(times)
    assert TRACES["unsampled"] not in {span.trace_id.hex() for span in spans}


@pytest.mark.parametrize(
    ("variables", "name"),
    [
        ({}, "pipit"),
        ({"OTEL_SERVICE_NAME": "search"}, "search"),
        ({"OTEL_RESOURCE_ATTRIBUTES": "service.name=search"}, "search"),
    ],
)
def test_the_service_is_named_as_opentelemetrys_variables_say(monkeypatch, variables, name):
    unset = {"OTEL_SERVICE_NAME": "", "OTEL_RESOURCE_ATTRIBUTES": ""}
    for variable, value in (unset | variables | {"no_proxy": "*"}).items():
        monkeypatch.setenv(variable, value)
    with collecting() as collector:
        tracing = Tracing(f"http://127.0.0.1:{collector.server_port}", "1.2")
        tracing.record(Call("rest", "generate", {}), "ok")
        tracing.close()
    [(_, body)] = collector.received
    [spans] = ExportTraceServiceRequest.FromString(body).resource_spans
    said = {pair.key: pair.value.string_value for pair in spans.resource.attributes}
    assert (said["service.name"], said["service.version"]) == (name, "1.2")


def test_admin_routes_and_cors_are_off_unless_set(run):
    assert "without --admin-key" in run.admin.json()["error"]["message"]
    assert "access-control-allow-origin" not in run.foreign.headers
