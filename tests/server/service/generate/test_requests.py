"""Requests at and past the limits, with the same verdict on every transport."""

import http.client
import json
import math
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest

from pipit_proto.v1 import inference_pb2 as pb
from tests.support.scripted_model import EOS, cue
from tests.support.servers import TRANSPORTS, Refused, as_refusal


def refusal(server, transports=TRANSPORTS, **fields):
    """The one error that all the transports give."""
    errors = []
    for transport in transports:
        with pytest.raises(Refused) as raised:
            server.generate(transport, **{"model": "tiny"} | fields)
        errors.append(raised.value)
    assert len({(error.type, error.message, error.param) for error in errors}) == 1
    if errors[0].type == "invalid_request":
        assert {error.status for error in errors} <= {400, grpc.StatusCode.INVALID_ARGUMENT}
    return errors[0]


@pytest.mark.parametrize("transport", TRANSPORTS)
@pytest.mark.parametrize(("prompt", "reply"), [(1023, 1), (1000, 24)])
def test_a_request_may_fill_the_context(server, transport, prompt, reply):
    usage = server.generate(
        transport, model="tiny", prompt=[5] * prompt, max_tokens=reply, ignore_eos=True
    )["usage"]
    assert (usage["prompt_tokens"], usage["completion_tokens"]) == (prompt, reply)


@pytest.mark.parametrize(("prompt", "reply"), [(1024, 1), (1000, 25)])
def test_one_token_more_is_refused_with_all_three_numbers(server, prompt, reply):
    error = refusal(server, model="gpt2", prompt=[5] * prompt, max_tokens=reply)
    assert error.status == 400
    assert f"has {prompt} tokens and `max_tokens` is {reply}," in error.message
    assert "context of 1024" in error.message


def test_truncation_keeps_the_newest_tokens_and_says_so(server):
    prompt, how = list(range(1100)), {"model": "tiny", "max_tokens": 4, "seed": 0}
    cut = server.generate(prompt=prompt, truncate=True, **how)
    assert cut["usage"]["truncated_tokens"] == 80
    assert cut["token_ids"] == server.generate(prompt=prompt[80:], **how)["token_ids"]


@pytest.mark.parametrize(("prompt", "expected"), [(3, 64), (1000, 24)])
def test_null_max_tokens_is_the_default(server, prompt, expected):
    reply = server.generate(model="tiny", prompt=[5] * prompt, max_tokens=None, ignore_eos=True)
    assert len(reply["token_ids"]) == expected


def test_an_empty_prompt_is_refused_and_a_space_is_not(server):
    assert "must not be empty" in refusal(server, prompt="").message
    assert "must not be empty" in refusal(server, ["rest", "sse"], prompt=[]).message
    assert "`prompt`" in refusal(server, ["grpc", "grpc-stream"], prompt=[]).message
    assert server.generate(model="tiny", prompt=" ", max_tokens=1)["usage"]["prompt_tokens"] == 1


@pytest.mark.parametrize("token", [-1, 50257, 2**63])
@pytest.mark.parametrize("field", ["prompt", "stop_token_ids", "logit_bias"])
def test_ids_outside_the_vocabulary(server, field, token):
    transports = TRANSPORTS if token < 2**31 else ["rest", "sse"]  # gRPC cannot even say it
    value = {token: 1} if field == "logit_bias" else [token]
    error = refusal(server, transports, **{"prompt": "a", field: value})
    assert (error.status, error.param) == (400, field)
    assert str(token) in error.message
    assert "0 to 50256" in error.message


@pytest.mark.parametrize("token", [-1, 50257, 2**63])
def test_detokenize_checks_ids_too(server, token):
    with pytest.raises(Refused, match=f"400.*{token}"):
        server.post("/detokenize", {"tokens": [token]})


@pytest.mark.parametrize(
    ("field", "value"),
    [
        *(("max_tokens", value) for value in (-1, 0)),
        *(("temperature", value) for value in (-0.1, math.nan, math.inf)),
        *(("top_p", value) for value in (1.5, math.nan)),
        ("top_k", -2),
        ("min_p", 1.5),
        ("repetition_penalty", 0.0),
        ("presence_penalty", 2.5),
        ("seed", 2**63),
        ("logprobs", 21),
        ("timeout", 0.0),
    ],
)
def test_values_out_of_range(server, field, value):
    error = refusal(server, prompt="a", **{field: value})
    assert (error.status, error.param) == (400, field)
    assert error.message.endswith(f"but is {value}")


@pytest.mark.parametrize("value", [1.5, True, "8", 10**20])
def test_max_tokens_of_the_wrong_kind(server, value):
    error = refusal(server, ["rest", "sse"], prompt="a", max_tokens=value)
    assert (error.status, error.param) == (400, "max_tokens")
    assert str(value) in error.message


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (b'{"prompt": "a", "temperature": 1e999}', "finite"),
        (b'{"prompt": "\\ud83d"}', "surrogate"),
        (b'{"prompt": "a", "stop": ["\\ud83d"]}', "surrogate"),
        (b'{"prompt": "a", "\\ud83d": 1}', "unknown field"),
        (b'{"prompt": "a", "logit_bias": {"\\ud83d": 1}}', "logit_bias"),
        (b'{"prompt": "a", "json_schema": {"const": "\\ud83d"}}', "json_schema"),
        (b'{"prompt": "a", "temprature": 1}', "did you mean `temperature`"),
        (b'{"prompt": "a", "max_tokens": 1, "max_new_tokens": 2}', "two names"),
        (b'{"prompt": "a", "prompts": ["b"]}', "one of"),
        (b'{"prompt": 5}', "text or a list of token ids"),
        (b"[" * 100_000, "nested"),
        (b"[]", "JSON object"),
        (b"", "not valid JSON"),
        (b'{"prompt": "\xff"}', "not valid JSON"),
    ],
    ids=lambda value: repr(value)[:50],
)
def test_bad_bodies_get_a_400_that_is_valid_json(server, body, cause):
    response = server.http.post("/generate", content=body)
    assert response.status_code == 400
    error = json.loads(response.content, parse_constant=pytest.fail)["error"]
    assert cause.encode() in error["message"].encode()


def test_grpc_text_that_is_not_utf8(server):
    call = server.channel.unary_unary("/pipit.v1.Inference/Generate")
    with pytest.raises(Refused, match="UTF-8") as raised, as_refusal():
        call(b"\x12\x03\xed\xa0\xbd")
    assert raised.value.status == grpc.StatusCode.INVALID_ARGUMENT


@pytest.mark.parametrize("transport", TRANSPORTS)
def test_eos_as_the_last_allowed_token_is_a_stop(server, transport):
    reply = server.generate(transport, model="scripted", prompt=cue(11), max_tokens=2)
    assert (reply["text"], reply["token_ids"][-1], reply["finish_reason"]) == ("ab", EOS, "stop")


@pytest.mark.parametrize("transport", ["rest", "grpc"])
@pytest.mark.parametrize(
    "greedy", [{"temperature": 0}, {"temperature": 1e-40}, {"top_p": 1e-9}, {"top_k": 1}]
)
def test_ways_to_be_greedy(server, transport, greedy):
    reply = server.generate(transport, prompt="Hello, my name is", max_tokens=8, **greedy)
    assert reply["text"] == " John. I'm a writer, and"


def test_top_k_above_the_vocabulary_is_clamped(server):
    how = {"model": "tiny", "prompt": "a", "max_tokens": 8, "seed": 3}
    assert server.generate(top_k=10**30, **how)["text"] == server.generate(**how)["text"]


def test_seed_zero_is_a_seed_on_grpc(server):
    replies = [server.generate(t, model="tiny", prompt="a", seed=0) for t in TRANSPORTS]
    assert {(reply["seed"], reply["text"]) for reply in replies} == {(0, replies[0]["text"])}


def test_either_generate_request_serves_the_stream(server):
    request = pb.GenerateRequest(model="scripted", prompt_token_ids=cue(1), max_tokens=2)
    assert "".join(delta.text for delta in server.stub.GenerateStream(request)) == "abcd"
    fields = [
        [(field.name, field.number, field.type) for field in kind.DESCRIPTOR.fields]
        for kind in (pb.GenerateRequest, pb.GenerateStreamRequest)
    ]
    assert fields[0] == fields[1]


@pytest.mark.slow
def test_huge_prompts_are_refused_while_a_stream_goes_on(server):
    how = {"model": "tiny", "prompt": "a", "max_tokens": 1000, "ignore_eos": True, "seed": 1}
    with ThreadPoolExecutor() as pool:
        stream = pool.submit(server.generate, "sse", **how)
        assert refusal(server, prompt=" " * 1_000_000 + "a").status == 400
        prose = "It was a bright day. " * 250_000
        assert [refusal(server, [t], prompt=prose).status for t in ("rest", "sse")] == [413, 413]
        assert refusal(server, ["grpc", "grpc-stream"], prompt=prose).type == "too_large"
        assert stream.result()["text"] == server.generate(**how)["text"]


def test_an_endless_body_is_cut_off(server):
    link = http.client.HTTPConnection(server.url.removeprefix("http://"))
    link.putrequest("POST", "/generate")
    link.putheader("Transfer-Encoding", "chunked")
    link.endheaders()
    for _ in range(80):  # 5 MiB, and no last chunk
        link.send(b"10000\r\n" + b" " * 0x10000 + b"\r\n")
    assert server.http.get("/health").status_code == 200
    assert link.getresponse().status == 413
    link.close()


def test_one_request_id_for_two_requests(server):
    def post(prompt):
        body = {"model": "tiny", "prompt": prompt, "max_tokens": 200, "ignore_eos": True}
        return server.http.post("/generate", json=body, headers={"X-Request-Id": "same"})

    with ThreadPoolExecutor() as pool:
        responses = list(pool.map(post, ["a", "b"]))
    assert [response.headers["x-request-id"] for response in responses] == ["same", "same"]
    assert [len(response.json()["token_ids"]) for response in responses] == [200, 200]
    assert responses[0].json()["id"] != responses[1].json()["id"]


def test_an_unknown_model_lists_the_loaded_ones(server):
    error = refusal(server, prompt="a", model="gpt-5")
    assert (error.type, error.status) == ("model_not_found", 404)
    assert "gpt2, smol, tiny" in error.message


def test_the_full_id_names_a_model_too(server):
    reply = server.generate(model="openai-community/gpt2", prompt="a", max_tokens=1)
    assert reply["model"] == "gpt2"
