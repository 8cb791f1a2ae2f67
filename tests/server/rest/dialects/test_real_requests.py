"""The fields and forms that the dialects' page lists, each as its real client writes it."""

import json
import subprocess
import sys

import openai
import pytest
from huggingface_hub import InferenceClient

from tests.server.service.classify.test_classify import COLUMNS, THREE

PROMPT = "Hello, my name is"
PLAIN = {"model": "gpt2", "prompt": PROMPT, "max_tokens": 30, "seed": 3}

# A program of its own, because tritonclient and our stubs define the same protobuf names.
TRITON = """
import importlib, json, sys
import numpy as np

transport, address, row = sys.argv[1], sys.argv[2], json.loads(sys.argv[3])
library = importlib.import_module(f"tritonclient.{transport}")
client = library.InferenceServerClient(address)

def label(datatype, arrays, output={}, **how):
    inputs = [library.InferInput(name, a.shape, datatype) for name, a in arrays.items()]
    for tensor, array in zip(inputs, arrays.values()):
        tensor.set_data_from_numpy(array, **how)
    outputs = [library.InferRequestedOutput("index", **how, **output)]
    try:
        return client.infer("digits", inputs, outputs=outputs).as_numpy("index").tolist()
    except library.InferenceServerException as error:
        return error.message()

cells = np.array([list(row.values())])
for how in [{}, {"binary_data": False}] if transport == "http" else [{}]:
    print(label("FP64", {name: np.array([cell]) for name, cell in row.items()}, **how))
    print(label("INT32", {"x": cells.astype(np.int32)}, **how))
    print(label("BYTES", {"x": cells.astype(bytes).astype(object)}, **how))
print(label("FP64", {"x": cells}, {"class_count": 2}))
"""


@pytest.fixture
def client(server):
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="any", max_retries=0) as client:
        yield client


@pytest.mark.filterwarnings("ignore:deprecated")
def test_openais_sampling_fields_and_extras_mean_what_they_mean_natively(client, server):
    usual = server.generate(**PLAIN)["text"]
    standard = {"top_p": 0.3, "presence_penalty": -2, "frequency_penalty": -2, "stop": [usual[4:7]]}
    standard["logit_bias"] = {"11": 100}
    extras = {"top_k": 2, "min_p": 0.5, "repetition_penalty": 0.5, "regex": "[0-9]{3}"}
    extras["allowed_texts"] = [" Ada", " Bob"]
    for name, value in (standard | extras).items():
        sent = {name: value} if name in standard else {"extra_body": {name: value}}
        [choice] = client.completions.create(**PLAIN, **sent).choices
        assert choice.text == server.generate(**PLAIN, **{name: value})["text"] != usual, name


def test_openais_json_object(client):
    ask = [{"role": "user", "content": "Give France's capital as JSON, under the key city."}]
    reply = client.chat.completions.create(
        model="smol",
        messages=ask,
        response_format={"type": "json_object"},
        temperature=0,
        max_tokens=60,
    )
    assert isinstance(json.loads(reply.choices[0].message.content), dict)


def test_inference_client_names_a_model_in_its_url(server):
    client = InferenceClient(f"{server.url}/generate?model=tiny", token="hf_ignored")
    how = {"top_k": 40, "top_p": 0.9, "repetition_penalty": 1.3, "frequency_penalty": 1, "seed": 3}
    text = client.text_generation(PROMPT, max_new_tokens=8, do_sample=True, **how)
    assert text == server.generate(model="tiny", prompt=PROMPT, max_tokens=8, **how)["text"]


@pytest.mark.parametrize(("transport", "forms"), [("http", 6), ("grpc", 3)])
def test_tritonclients_columns_types_and_json(server, transport, forms):
    address = server.url.removeprefix("http://") if transport == "http" else server.grpc_address
    row = json.dumps(dict(zip(COLUMNS, THREE, strict=True)))
    command = [sys.executable, "-P", "-c", TRITON, transport, address, row]
    *labels, refusal = subprocess.check_output(command, text=True).splitlines()
    assert labels == ["[3]"] * forms
    assert "classification" in refusal
