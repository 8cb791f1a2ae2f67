"""TGI's dialect, with the real `InferenceClient`."""

import json
import re

import pytest
from huggingface_hub import InferenceClient, errors

from tests.server.service.classify.test_classify import CAT, b64
from tests.support.scripted_model import EOS

PROMPT, REPLY = "Hello, my name is", " John. I'm a writer, and"
BIRD = {"kind": "pipit"}
SCHEMA = {"type": "object", "properties": {"kind": {"const": "pipit"}}, "required": ["kind"]}


@pytest.fixture(params=["", "/generate"])
def client(server, request):
    return InferenceClient(server.url + request.param, token="hf_ignored")


def test_whole_and_streamed(client):
    how = {"max_new_tokens": 8, "return_full_text": False}
    assert client.text_generation(PROMPT, **how) == REPLY
    assert "".join(client.text_generation(PROMPT, **how, stream=True)) == REPLY
    *events, last = client.text_generation(PROMPT, **how, stream=True, details=True)
    assert {(event.generated_text, event.details) for event in events} == {(None, None)}
    assert (last.index, last.generated_text, last.details.finish_reason) == (8, REPLY, "length")


def test_details(client, server):
    reply = client.text_generation(
        PROMPT,
        details=True,
        decoder_input_details=True,
        top_n_tokens=2,
        stop=["."],
        return_full_text=True,
    )
    details = reply.details
    assert (reply.generated_text, details.finish_reason) == (f"{PROMPT} John.", "stop_sequence")
    assert [token.logprob is None for token in details.prefill] == [True] + [False] * 4
    [native] = server.generate(prompt=PROMPT, max_tokens=1, temperature=0, logprobs=0)["logprobs"]
    assert (details.tokens[0].id, details.tokens[0].logprob) == (native["id"], native["logprob"])
    assert (details.generated_tokens, details.seed, len(details.top_tokens[1])) == (2, None, 2)


def test_sampling_truncation_and_grammar(client, server):
    how = {"max_new_tokens": 6, "return_full_text": False}
    sampled = client.text_generation(PROMPT, temperature=0.9, seed=2**64 - 1, truncate=2, **how)
    native = server.generate(prompt=" name is", temperature=0.9, seed=2**63 - 1, max_tokens=6)
    assert sampled == native["text"]
    grammar = {"type": "regex", "value": "[0-9]{3}"}
    reply = client.text_generation(PROMPT, grammar=grammar, details=True, **how)
    last = reply.details.tokens[-1]
    assert (len(reply.generated_text), reply.generated_text.isdigit()) == (3, True)
    assert (reply.details.finish_reason, last.id, last.special) == ("eos_token", EOS, True)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("parameters", "cause"),
    [({"max_new_tokens": 5000}, "`max_new_tokens` is 5000"), ({"typical_p": 0.5}, "typical_p")],
)
def test_errors(client, parameters, cause, stream):
    with pytest.raises(errors.ValidationError, match=cause):
        client.text_generation(PROMPT, **parameters, stream=stream)


def test_chat_completion(server):
    client = InferenceClient(server.url, token="hf_ignored")
    how = {"messages": [{"role": "user", "content": "Capital of France?"}], "temperature": 0}
    text = client.chat_completion(**how).choices[0].message.content
    assert "Paris" in text
    chunks = client.chat_completion(**how, stream=True)
    assert "".join(chunk.choices[0].delta.content for chunk in chunks) == text


@pytest.mark.parametrize(
    ("parameters", "samples"),
    [
        ({"temperature": 1.0}, False),
        ({"temperature": 1, "top_p": 1.0, "top_k": 0}, False),
        ({"temperature": 1.0, "do_sample": True}, True),
        ({"temperature": 1.0, "top_k": 50}, True),
        ({"top_p": 0.99}, True),
    ],
)
def test_only_a_setting_that_changes_the_distribution_samples(server, parameters, samples):
    reply = InferenceClient(server.url, token="hf_ignored").text_generation(
        PROMPT, max_new_tokens=8, seed=1, details=True, return_full_text=False, **parameters
    )
    assert (reply.generated_text != REPLY, reply.details.seed == 1) == (samples, samples)


@pytest.mark.parametrize(
    "grammar",
    [
        {"type": "json", "value": SCHEMA},
        {"type": "json", "value": json.dumps(SCHEMA)},
        {"type": "json_schema", "value": {"name": "bird", "schema": SCHEMA}},
    ],
)
def test_a_schema_in_each_form(server, grammar):
    client = InferenceClient(f"{server.url}?model=tiny", token="hf_ignored")
    assert json.loads(client.text_generation("a", grammar=grammar, return_full_text=False)) == BIRD


@pytest.mark.parametrize(
    ("value", "cause"),
    [
        ("{", "is not valid JSON"),
        ("[]", "must be a schema"),
        (None, "value` is required"),
        ("[" * 200, "nested too deeply"),
        (" " * 300_000, "the limit is 262,144"),
    ],
    ids=lambda value: repr(value)[:20],
)
def test_a_schema_that_is_none(server, value, cause):
    with pytest.raises(errors.ValidationError, match=cause):
        InferenceClient(server.url, token="hf_ignored").text_generation(
            "a", grammar={"type": "json", "value": value}
        )


@pytest.mark.parametrize(
    "response_format",
    [
        {"type": "json_schema", "json_schema": {"name": "bird", "schema": SCHEMA}},
        {"type": "json_object", "value": SCHEMA},
        {"type": "json_object", "schema": SCHEMA},
        {"type": "json", "value": json.dumps(SCHEMA)},
        {"type": "regex", "value": re.escape(json.dumps(BIRD))},
    ],
)
def test_chat_completion_enforces_its_response_format(server, response_format):
    reply = InferenceClient(server.url, token="hf_ignored").chat_completion(
        [{"role": "user", "content": "Hi"}], response_format=response_format, max_tokens=20, seed=1
    )
    assert json.loads(reply.choices[0].message.content) == BIRD


@pytest.mark.parametrize("path", ["/", "/classify"])
@pytest.mark.parametrize(("parameters", "count"), [({}, 2), ({"top_k": 3}, 3)])
def test_top_k_in_the_query_counts_unless_the_body_has_one(server, path, parameters, count):
    body = {"inputs": b64(CAT), "parameters": parameters}
    assert len(server.post(f"{path}?top_k=2", body)) == count


def test_the_routes_own_shapes(server):
    body = {"inputs": PROMPT, "parameters": {"max_new_tokens": 8}}
    assert server.post("/generate", body) == {"generated_text": REPLY}
    assert server.post("/", body) == [{"generated_text": PROMPT + REPLY}]
    lines = server.http.post("/generate_stream", json=body).text.split("\n\n")
    assert [json.loads(line[6:])["index"] for line in lines[:-1]] == list(range(1, 9))
    assert server.post("/tokenize", {"inputs": "Hello world"}) == [
        {"id": 15496, "text": "Hello", "start": 0, "stop": 5},
        {"id": 995, "text": " world", "start": 5, "stop": 11},
    ]
