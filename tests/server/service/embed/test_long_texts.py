"""A text that an encoder cannot read whole: refused by every way in, or else cut and marked."""

import re

import cohere
import numpy as np
import openai
import pytest
import transformers
from huggingface_hub import InferenceClient
from huggingface_hub.errors import HfHubHTTPError
from langchain_openai import OpenAIEmbeddings

from pipit_client import Client, InvalidRequest
from pipit_server import Encoder
from tests.support.encoder_cases import LONG, REAL_ENCODERS
from tests.support.servers import serving

QUERY = "Which bird is small?"


@pytest.fixture(scope="module")
def refusal():
    """The start of the right message, with the length that transformers counts."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(REAL_ENCODERS["minilm"])

    def message(place, limit, *texts, first="the query"):
        count = len(tokenizer(*texts, verbose=False)["input_ids"])
        share = f" ({len(tokenizer.tokenize(texts[0])):,} of them in {first})" * (len(texts) == 2)
        return re.escape(
            f"`{place}`: it has {count:,} tokens{share}, over the limit of {limit} tokens: "
            "shorten it, or allow a cut with `truncate` in the request or with --truncate"
        )

    return message


@pytest.fixture(params=["http", "grpc"])
def client(request, encoders):
    url = encoders.url if request.param == "http" else f"grpc://{encoders.grpc_address}"
    with Client(url) as client:
        yield client


def test_our_client_is_refused(client, refusal):
    huge = LONG * (70_000 // len(LONG))  # is read a window at a time
    pair = refusal("texts[0]", 512, "a", LONG, first="its first text")
    for ask, message in [
        (lambda: client.embed(["a b"] * 40 + [LONG]), refusal("texts[40]", 256, LONG)),
        (lambda: client.embed(huge), refusal("texts[0]", 256, huge)),
        (lambda: client.rerank(QUERY, ["a", LONG]), refusal("texts[1]", 512, QUERY, LONG)),
        (lambda: client.rerank(LONG, ["a"]), refusal("texts[0]", 512, LONG, "a")),
        (lambda: client.classify_texts(["a", LONG]), refusal("texts[1]", 512, LONG)),
        (lambda: client.classify_texts([("a", LONG)]), pair),
    ]:
        with pytest.raises(InvalidRequest, match=message) as raised:
            ask()
        assert raised.value.param == "texts"


def test_the_limit_is_exact(client):
    assert client.embed("bird " * 254).prompt_tokens == 256
    with pytest.raises(InvalidRequest, match="257 tokens, over the limit of 256"):
        client.embed("bird " * 255)


def test_a_cut_is_marked_and_counted(encoders, client):
    names = ("prompt_tokens_total", "truncated_texts_total")
    before = np.array([encoders.metric(name, model="minilm") for name in names])
    reply = client.embed(["a", LONG], truncate=True)
    assert (reply.truncated, reply.prompt_tokens) == ([1], 3 + 256)
    assert list([encoders.metric(name, model="minilm") for name in names] - before) == [259, 1]
    ranking = client.rerank("a", ["b", LONG], truncate=True)
    assert {own.index: own.truncated for own in ranking} == {0: False, 1: True}
    results = client.classify_texts([("a", LONG), "b"], truncate=True)
    assert [own.truncated for own in results] == [True, False]


def test_teis_routes(encoders, refusal):
    for path, body, message in [
        ("/embed", {"inputs": ["a", LONG]}, refusal("inputs[1]", 256, LONG)),
        ("/predict", {"inputs": [["a"], [LONG]]}, refusal("inputs[1]", 512, LONG)),
        ("/rerank", {"query": QUERY, "texts": ["a", LONG]}, refusal("texts[1]", 512, QUERY, LONG)),
    ]:
        response = encoders.http.post(path, json=body)
        assert response.status_code == 422 and re.fullmatch(message, response.json()["error"])
        response = encoders.http.post(path, json=body | {"truncate": True})
        assert response.headers["x-truncated-texts"] == "1"
    assert {own["index"]: own.get("truncated") for own in response.json()} == {0: None, 1: True}


def test_openais_clients(encoders, refusal):
    settings = {"base_url": f"{encoders.url}/v1", "api_key": "unused"}
    create = openai.OpenAI(**settings).embeddings.create
    with pytest.raises(openai.BadRequestError, match=refusal("input[1]", 256, LONG)) as raised:
        create(model="minilm", input=["a", LONG])
    assert raised.value.code == "context_length_exceeded"
    allowed = {"extra_body": {"truncate": True}}
    data = create(model="minilm", input=["a", LONG], **allowed).data
    assert [own.truncated for own in data] == [False, True]
    settings |= {"model": "minilm", "check_embedding_ctx_length": False}
    assert OpenAIEmbeddings(**settings, model_kwargs=allowed).embed_query(LONG) == data[1].embedding


def test_hugging_faces_client(encoders, refusal):
    for query, ask, message in [
        ("?model=minilm", lambda to: to.feature_extraction(LONG), refusal("inputs[0]", 256, LONG)),
        ("?model=sst", lambda to: to.text_classification(LONG), refusal("inputs[0]", 512, LONG)),
        ("/classify?", lambda to: to.text_classification(LONG), refusal("inputs[0]", 512, LONG)),
        (
            "?",
            lambda to: to.sentence_similarity("a", ["b", LONG]),
            refusal("inputs.sentences[1]", 256, LONG),
        ),
    ]:
        with pytest.raises(HfHubHTTPError) as raised:
            ask(InferenceClient(encoders.url + query))
        assert re.search(message, raised.value.response.text)
        assert len(ask(InferenceClient(f"{encoders.url}{query}&truncate=true")))
    assert InferenceClient(encoders.url).feature_extraction(LONG, truncate=True).shape == (1, 384)
    for allowed in ({"truncate": True}, {"parameters": {"truncation": True}}):
        response = encoders.http.post("/?model=sst", json={"inputs": LONG} | allowed)
        assert response.headers["x-truncated-texts"] == "1"


def test_coheres_routes_cut_unless_told_not_to(encoders, refusal):
    reply = cohere.ClientV2("unused", base_url=encoders.url).rerank(
        model="marco", query=QUERY, documents=["a", LONG]
    )
    assert {own.index: own.truncated for own in reply.results} == {0: False, 1: True}
    body = {"query": QUERY, "documents": [LONG], "truncate": False}
    message = encoders.http.post("/v1/rerank", json=body).json()["message"]
    assert re.fullmatch(refusal("documents[0]", 512, QUERY, LONG), message)
    asked_for = encoders.post("/v1/rerank", body | {"max_tokens_per_doc": 10})
    assert asked_for["results"][0]["truncated"]


def test_a_refusal_does_not_wait_for_the_texts_before_it(encoders, refusal):
    before = encoders.metric("batch_size_sum", model="minilm")
    response = encoders.http.post("/embed", json={"inputs": [LONG[:600]] * 3000 + [LONG]})
    assert re.fullmatch(refusal("inputs[3000]", 256, LONG), response.json()["error"])
    encoders.wait_until_idle()
    assert encoders.metric("batch_size_sum", model="minilm") - before < 300


@pytest.mark.slow
def test_a_model_may_be_served_to_cut(tmp_path):
    (config := tmp_path / "pipit.toml").write_text(
        f'truncate = true\n[models.cuts]\nsource = "{REAL_ENCODERS["marco"]}"\n'
        f'[models.refuses]\nsource = "{REAL_ENCODERS["minilm"]}"\ntruncate = false\n'
    )
    with serving("--config", config, "--threads", 1) as server:
        for url in (server.url, f"grpc://{server.grpc_address}"):
            with Client(url) as client:
                assert [model.truncate for model in client.models()] == [True, False]
                assert client.rerank(QUERY, [LONG])[0].truncated
                assert client.classify_texts(LONG)[0].truncated
                with pytest.raises(InvalidRequest, match="over the limit of 512"):
                    client.rerank(QUERY, [LONG], truncate=False)
                with pytest.raises(InvalidRequest, match="over the limit of 256"):
                    client.embed(LONG)


def test_the_library(refusal):
    texts = [str(number) for number in range(600)] + [LONG]
    refusing = Encoder(REAL_ENCODERS["minilm"], threads=1)
    with pytest.raises(InvalidRequest, match="^" + refusal("texts[600]", 256, LONG)):
        refusing.embed(texts)
    cutting = Encoder(REAL_ENCODERS["minilm"], threads=1, truncate=True)
    reply = cutting.embed(texts)
    assert reply.truncated == [600]
    ends = refusing.embed([texts[0], LONG], truncate=True).vectors
    assert reply.vectors[[0, 600]].tolist() == ends.tolist()
    with pytest.raises(InvalidRequest, match="over the limit"):
        cutting.embed(LONG, truncate=False)
