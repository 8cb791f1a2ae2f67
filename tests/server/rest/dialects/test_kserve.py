"""The Open Inference Protocol, with the real tritonclient and with plain JSON."""

import json
import subprocess
import sys

import pytest

from tests.server.service.classify.test_classify import CAT, COLUMNS, SAMPLES, THREE, b64
from tests.support import triton_client


@pytest.mark.parametrize("transport", ["http", "grpc"])
def test_tritonclient_with_its_defaults(server, transport):
    address = server.url.removeprefix("http://") if transport == "http" else server.grpc_address
    arguments = [transport, address, SAMPLES / "cat.jpg", json.dumps(THREE)]
    output = subprocess.check_output([sys.executable, "-P", triton_client.__file__, *arguments])
    seen = json.loads(output)
    assert "row 1 has 63 cells" in seen.pop("error")
    assert "not found" in seen.pop("unknown_route").lower()
    assert seen == {
        "compressed": [3] * 4,
        "ready": [True, True, True],
        "shape": [-1, 64],
        "labels": [
            "3",
            "3",
            server.http.post("/classify", content=CAT).json()["results"][0]["label"],
        ],
        "score": pytest.approx(
            server.post("/classify", {"features": THREE})["results"][0]["score"]
        ),
        "only": [[3, 3], None],
        "logits": [1, 1000],
    }


def tensor(data, shape=(1, 64), datatype="FP32", name="x", **more):
    return {"name": name, "shape": shape, "datatype": datatype, "data": data} | more


@pytest.mark.parametrize(
    ("model", "inputs", "label"),
    [
        ("digits", [tensor(THREE)], "3"),
        ("digits", [tensor([THREE])], "3"),
        ("digits", [tensor(list(map(str, THREE)), datatype="BYTES")], "3"),
        ("digits", [tensor([x], [1], name=c) for c, x in zip(COLUMNS, THREE, strict=True)], "3"),
        ("resnet-50", [tensor([b64(CAT)], [1], "BYTES")], "cat"),
    ],
    ids=["flat", "nested", "text", "columns", "picture"],
)
def test_json_tensors(server, model, inputs, label):
    reply = server.post(f"/v2/models/{model}/infer", {"id": "mine", "inputs": inputs})
    outputs = {output["name"]: output for output in reply["outputs"]}
    assert (reply["id"], reply["model_name"], outputs["label"]["shape"]) == ("mine", model, [1])
    assert label in outputs["label"]["data"][0]


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ({"inputs": [tensor(THREE, [2, 64])]}, "64 elements"),
        ({"inputs": [tensor(THREE, [-1, 64])]}, "shape"),
        ({"inputs": [tensor([[1], [1, 2]])]}, "does not hold FP32"),
        ({"inputs": [tensor(THREE, datatype="FP8")]}, "FP8"),
        ({"inputs": [tensor([], parameters={"binary_data_size": 256})]}, "0 bytes are left"),
        ({"inputs": [tensor(THREE)], "outputs": [{"name": "y"}]}, "label, index"),
        ({"inputs": [tensor(THREE, parameters={"shared_memory_region": "a"})]}, "shared_memory"),
        ({"inputs": [tensor(THREE), tensor(THREE)]}, "several inputs are named 'x'"),
        ({}, "`inputs` is required"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_errors_are_plain_text(server, body, cause):
    response = server.http.post("/v2/models/digits/infer", json=body)
    assert response.status_code == 400
    assert cause in response.json()["error"]
