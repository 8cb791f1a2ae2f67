"""The real `openai` package against a running server."""

from typing import Literal

import openai
import pydantic
import pytest

from tests.support.scripted_model import EOS, cue

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # completions, at OpenAI

QUESTION = [{"role": "user", "content": "What is the capital of France?"}]
GREEDY = {"model": "gpt2", "prompt": "Hello, my name is", "max_tokens": 8, "temperature": 0}


@pytest.fixture
def client(server):
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="any", max_retries=0) as client:
        yield client


def test_models(client):
    assert [model.id for model in client.models.list()] == ["gpt2", "smol", "tiny", "scripted"]
    assert client.models.retrieve("openai-community/gpt2").id == "gpt2"


def test_completion_whole_and_streamed(client):
    whole = client.completions.create(**GREEDY, user="somebody")
    [choice] = whole.choices
    assert (choice.text, choice.finish_reason) == (" John. I'm a writer, and", "length")
    *chunks, last = client.completions.create(
        **GREEDY, stream=True, stream_options={"include_usage": True}
    )
    assert "".join(chunk.choices[0].text for chunk in chunks) == choice.text
    assert (last.choices, last.usage, whole.usage.total_tokens) == ([], whole.usage, 13)


def test_n_choices_for_each_of_several_prompts(client, server):
    how = {"model": "tiny", "prompt": [[1, 2], [3, 4, 5]], "n": 3, "seed": 5, "max_tokens": 6}
    reply = client.completions.create(**how)
    texts = [choice.text for choice in reply.choices]
    assert len(set(texts)) == 6
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (5, 36)
    assert texts[3] == server.generate(model="tiny", prompt=[3, 4, 5], seed=5, max_tokens=6)["text"]
    streamed = [""] * 6
    for chunk in client.completions.create(**how, stream=True):
        streamed[chunk.choices[0].index] += chunk.choices[0].text
    assert streamed == texts


@pytest.mark.parametrize("max_tokens", [0, 1])
def test_echo_scores_the_prompt_as_lm_eval_needs(client, server, max_tokens):
    generated = server.generate(**GREEDY | {"max_tokens": 20}, logprobs=0)
    ids = [15496, 11, 616, 1438, 318, *generated["token_ids"]]
    reply = client.completions.create(
        model="gpt2", prompt=[ids], max_tokens=max_tokens, echo=True, logprobs=1, temperature=0
    )
    [choice] = reply.choices
    scores = choice.logprobs
    assert len(scores.tokens) == len(ids) + max_tokens
    assert (scores.token_logprobs[0], scores.top_logprobs[0]) == (None, None)
    assert scores.token_logprobs[5:25] == [entry["logprob"] for entry in generated["logprobs"]]
    assert scores.token_logprobs[5:] == [max(top.values()) for top in scores.top_logprobs[5:]]
    assert "".join(scores.tokens) == choice.text
    assert all(map(choice.text.startswith, scores.tokens, scores.text_offset))


@pytest.mark.slow
def test_a_whole_context_can_be_scored(client):
    how = {"model": "tiny", "prompt": list(range(1024)), "echo": True, "logprobs": 20}
    [choice] = client.completions.create(**how, max_tokens=0).choices
    assert len(choice.logprobs.token_logprobs) == 1024


def test_eos_has_its_entry_too(client):
    how = {"model": "scripted", "prompt": cue(12), "max_tokens": 1, "echo": True, "logprobs": 1}
    [choice] = client.completions.create(**how).choices
    assert (len(choice.logprobs.tokens), choice.logprobs.tokens[-1]) == (13, "<|endoftext|>")


def test_lm_eval_can_use_our_tokenizer(server):
    assert server.http.get("/tokenizer_info?model=gpt2").json()["eos_token"] == "<|endoftext|>"
    body = {"prompt": "<|endoftext|>", "add_special_tokens": False}
    assert server.post("/tokenize", body)["tokens"] == [EOS]


def test_chat_whole_and_streamed(client):
    how = {"model": "smol", "temperature": 0, "logprobs": True, "top_logprobs": 2}
    [choice] = client.chat.completions.create(messages=QUESTION, **how).choices
    assert (choice.message.role, choice.finish_reason) == ("assistant", "stop")
    assert "Paris" in choice.message.content
    entries = choice.logprobs.content
    assert b"".join(bytes(e.bytes) for e in entries[:-1]).decode() == choice.message.content
    assert {len(entry.top_logprobs) for entry in entries} == {2}

    in_parts = [{"role": "user", "content": [{"type": "text", "text": QUESTION[0]["content"]}]}]
    with client.chat.completions.stream(messages=in_parts, **how) as stream:
        [streamed] = stream.get_final_completion().choices
    assert (streamed.message.content, streamed.logprobs) == (
        choice.message.content,
        choice.logprobs,
    )
    short = client.chat.completions.create(messages=QUESTION, max_completion_tokens=2, **how)
    assert (short.usage.completion_tokens, short.choices[0].finish_reason) == (2, "length")


def test_the_pydantic_parsing_helper(client):
    class Place(pydantic.BaseModel):
        name: str = pydantic.Field(max_length=20)
        kind: Literal["city", "river"]

    class Answer(pydantic.BaseModel):
        place: Place
        certain: bool

    reply = client.chat.completions.parse(
        model="smol", messages=QUESTION, response_format=Answer, temperature=0
    )
    assert reply.choices[0].message.parsed.place.name == "Paris"


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("fields", "error", "param"),
    [
        ({"model": "gpt-5"}, openai.NotFoundError, "model"),
        ({"model": "gpt2"}, openai.BadRequestError, "messages"),
        ({"temperature": -1}, openai.BadRequestError, "temperature"),
        ({"max_tokens": 9000}, openai.BadRequestError, "max_tokens"),
        ({"functions": [{"name": "f"}]}, openai.BadRequestError, "functions"),
        ({"extra_body": {"min_tokens": 5}}, openai.BadRequestError, "min_tokens"),
        (
            {"messages": [{"role": "user", "content": [{"type": "image_url"}]}]},
            openai.BadRequestError,
            "messages",
        ),
        (
            {"response_format": {"type": "json_schema", "json_schema": {"schema": {"type": "no"}}}},
            openai.BadRequestError,
            "response_format",
        ),
    ],
    ids=str,
)
def test_errors(client, fields, error, param, stream):
    with pytest.raises(error) as raised:
        client.chat.completions.create(
            **{"model": "smol", "messages": QUESTION} | fields, stream=stream
        )
    assert raised.value.param == param


@pytest.mark.parametrize("bad", ["", [50257], 5, [7] * 1024], ids=lambda bad: str(bad)[:9])
def test_errors_speak_only_of_fields_that_this_dialect_has(client, bad):
    with pytest.raises(openai.BadRequestError) as raised:
        client.completions.create(model="tiny", prompt=["a", bad])
    message = raised.value.body["message"]
    assert message.startswith("`prompt[1]`")
    assert raised.value.param in ("prompt", "prompt[1]")
    assert "truncate" not in message


def test_a_failure_in_mid_stream_raises(client):
    stream = client.completions.create(model="scripted", prompt=cue(14), max_tokens=4, stream=True)
    with pytest.raises(openai.APIError, match="not finite"):
        list(stream)
