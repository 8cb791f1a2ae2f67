"""Large requests are read, run and answered in pieces, which must not show in the reply."""

import gzip
import json
import zlib

import openai
import pytest

from pipit_proto.v1 import inference_pb2 as pb
from tests.model.text.tokenizer.test_tokenizer import library
from tests.server.service.classify.test_classify import COLUMNS, THREE, over_grpc
from tests.support.servers import TRANSPORTS, Refused, as_dict, as_refusal

ROWS = [THREE if n % 7 else [0.0] * 64 for n in range(4000)]
SENDERS = {
    "json": lambda server, rows: server.post("/classify", {"features": rows}),
    "grpc": lambda server, rows: over_grpc(server, features=[{"numbers": r} for r in rows]),
    "csv": lambda server, rows: over_grpc(
        server, csv="\n".join(",".join(map(str, row)) for row in [COLUMNS, *rows]).encode()
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("form", SENDERS)
def test_a_table_of_many_parts(server, form):
    blank, three = SENDERS[form](server, ROWS[:2])["results"]
    results = SENDERS[form](server, ROWS)["results"]
    expected = [three if row is THREE else blank for row in ROWS]
    assert [result["label"] for result in results] == [result["label"] for result in expected]
    scores = [result["score"] for result in expected]
    assert [result["top"][0]["score"] for result in results] == pytest.approx(scores, rel=1e-4)
    with pytest.raises(Refused, match=r"row 4001\b.*column 'pixel_0_0'"):
        SENDERS[form](server, [*ROWS, [1e39] * 64])


@pytest.mark.slow
def test_a_tensor_of_many_pieces(server):
    tensor = {"name": "x", "datatype": "FP32", "shape": [len(ROWS), 64], "data": [ROWS]}
    reply = server.post("/v2/models/digits/infer", {"inputs": [tensor]})
    labels, _, scores, _ = (output["data"] for output in reply["outputs"])
    assert labels == [labels[0] if row is not THREE else "3" for row in ROWS]
    assert scores[-10:] == pytest.approx(scores[10:20], abs=1e-5)


@pytest.mark.slow
def test_the_pieces_of_a_long_text(server, gpt2_folder):
    text = "Pipits \N{BIRD} walk, and do not hop.\n" * 1500
    expected = library(gpt2_folder).encode(text)
    request = {"model": "tiny", "prompt": text, "pieces": True}
    reply = server.post("/tokenize", request)
    assert reply == as_dict(server.stub.Tokenize(pb.TokenizeRequest(**request)))
    assert reply["tokens"] == [piece["id"] for piece in reply["pieces"]] == expected.ids
    assert [(piece["start"], piece["end"]) for piece in reply["pieces"]] == expected.offsets
    tgi = server.post("/tokenize", {"inputs": text, "parameters": {"truncate": 5000}})
    assert [(piece["start"], piece["stop"]) for piece in tgi] == expected.offsets[-5000:]


@pytest.mark.slow
def test_many_logprobs_on_every_transport(server):
    fields = {"model": "tiny", "prompt": "a", "max_tokens": 120, "logprobs": 20, "seed": 1}
    whole, *others = (server.generate(transport, **fields)["logprobs"] for transport in TRANSPORTS)
    assert [len(entry["top"]) for entry in whole] == [20] * 120
    assert others == [whole] * 3


def test_a_long_echo_is_one_event(server):
    body = {"model": "tiny", "prompt": list(range(600)), "max_tokens": 0, "echo": True}
    [whole] = server.post("/v1/completions", body | {"logprobs": 20})["choices"]
    response = server.http.post("/v1/completions", json=body | {"logprobs": 20, "stream": True})
    event, done = response.text.removesuffix("\n\n").split("\n\n")
    assert (json.loads(event.removeprefix("data: "))["choices"], done) == ([whole], "data: [DONE]")
    assert len(whole["logprobs"]["top_logprobs"]) == 600


@pytest.mark.slow
def test_more_prompts_than_the_worker_is_given_at_once(server):
    fields = {"model": "tiny", "max_tokens": 2, "seed": 1}
    results = server.post("/generate", fields | {"prompts": [[n] for n in range(200)]})["results"]
    for n in (0, 130, 199):
        assert results[n]["token_ids"] == server.generate(prompt=[n], **fields)["token_ids"]


@pytest.mark.parametrize(
    ("path", "body", "cause"),
    [
        ("/generate", {"prompt": "a", "x": [[]] * 250_000}, "250,000 lists and objects"),
        ("/generate", {"prompt": [0] * 1_600_000}, "1,500,000 values"),
        ("/generate", dict.fromkeys(range(50_001), 0), "50,000 keys in one object"),
        ("/generate", {"prompt": "a", "logit_bias": dict.fromkeys(range(1025), "")}, "1,025 items"),
        ("/", {"inputs": "\N{BIRD}" * 700_000}, "8,388,608 bytes in one text"),
        ("/detokenize", {"tokens": [35496] * 62_501}, "8,000,128 bytes; the limit is 8,000,000"),
        ("/classify", {"features": [[]] * 100_001}, "100,001 rows"),
        ("/classify", {"features": [[]] * 99_999, "top_k": 10}, "1,099,989 scores"),
        (
            "/v1/completions",
            {"prompt": ["a", "b"], "n": 128, "max_tokens": 1000, "logprobs": 20},
            "5,000,000 logprobs",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_limits_on_what_a_body_becomes(server, path, body, cause):
    response = server.http.post(path, content=json.dumps(body, separators=(",", ":")))
    assert (response.status_code, cause in response.text) == (413, True), response.text


def test_a_tensor_is_refused_by_its_shape(server):
    for datatype, rows, cause in (("FP32", 100_001, "100,001 rows"), ("BYTES", 31_251, "BYTES")):
        tensor = {"name": "x", "datatype": datatype, "shape": [rows, 64], "data": []}
        response = server.http.post("/v2/models/digits/infer", json={"inputs": [tensor]})
        assert (response.status_code, cause in response.text) == (413, True)


@pytest.mark.parametrize(
    ("method", "message", "cause"),
    [
        ("Classify", b"\x12\x00" * 100_001, "more than 100,000 rows"),
        ("Classify", pb.ClassifyRequest(csv=b"\n" * 2_000_001), "2,000,000 lines"),
        ("Tokenize", b"\x1a\x00" * 250_001, "250,000 nested messages"),
        ("Tokenize", pb.TokenizeRequest(prompt="a" * (17 << 20)), "16,777,216 bytes of text"),
        (
            "Tokenize",
            pb.TokenizeRequest(messages=[{"role": "user", "content": "a" * 1_500_000}] * 3),
            "4,500,000 characters",
        ),
        ("Detokenize", b"\x12\x80\x80\x80\x04" + bytes(1 << 23), "4,000,000 integers"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_limits_on_what_a_message_becomes(server, method, message, cause):
    data = message if isinstance(message, bytes) else message.SerializeToString()
    with pytest.raises(Refused, match=f"too_large.*{cause}"), as_refusal():
        server.channel.unary_unary(f"/pipit.v1.Inference/{method}")(data)


@pytest.mark.parametrize("length", [9000, 100_000])
def test_an_overflow_has_what_langchain_and_litellm_look_for(server, length):
    client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="any")
    chat = [{"role": "user", "content": " a" * length}]
    with pytest.raises(openai.BadRequestError) as raised:
        client.chat.completions.create(model="smol", messages=chat)
    assert (raised.value.code, raised.value.type) == ("context_length_exceeded", "invalid_request")
    for phrase in ("This model's maximum context length is 8192", "context_length_exceeded"):
        assert phrase in raised.value.body["message"]
    assert "truncate" not in raised.value.message


def test_compressed_bodies(server):
    def post(content, encoding):
        headers = {"content-encoding": encoding}
        return server.http.post("/tokenize", content=content, headers=headers)

    body = b'{"prompt": "Hello world"}'.ljust(4 << 20)
    packed = gzip.compress(body)
    for content, encoding in ((packed, "gzip"), (zlib.compress(body), "Deflate"), (body, "UTF-8")):
        assert post(content, encoding).json()["tokens"] == [15496, 995]
    for content, encoding, status, cause in (
        (gzip.compress(body + b" "), "gzip", 413, "the limit of 4.0 MiB"),
        (packed[:-1], "gzip", 400, "cut short"),
        (packed + b"more", "gzip", 400, "goes on after its end"),
        (b"{}", "gzip", 400, "not valid gzip"),
        (b"{}", "br", 400, "Pipit decodes gzip and deflate"),
    ):
        response = post(content, encoding)
        assert (response.status_code, cause in response.text) == (status, True)
