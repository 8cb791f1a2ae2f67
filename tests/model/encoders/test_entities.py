"""Token classifiers against transformers' pipeline."""

import copy
import re
from functools import cache

import numpy as np
import pytest
import transformers

from pipit_client import InvalidRequest
from pipit_model.checkpoint.source import locate
from pipit_model.encoders.checkpoint import EncoderCheckpoint
from pipit_model.encoders.entities import EntityFinder
from pipit_model.encoders.text_reader import TextReader
from pipit_model.encoders.windows import split_text
from pipit_server import Encoder
from pipit_server.bench.passages import PASSAGES
from tests.support.encoder_cases import ENTITY_LABELS, LONG
from tests.support.tiny_encoders import TOKENIZERS, save_tiny_encoder

HEAD = "AutoModelForTokenClassification"
TOKENIZER_SORTS = [TOKENIZERS[name] for name in ("bert", "roberta", "xlm-roberta", "gpt2", "llama")]
TEXTS = [
    "Ada Lovelace met Charles Babbage in London, and wrote for Taylor's Scientific Memoirs.",
    "\N{BIRD} Søren Kierkegaard never saw Reykjavík or 北京.",
    "  two  spaces",
    PASSAGES[0][:300].replace("\n", " "),
]


def assert_as_in_the_pipeline(source, texts, tolerance, **settings):
    pipeline = transformers.pipeline("ner", str(source), aggregation_strategy="first")
    results = Encoder(source, **settings).classify_texts(texts)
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
    # Without WordPiece's marks, the pipeline ends a word only at a space.
    has_marks = family in ("bert", "modernbert")
    texts = TEXTS if has_marks else [" ".join(re.findall("[A-Za-z]+", text)) for text in TEXTS]
    assert_as_in_the_pipeline(tmp_path, texts, 1e-4, dtype="float32")


@pytest.mark.slow
@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-4), ("auto", 0.01)])
def test_a_real_model(dtype, tolerance):
    assert_as_in_the_pipeline("dslim/bert-base-NER", TEXTS, tolerance, dtype=dtype)


@pytest.mark.slow
def test_a_real_model_finds_the_entities_all_through_a_long_text():
    text = f"{'The meeting went on and nothing was settled. ' * 7}Ada Lovelace left London. " * 20
    [result] = Encoder("dslim/bert-base-NER").classify_texts(text)
    assert [entity.text for entity in result.entities] == ["Ada Lovelace", "London"] * 20


@pytest.mark.parametrize("dtype", ["auto", "float16", "int8"])
def test_a_text_gets_the_same_bits_in_any_batch(tmp_path, dtype):
    save_tiny_encoder(tmp_path, "bert", HEAD, id2label=ENTITY_LABELS)
    model, texts = Encoder(tmp_path, dtype=dtype), [*TEXTS, "", LONG]
    alone = [model.classify_texts(text)[0] for text in texts]
    assert model.classify_texts(texts * 8) == alone * 8


@pytest.fixture(scope="module")
def readers(tmp_path_factory):
    """A reader for each real tokenizer. The weights play no part."""
    save_tiny_encoder(folder := tmp_path_factory.mktemp("model"), "bert", HEAD)
    checkpoint = EncoderCheckpoint.open(folder)
    return cache(lambda name: TextReader(checkpoint, locate(name, None), None))


def find(reader, text, labels, label_of):
    """The entities, if a model gives `label_of(start, end)` to the token at that place."""
    finder = EntityFinder(reader, labels)
    for window in split_text(reader, text, lambda: None):
        places = reader.tokenizer.encode(text[window.start : window.end]).offsets
        assert len(places) <= reader.limit
        given = [label_of(window.start + start, window.start + end) for start, end in places]
        finder.add(text, window, np.eye(len(labels), dtype="f")[list(map(labels.index, given))])
    return [(label, start, end) for label, _, start, end in finder.take(text).tolist()]


@pytest.mark.parametrize(
    ("tags", "expected"),
    [
        ("B-X I-X B-X O I-X", [("X", "a b"), ("X", "c"), ("X", "e")]),
        ("B-X E-X S-X I-X L-X", [("X", "a b"), ("X", "c"), ("X", "d e")]),
        ("pop-song pop-song X O B-pop-song", [("pop-song", "a b"), ("X", "c"), ("pop-song", "e")]),
    ],
)
def test_each_scheme_of_prefixes(readers, tags, expected):
    text, labels = "a b c d e", tags.split()
    found = find(readers(TOKENIZERS["gpt2"]), text, labels, lambda _, end: labels[end // 2])
    assert [(label, text[start:end]) for label, start, end in found] == expected


MARKED = [
    "He left ([London]) for l'[Italie], then [London]. [Paris]\n[Oslo]'s [New York]-bound.",
    "[Kraków], [Krako\u0301w] y [Bogota\u0301]; «[Łódź]» \N{BIRD} [Évian]!",
    "[北京]很大。我们喜欢[上海]\N{FULLWIDTH COMMA}他去了 [广州]。",
    "زرت [القاهرة]، ثم ([بيروت]) و [عمّان].",
]


def unmark(marked):
    """The text without its brackets, and the places that they enclosed."""
    found = enumerate(re.finditer(r"\[.*?\]", marked))
    spans = [(match.start() - 2 * at, match.end() - 2 * at - 2) for at, match in found]
    return marked.replace("[", "").replace("]", ""), spans


def assert_finds_the_marked(reader, marked):
    text, spans = unmark(marked)

    def label_of(start, end):
        inside = next((first for first, last in spans if start < last and end > first), None)
        return "O" if inside is None else "B-X" if start <= inside else "I-X"

    found = find(reader, text, ["O", "B-X", "I-X"], label_of)
    assert found == [("X", *span) for span in spans]


@pytest.mark.parametrize("name", TOKENIZER_SORTS)
def test_an_entity_is_found_beside_anything_and_takes_in_nothing(readers, name):
    for marked in MARKED:
        assert_finds_the_marked(readers(name), marked)
    assert_finds_the_marked(readers(name), "\N{BIRD}[Oslo]\N{BIRD}" * ("MiniLM" not in name))


@pytest.mark.parametrize("name", TOKENIZER_SORTS)
@pytest.mark.parametrize("limit", [12, 19, 64])
def test_windows_lose_and_repeat_no_entity(readers, name, limit):
    narrow = copy.copy(readers(name))
    narrow.limit = limit
    assert_finds_the_marked(narrow, " ".join(MARKED * 3))


@pytest.mark.parametrize("family", ["roberta", "xlm-roberta"])
def test_only_the_first_token_of_a_word_counts_even_if_it_is_a_space(readers, family):
    """Training by words leaves the other tokens' labels to chance."""
    reader, text = readers(TOKENIZERS[family]), "in \N{LATIN CAPITAL LETTER ETH}uxbury, \ua66e"
    found = reader.tokenizer.encode(text)
    firsts = {next(at for at, (_, end) in enumerate(found.offsets) if end >= x) for x in (3, 12)}
    labels = iter("B-X" if at in firsts else "O" for at in range(len(found)))
    assert " " in (reader.piece(found.ids[at]) for at in firsts)
    assert find(reader, text, ["O", "B-X"], lambda *_: next(labels)) == [
        ("X", 3, 10),
        ("X", 12, 13),
    ]


def test_an_unreadable_text_is_named_among_long_ones(tmp_path):
    save_tiny_encoder(tmp_path, "llama", HEAD, id2label=ENTITY_LABELS)
    model = Encoder(tmp_path, threads=1)
    with pytest.raises(InvalidRequest, match=r"`texts\[1\]`: it has no tokens"):
        model.classify_texts([LONG, "", LONG])
    first, empty, last = model.classify_texts([LONG, "", LONG], on_error="skip")
    assert "no tokens" in empty.error and first.entities == last.entities != []
