"""Token classifiers against transformers' pipeline."""

import numpy as np
import pytest
import transformers

from pipit_model.encoders.checkpoint import EncoderCheckpoint
from pipit_model.encoders.entities import EntityFinder
from pipit_model.encoders.text_reader import TextReader
from pipit_server import Encoder
from pipit_server.bench.passages import PASSAGES
from tests.support.encoder_cases import ENTITY_LABELS, LONG
from tests.support.tiny_encoders import save_tiny_encoder

HEAD = "AutoModelForTokenClassification"
TEXTS = [
    "Ada Lovelace met Charles Babbage in London, and wrote for Taylor's Scientific Memoirs.",
    "\N{BIRD} Søren Kierkegaard never saw Reykjavík or 北京.",
    "  two  spaces",
    PASSAGES[0][:300].replace("\n", " "),
]


def assert_as_in_the_pipeline(source, texts, tolerance, **settings):
    pipeline = transformers.pipeline("ner", str(source), aggregation_strategy="first")
    results = Encoder(source, truncate=True, **settings).classify_texts(texts)
    assert any(result.entities for result in results)
    for text, result in zip(texts, results, strict=True):
        # Pipit leaves out the whitespace that some tokenizers count as a word's beginning.
        spans = ((x, text[x["start"] : x["end"]].lstrip()) for x in pipeline(text))
        expected = [
            (x["entity_group"], pytest.approx(x["score"], abs=tolerance), words, x["end"])
            for x, words in spans
            if words
        ]
        assert [(x.label, x.score, x.text, x.end) for x in result.entities] == expected
        assert all(text[x.start : x.end] == x.text for x in result.entities)


@pytest.mark.filterwarnings("ignore:Tokenizer does not support real words")
@pytest.mark.parametrize(
    "family",
    [
        "bert",
        "llama",
        *(pytest.param(x, marks=pytest.mark.slow) for x in ("roberta", "modernbert", "gpt2")),
    ],
)
def test_entities_are_transformers(tmp_path, family):
    save_tiny_encoder(tmp_path, family, HEAD, id2label=ENTITY_LABELS)
    assert_as_in_the_pipeline(tmp_path, [*TEXTS, LONG.replace("\n", " ")], 1e-4, dtype="float32")


@pytest.mark.slow
@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-4), ("auto", 0.01)])
def test_a_real_model(dtype, tolerance):
    assert_as_in_the_pipeline("dslim/bert-base-NER", TEXTS, tolerance, dtype=dtype)


@pytest.mark.parametrize("dtype", ["auto", "float16", "int8"])
def test_a_text_gets_the_same_bits_in_any_batch(tmp_path, dtype):
    save_tiny_encoder(tmp_path, "bert", HEAD, id2label=ENTITY_LABELS)
    model, texts = Encoder(tmp_path, dtype=dtype, truncate=True), [*TEXTS, "", LONG]
    alone = [model.classify_texts(text)[0] for text in texts]
    assert model.classify_texts(texts * 8) == alone * 8


@pytest.mark.parametrize(
    ("tags", "expected"),
    [
        ("B-X I-X B-X O I-X", [("X", "a b"), ("X", "c"), ("X", "e")]),
        ("B-X E-X S-X I-X L-X", [("X", "a b"), ("X", "c"), ("X", "d e")]),
        ("pop-song pop-song X O B-pop-song", [("pop-song", "a b"), ("X", "c"), ("pop-song", "e")]),
    ],
)
def test_each_scheme_of_prefixes(tmp_path, tags, expected):
    save_tiny_encoder(tmp_path, "gpt2", HEAD)
    reader, labels = TextReader(EncoderCheckpoint.open(tmp_path), tmp_path, None), tags.split()
    text, logits = "a b c d e", np.eye(5, dtype=np.float32)
    found = EntityFinder(reader, labels).find(text, logits).tolist()
    assert [(label, text[start:end]) for label, _, start, end in found] == expected


def test_a_line_break_ends_a_word(tmp_path):
    save_tiny_encoder(tmp_path, "gpt2", HEAD)
    reader = TextReader(EncoderCheckpoint.open(tmp_path), tmp_path, None)
    finder = EntityFinder(reader, ["B-LOC", "O", "B-LOC"])
    found = finder.find("Paris\nLondon", np.eye(3, dtype=np.float32))
    assert found[["start", "end"]].tolist() == [(0, 5), (6, 12)]
