"""Tokenizing, probes, metrics, the API's own documentation, and gRPC's standard services."""

import json
import re
import shlex
import subprocess

from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import (
    ProtoReflectionDescriptorDatabase,
)

from pipit_proto.v1 import inference_pb2 as pb
from tests.support.servers import as_dict


def test_tokenize_and_detokenize(server):
    expected = {"tokens": [15496, 995], "count": 2, "max_model_len": 1024}
    for field in ("prompt", "text"):
        assert server.post("/tokenize", {field: "Hello world"}) == expected
    for field in ("tokens", "token_ids"):
        reply = server.post("/detokenize", {field: [15496, 995]})
        assert reply == {"text": "Hello world", "prompt": "Hello world"}
    assert server.post("/tokenize", {"prompt": ""})["tokens"] == []
    assert server.stub.Detokenize(pb.DetokenizeRequest(tokens=[15496, 995])).text == "Hello world"


def test_pieces_on_both_transports(server):
    reply = server.post("/tokenize", {"prompt": "Hi \U0001f600", "pieces": True})
    assert [(p["start"], p["end"]) for p in reply["pieces"]] == [(0, 2), (2, 4), (3, 4)]
    assert reply["pieces"][0]["text"] == "Hi"
    request = pb.TokenizeRequest(prompt="Hi \U0001f600", pieces=True)
    assert as_dict(server.stub.Tokenize(request)) == reply


def test_probes_and_info(server):
    assert [server.http.get(path).status_code for path in ("/health", "/ready")] == [200, 200]
    assert [server.http.head(path).status_code for path in ("/health", "/ready")] == [200, 200]
    info = server.http.get("/info").json()
    assert (info["device"], info["kernels"][:2]) == ("cpu", "c-")
    gpt2, smol = info["models"][:2]
    assert (gpt2["name"], gpt2["parameters"], gpt2["dtype"]) == ("gpt2", 124_439_808, "int16")
    assert (smol["dtype"], smol["chat"], gpt2["chat"]) == ("int16", True, False)
    listed = server.stub.ListModels(pb.ListModelsRequest()).models
    assert [(m.name, m.version) for m in listed] == [
        (m["name"], m["version"]) for m in info["models"]
    ]


def test_grpc_health_and_reflection(server):
    health = health_pb2_grpc.HealthStub(server.channel)
    for name in ("", "pipit.v1.Inference"):
        status = health.Check(health_pb2.HealthCheckRequest(service=name)).status
        assert status == health_pb2.HealthCheckResponse.SERVING
    database = ProtoReflectionDescriptorDatabase(server.channel)
    assert "pipit.v1.Inference" in database.get_services()
    [service] = database.FindFileContainingSymbol("pipit.v1.Inference").service
    assert "GenerateStream" in [method.name for method in service.method]


def test_metrics_add_up(server):
    names = {
        "prompt_tokens_total": 80,
        "cached_tokens_total": 32,
        "generated_tokens_total": 10,
        "requests_total": 2,
        "request_duration_seconds_count": 2,
        "queue_duration_seconds_count": 2,
        "time_to_first_token_seconds_count": 2,
        "inter_token_seconds_count": 8,
        "batch_size_count": 10,
    }
    before = {name: server.metric(name, model="tiny") for name in names}
    saved_before = server.metric("accepted_draft_tokens_total", model="tiny")
    for transport in ("sse", "grpc"):
        server.generate(transport, model="tiny", prompt=list(range(77, 117)), max_tokens=5, seed=0)
    saved_steps = server.metric("accepted_draft_tokens_total", model="tiny") - saved_before
    names["batch_size_count"] -= saved_steps
    assert {name: server.metric(name, model="tiny") - before[name] for name in names} == names


def test_unknown_paths_and_models_add_no_series(server):
    def series():
        return {(sample.name, *sample.labels.values()) for sample in server.samples()}

    server.http.post("/generate", json={"prompt": "a", "model": "none"})
    before = series()
    for number in range(200):
        assert server.http.get(f"/path{number}").json()["error"]["type"] == "invalid_request"
        body = {"prompt": "a", "model": f"model{number}"}
        assert server.http.post("/generate", json=body).status_code == 404
    assert series() == before


def test_every_example_in_the_docs_works(server, encoders):
    assert "swagger" in server.http.get("/docs").text
    paths = server.http.get("/openapi.json").json()["paths"]
    examples = [
        (path, example["value"])
        for path, methods in paths.items()
        for content in methods.get("post", {}).get("requestBody", {}).get("content", {}).values()
        for example in content.get("examples", {}).values()
    ]
    assert {"/generate", "/tokenize", "/detokenize", "/v1/completions"} <= dict(examples).keys()
    assert dict(examples).keys() == {path for path, methods in paths.items() if "post" in methods}
    for path, body in examples:
        is_for_encoders = "texts" in body or re.search("embed|rerank|predict", path)
        response = (encoders if is_for_encoders else server).http.post(
            path.format(name="digits"), json=body
        )
        assert response.status_code == 200, (path, response.text)


def test_the_docs_do_not_promise_fastapis_stock_error(server):
    assert "ValidationError" not in server.http.get("/openapi.json").text


def test_the_docs_page_asks_no_other_host(server):
    page = server.http.get("/docs").text
    links = [*re.findall(r'(?:href|src)="(.*?)"', page), re.search(r"url: '(.*?)'", page)[1]]
    assert not [link for link in links if "//" in link]
    assert [server.http.get(link).status_code for link in links] == [200] * 4


def test_the_start_up_message_has_a_curl_line_that_works(server):
    assert re.search(r"gpt2: 124,439,808 parameters.*device +cpu.*kernels c-", server.log, re.S)
    command = shlex.split(re.search(r"curl .*", server.log)[0])
    reply = subprocess.run([*command, "--noproxy", "*"], capture_output=True, check=True)
    assert json.loads(reply.stdout)["model"] == "gpt2"
