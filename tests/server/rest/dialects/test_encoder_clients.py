"""The clients that people already have, each with only its URL changed."""

import base64
from functools import partial

import cohere
import numpy as np
import openai
import pytest
from huggingface_hub import InferenceClient
from huggingface_hub.errors import HfHubHTTPError
from langchain_openai import OpenAIEmbeddings

from tests.support.encoder_cases import LONG, REAL_ENCODERS
from tests.support.servers import serving

QUERY, TEXTS = "What do pipits eat?", ["It rained.", "Pipits eat insects.", "A lovely bird!"]


@pytest.fixture
def vectors(encoders):
    return encoders.post("/embed", {"inputs": TEXTS})


def test_openai(encoders, vectors):
    client = openai.OpenAI(base_url=f"{encoders.url}/v1", api_key="unused")
    for options in ({}, {"encoding_format": "float"}):
        reply = client.embeddings.create(model="minilm", input=TEXTS, **options)
        assert [(own.index, own.embedding) for own in reply.data] == list(enumerate(vectors))
    raw = encoders.post("/v1/embeddings", {"input": "a", "encoding_format": "base64"})
    assert len(raw["data"][0]["embedding"]) == 384 * 4 * 4 // 3
    assert raw["usage"] == {"prompt_tokens": 3, "total_tokens": 3}
    assert [model.id for model in client.models.list()] == ["tiny", "minilm", "marco", "sst"]
    assert client.models.retrieve("minilm").max_model_len == 256
    for ids in ([9906, 1917], [[9906], [1917]]):
        with pytest.raises(openai.BadRequestError, match="check_embedding_ctx_length=False"):
            client.embeddings.create(model="minilm", input=ids)


@pytest.mark.slow
def test_langchain_sends_a_thousand_texts_at_once(encoders, vectors):
    settings = {"base_url": f"{encoders.url}/v1", "api_key": "unused", "model": "minilm"}
    client = OpenAIEmbeddings(**settings, check_embedding_ctx_length=False)
    assert client.embed_documents(TEXTS * 340) == vectors * 340
    assert client.embed_query(TEXTS[0]) == vectors[0]


def test_cohere(encoders):
    expected = encoders.post("/rerank", {"query": QUERY, "texts": TEXTS, "return_text": True})
    assert expected[0] == {"index": 1, "score": pytest.approx(1, abs=0.01), "text": TEXTS[1]}
    first, second = (
        kind("unused", base_url=encoders.url) for kind in (cohere.Client, cohere.ClientV2)
    )
    documents = [{"text": text} for text in TEXTS]
    found = first.rerank(query=QUERY, documents=documents, return_documents=True).results
    assert [(r.index, r.relevance_score, r.document.text) for r in found] == [
        tuple(own.values()) for own in expected
    ]
    [best] = second.rerank(model="marco", query=QUERY, documents=TEXTS, top_n=1).results
    assert best.relevance_score == expected[0]["score"]
    cut = second.rerank(
        model="marco", query=QUERY, documents=[TEXTS[0] + LONG], max_tokens_per_doc=3
    )
    assert cut.results[0].relevance_score == next(r["score"] for r in expected if r["index"] == 0)
    assert "1 of the documents" in cut.meta.warnings[0]
    assert (
        encoders.post("/rerank", {"query": QUERY, "documents": TEXTS})["results"][0]["index"] == 1
    )
    with pytest.raises(cohere.BadRequestError, match="rank_fields"):
        first.rerank(query=QUERY, documents=documents, rank_fields=["title"])


def test_coheres_embed(encoders, vectors):
    first, second = (
        kind("unused", base_url=encoders.url) for kind in (cohere.Client, cohere.ClientV2)
    )
    embed = partial(second.embed, model="minilm", input_type="search_document")
    assert embed(texts=TEXTS).embeddings.float_ == first.embed(texts=TEXTS).embeddings == vectors
    [packed] = embed(texts=TEXTS[:1], embedding_types=["base64"]).embeddings.base64
    assert np.frombuffer(base64.b64decode(packed), "<f4").tolist() == vectors[0]
    long = f"Wrens. {LONG} Owls."
    for end, direction in (("END", "right"), ("START", "left")):
        cut = embed(texts=[long], truncate=end)
        how = {"truncate": True, "truncation_direction": direction}
        assert cut.embeddings.float_ == encoders.post("/embed", {"inputs": long, **how})
        assert "1 of the texts" in cut.meta.warnings[0]
    for fields, cause in [
        ({"texts": [long], "truncate": "NONE"}, "tokens"),
        ({"texts": TEXTS, "embedding_types": ["int8"]}, "embedding_types"),
        ({"texts": TEXTS, "output_dimension": 0}, "output_dimension"),
        ({"images": ["data:"]}, "images"),
    ]:
        with pytest.raises(cohere.BadRequestError, match=cause):
            embed(**fields)


def test_teis_shapes_and_errors(encoders):
    one, pair = (encoders.post("/predict", {"inputs": own}) for own in (TEXTS[2], TEXTS[:2]))
    assert [own["label"] for own in one] == ["POSITIVE", "NEGATIVE"]
    assert sum(own["score"] for own in one) == pytest.approx(1)
    assert encoders.post("/predict", {"inputs": [TEXTS[2:], TEXTS[:2]]}) == [one, pair]
    assert encoders.post("/predict", {"inputs": TEXTS[2], "raw_scores": True})[1]["score"] < 0
    for path, body, status, kind, cause in [
        ("/embed", {"inputs": []}, 400, "Empty", "`inputs` must not be empty"),
        ("/embed", {"inputs": [1, 2]}, 422, "Validation", "`inputs[0]` must be a valid string"),
        ("/embed", {"inputs": LONG, "truncate": False}, 422, "Validation", "`inputs[0]`"),
        ("/predict", {"inputs": TEXTS}, 422, "Validation", "is one pair, but has 3 texts"),
        ("/rerank", {"texts": TEXTS}, 422, "Validation", "`query` is required"),
    ]:
        response = encoders.http.post(path, json=body)
        assert (response.status_code, response.json()["error_type"]) == (status, kind)
        assert cause in response.json()["error"]


def test_inference_client_beside_a_language_model(encoders, vectors):
    bare, named = InferenceClient(encoders.url), InferenceClient(f"{encoders.url}?model=minilm")
    assert bare.text_generation("Hello", max_new_tokens=2)
    assert bare.feature_extraction(TEXTS).tolist() == vectors
    assert bare.feature_extraction(TEXTS[0], normalize=True).tolist() == vectors[:1]
    assert named.feature_extraction(TEXTS[0]).tolist() == vectors[:1]
    cosines = bare.sentence_similarity(TEXTS[0], TEXTS)
    assert cosines == pytest.approx(np.array(vectors) @ vectors[0], abs=1e-6)
    for path in ("?model=sst", "/classify"):
        [best] = InferenceClient(encoders.url + path).text_classification(TEXTS[2], top_k=1)
        assert best.label == "POSITIVE" and best.score > 0.99


def test_inference_client_is_asked_for_a_name_where_two_tasks_could_be_meant(encoders):
    bare = InferenceClient(encoders.url)
    for ask, rival in ((bare.feature_extraction, "minilm"), (bare.text_classification, "sst")):
        with pytest.raises(HfHubHTTPError, match=f"end the URL in .model=tiny or .model={rival}"):
            ask(TEXTS[0])


@pytest.mark.slow
def test_inference_client_needs_no_name_where_no_model_generates(encoders, vectors):
    with serving(REAL_ENCODERS["sst"], REAL_ENCODERS["minilm"], "digits") as server:
        client = InferenceClient(server.url)
        assert client.feature_extraction(TEXTS[0]).tolist() == vectors[:1]
        assert client.text_classification(TEXTS[2])[0].label == "POSITIVE"
