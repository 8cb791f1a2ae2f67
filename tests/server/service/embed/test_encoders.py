"""Encoders behind a real server: the same bits by every way in, their limits, and their faults."""

import json
import signal
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from pipit_client import Client, DeadlineExceeded, InvalidRequest, TooLarge
from pipit_server import Encoder
from tests.support.encoder_cases import LONG, REAL_ENCODERS, TEXTS
from tests.support.servers import wait_until

QUERY = "Which bird is small?"


@pytest.fixture(params=["http", "grpc"])
def client(request, encoders):
    url = encoders.url if request.param == "http" else f"grpc://{encoders.grpc_address}"
    with Client(url, api_key="admin") as client:
        yield client


def test_results_are_the_same_alone_in_a_crowd_and_in_the_library(encoders, client):
    def ask(texts):
        ranked = sorted(client.rerank(QUERY, texts, truncate=True), key=lambda own: own.index)
        results = client.classify_texts(texts, logits=True, truncate=True)
        vectors = client.embed(texts, truncate=True).vectors
        return list(zip(vectors, [r.score for r in ranked], results, strict=True))

    alone = [ask([text])[0] for text in TEXTS]
    with ThreadPoolExecutor(4) as threads:
        crowd = list(threads.map(ask, (TEXTS[at:] + TEXTS[:at] for at in range(4))))
    assert crowd == [alone[at:] + alone[:at] for at in range(4)]
    vectors = [vector for vector, _, _ in alone]
    assert encoders.post("/embed", {"inputs": TEXTS, "truncate": True}) == vectors
    library = Encoder(REAL_ENCODERS["minilm"], threads=1, truncate=True)
    assert library.embed(TEXTS).vectors.tolist() == vectors


def test_dimensions_are_cut_and_then_normalized(client):
    [whole], [cut] = (client.embed("a", dimensions=size).vectors for size in (None, 64))
    assert cut == pytest.approx(np.array(whole[:64]) / np.linalg.norm(whole[:64]), abs=1e-6)
    assert client.embed("a", dimensions=64, normalize=False).vectors == [whole[:64]]


def test_a_rerankers_scores_are_sigmoids_of_its_logits(client):
    how = {"top_n": 3, "truncate": True}
    raw, scaled = (client.rerank(QUERY, TEXTS, raw_scores=own, **how) for own in (True, False))
    assert [own.score for own in scaled] == pytest.approx([1 / (1 + np.exp(-r.score)) for r in raw])
    assert len(raw) == 3 and raw[0].index == 0 and raw[0].score > 1 and raw[2].score < 0
    [pair] = client.classify_texts([(QUERY, TEXTS[0])], model="marco")
    assert pair.score == scaled[0].score


def test_bad_requests_name_their_cause(client):
    for ask, cause in [
        (lambda: client.embed([]), "must not be empty"),
        (lambda: client.embed("a", model="marco"), "needs an embedding model, and marco is not"),
        (lambda: client.embed("a", model="tiny"), "needs an embedding model, and tiny is not"),
        (lambda: client.rerank("a", ["b"], model="sst"), "needs a reranker, and sst is not"),
        (lambda: client.classify_texts("a", model="digits"), "needs a text classifier"),
        (lambda: client.generate("a", model="minilm"), "needs a language model"),
        (lambda: client.embed("a", dimensions=385), "has only 384"),
        (lambda: client.embed("a", prompt_name="query"), "no prompt named 'query'"),
        (lambda: client.embed("a", normalise=True), "did you mean `normalize`"),
        (lambda: client.classify_texts([[7]]), "text"),
    ]:
        with pytest.raises(InvalidRequest, match=cause):
            ask()
    with pytest.raises(TooLarge, match="10,001 items; the limit is 10,000"):
        client.embed(["a"] * 10_001)


@pytest.mark.slow
def test_a_thousand_passages_hold_up_nobody_and_stop_with_their_request(encoders, client):
    with ThreadPoolExecutor(1) as thread:
        body = json.dumps({"inputs": [LONG] * 3000, "timeout": 2, "truncate": True})
        bulk = thread.submit(encoders.http.post, "/embed", content=body)
        wait_until(lambda: encoders.metric("requests_running", model="minilm"))
        assert len(client.embed(QUERY).vectors) == 1
        assert len(client.generate("a", max_tokens=4, ignore_eos=True).token_ids) == 4
        assert not bulk.done()
        assert bulk.result().status_code == 504
    with pytest.raises(DeadlineExceeded):
        client.rerank(QUERY, [LONG] * 1000, timeout=0.2, truncate=True)


def test_a_request_survives_a_crash_and_a_replacement(encoders):
    texts = [f"{number} {TEXTS[-1]}" for number in range(60)]
    expected, restarts = (
        encoders.post("/embed", {"inputs": texts}),
        encoders.metric("engine_restarts_total"),
    )
    with ThreadPoolExecutor(1) as thread, Client(encoders.url, api_key="admin") as client:
        (worker := encoders.worker).send_signal(signal.SIGSTOP)
        reply = thread.submit(encoders.post, "/embed", {"inputs": texts})
        wait_until(lambda: encoders.metric("requests_waiting", model="minilm"))
        worker.kill()
        assert reply.result() == expected
        assert encoders.metric("engine_restarts_total") == restarts + 1
        reply = thread.submit(encoders.post, "/embed", {"inputs": texts})
        loaded = client.load_model("minilm", REAL_ENCODERS["minilm"])
        assert (loaded.kind, loaded.dimensions, loaded.context_length) == ("embedding", 384, 256)
        assert reply.result() == expected == client.embed(texts).vectors
