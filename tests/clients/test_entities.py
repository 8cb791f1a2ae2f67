"""A token classifier through every interface."""

import csv

import pytest
from huggingface_hub import InferenceClient

from pipit_client import Entity
from pipit_server import Encoder
from tests.support.encoder_cases import ENTITY_LABELS, LONG
from tests.support.servers import serving
from tests.support.tiny_encoders import save_tiny_encoder

TEXT = "\N{BIRD} Ada Lovelace met Charles Babbage in London."


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("entities") / "ner"
    save_tiny_encoder(folder, "bert", "AutoModelForTokenClassification", id2label=ENTITY_LABELS)
    return folder


@pytest.fixture(scope="module")
def ner(folder):
    with serving(folder, "--threads", 1) as server:
        yield server


@pytest.fixture(scope="module")
def expected(folder):
    [result] = Encoder(folder, threads=1).classify_texts(TEXT)
    assert result.entities
    return result.entities


def test_the_route(ner, expected):
    reply = ner.post("/classify", {"texts": [LONG, TEXT, ""]})
    long, found, empty = reply["results"]
    assert [Entity(**entity) for entity in found["entities"]] == expected
    assert empty == {"entities": [], "truncated": False}
    assert long["entities"][-1]["end"] > len(LONG) - 100 and not long["truncated"]
    assert ner.http.get("/info").json()["models"][0]["kind"] == "token-classifier"


@pytest.mark.parametrize(
    ("path", "body", "message"),
    [
        ("/classify", {"texts": [["a", "b"]]}, "`texts[0]` must be a valid string"),
        ("/classify", {"texts": ["a"], "logits": True}, "have no `logits`"),
        ("/predict", {"inputs": "a"}, "a classifier of whole texts"),
        ("/classify", {"inputs": "a", "aggregation_strategy": "max"}, "aggregation_strategy"),
        ("/classify", {"inputs": "a", "top_k": 2}, "leave out `top_k`"),
    ],
)
def test_what_has_no_meaning_for_entities_is_refused(ner, path, body, message):
    response = ner.http.post(path, json=body)
    assert response.status_code in (400, 422) and message in response.text


def test_every_kind_of_client(ner, connect, expected):
    client = connect(ner)
    found, empty, long = client.classify_texts([TEXT, "", LONG], truncate=True)
    assert (found.entities, found.label, found.index) == (expected, "", -1)
    assert (empty.entities, empty.truncated, long.truncated) == ([], False, False)
    assert client.classify_texts(LONG)[0].entities == long.entities


def test_hugging_faces_client(ner, expected):
    found = InferenceClient(ner.url).token_classification(TEXT, aggregation_strategy="first")
    assert [Entity(x.entity_group, x.score, x.word, x.start, x.end) for x in found] == expected


def test_the_command(ner, command, expected, tmp_path):
    shown = command("classify", "--text", TEXT, "--url", ner.url).out
    assert all(f"{x.text} ({x.label} {x.score:.1%})" in shown for x in expected)
    (table := tmp_path / "in.csv").write_text(f"id,said\n1,{TEXT}\n2,\n", encoding="utf-8")
    flags = "--column", "said", "--keep", "id", "--on-error", "skip", "--url", ner.url
    done = command("classify", table, *flags, "--out", tmp_path / "out.csv")
    assert done.code == 0 and f"Wrote {len(expected) + 1} rows" in done.err
    *rows, last = csv.DictReader((tmp_path / "out.csv").read_text(encoding="utf-8").splitlines())
    written = [(x["id"], x["label"], x["entity"], int(x["start"]), int(x["end"])) for x in rows]
    assert written == [("1", x.label, x.text, x.start, x.end) for x in expected]
    assert (last["id"], last["entity"], last["error"]) == ("2", "", "the row has no text")
