"""/tokenize and /detokenize for encoders, against the libraries on real tokenizers."""

import pytest
import transformers

from pipit_client import Client, InvalidRequest
from tests.support.encoder_cases import LONG, REAL_ENCODERS
from tests.support.servers import Refused, serving

HUGE = LONG * (40_000 // len(LONG) + 1)  # is read a window at a time


@pytest.fixture(scope="module")
def reference():
    return transformers.AutoTokenizer.from_pretrained(REAL_ENCODERS["minilm"])


@pytest.mark.parametrize("transport", ["http", "grpc"])
def test_by_name(encoders, reference, transport):
    url = encoders.url if transport == "http" else f"grpc://{encoders.grpc_address}"
    with Client(url) as client:
        for name, limit in (("minilm", 256), ("marco", 512), ("sst", 512)):
            found = client.tokenize(LONG, model=name)
            assert (found.tokens, found.max_model_len) == (reference.encode(LONG), limit)
            ids = reference.encode("A pipit.")
            assert client.detokenize(ids, model=name) == "[CLS] a pipit. [SEP]"
        assert client.tokenize("Hello world").tokens == [15496, 995]  # as `generate` reads it
        for ask, cause in [
            (lambda: client.tokenize("a", model="digits"), "or an encoder, and digits is not one"),
            (lambda: client.tokenize("a", model="sst", parse_special=False), "`parse_special` is"),
            (lambda: client.tokenize([{"role": "user", "content": ""}], model="sst"), "language"),
            (lambda: client.detokenize([30522], model="sst"), "sst's ids are 0 to 30521"),
            (lambda: client.detokenize([-1], model="sst"), "the token id -1"),
        ]:
            with pytest.raises(InvalidRequest, match=cause):
                ask()


def test_teis_shape(encoders, reference):
    texts = ["Ünder [SEP] pipit", ""]
    found, empty = encoders.post("/tokenize", {"model": "minilm", "inputs": texts})
    assert [token["id"] for token in found] == reference.encode(texts[0])
    assert [(own["text"], own["special"], own["start"], own["stop"]) for own in found] == [
        ("[CLS]", True, None, None),
        ("Ünder", False, 0, 6),
        ("[SEP]", False, 7, 12),
        ("pip", False, 13, 16),
        ("it", False, 16, 18),
        ("[SEP]", True, None, None),
    ]
    assert empty == [found[0], found[-1]]
    plain = encoders.post("/tokenize?model=sst", {"inputs": texts[0], "add_special_tokens": False})
    assert plain == [found[1:-1]]
    many = encoders.post("/tokenize?model=sst", {"inputs": [HUGE, "a"]})
    assert [[own["id"] for own in one] for one in many] == reference([HUGE, "a"])["input_ids"]


def test_inputs_need_a_name_where_two_could_be_meant(encoders):
    for inputs, names in (("a", "tiny, minilm, marco, sst"), (["a"], "minilm, marco, sst")):
        response = encoders.http.post("/tokenize", json={"inputs": inputs})
        assert response.status_code == 422
        assert response.json()["error"].endswith(f"set `model` to one of {names}")
    tgis = [{"id": 64, "text": "a", "start": 0, "stop": 1}]
    assert encoders.post("/tokenize?model=tiny", {"inputs": "a"}) == tgis
    assert encoders.post("/tokenize", {"inputs": "a", "model": "tiny"}) == tgis
    assert encoders.post("/tokenize", {"inputs": "a", "parameters": {"truncate": 5}}) == tgis
    assert encoders.http.post("/tokenize?model=nobody", json={"inputs": "a"}).status_code == 404


def test_the_only_encoder_needs_no_name():
    with (
        serving(REAL_ENCODERS["minilm"], "digits", "--admin-key", "admin") as server,
        Client(server.url, api_key="admin") as client,
    ):
        assert client.tokenize("a").tokens == [101, 1037, 102]
        assert client.detokenize([1037]) == "a"
        assert server.post("/tokenize", {"inputs": "a"})[0][1]["id"] == 1037
        client.load_model("marco", REAL_ENCODERS["marco"])
        for path, body in (("/tokenize", {"prompt": "a"}), ("/detokenize", {"tokens": [1]})):
            with pytest.raises(Refused, match="set `model` to one of all-MiniLM-L6-v2, marco"):
                server.post(path, body)
