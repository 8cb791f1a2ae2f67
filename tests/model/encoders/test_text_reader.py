"""Tokens, types and cuts, against transformers' tokenizers."""

import shutil

import pytest
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st

from pipit_model.checkpoint.source import locate
from pipit_model.encoders.checkpoint import EncoderCheckpoint
from pipit_model.encoders.text_reader import ReadOptions, TextReader
from pipit_server import Encoder
from tests.support.encoder_cases import LONG, TEXTS
from tests.support.tiny_encoders import TOKENIZERS, save_tiny_encoder

pytestmark = pytest.mark.slow

LIMIT = 20
WORDS = st.integers(0, 30).map(lambda count: " ".join(map(str, range(count))))


@pytest.fixture(scope="module", params=["bert", "distilbert", "roberta", "xlm-roberta", "mpnet"])
def both(request, tmp_path_factory):
    """Ours reads the files as their publisher left them."""
    save_tiny_encoder(folder := tmp_path_factory.mktemp("model"), request.param)
    published = locate(TOKENIZERS[request.param], None)
    reader = TextReader(EncoderCheckpoint.open(folder), published, LIMIT)
    reference = transformers.AutoTokenizer.from_pretrained(TOKENIZERS[request.param])
    return reader, reference, request.param == "bert"  # the other models have no types


def assert_same(both, items, from_left):
    reader, reference, is_bert = both
    reference.truncation_side = "left" if from_left else "right"
    texts, cut, _ = reader.read(items, ReadOptions(from_left=from_left), {})
    for at, item in enumerate(items):
        wanted = reference([item], truncation=True, max_length=LIMIT)
        [ids], [types] = wanted["input_ids"], wanted["token_type_ids"] if is_bert else [None]
        assert texts[at : at + 1].tokens.tolist() == [ids, types or [0] * len(ids)]
        assert (at in cut) == (len(reference([item], verbose=False)["input_ids"][0]) > LIMIT)


@settings(max_examples=40)
@given(st.lists(st.text(max_size=30) | WORDS | st.tuples(WORDS, WORDS), min_size=1), st.booleans())
def test_texts_and_pairs(both, items, from_left):
    assert_same(both, items, from_left)


def test_a_text_of_which_only_the_beginning_is_tokenized(both):
    sparse = "extraordinarily " * 19 + LONG  # whose beginning has too few tokens
    texts = [LONG[first : first + 900] for first in range(0, 900, 7)]
    assert_same(both, [*texts, sparse, "a" * 900, " " * 900 + LONG, TEXTS[3] * 30], False)


@pytest.mark.parametrize("from_left", [False, True])
def test_texts_of_many_windows(both, from_left):
    huge = LONG * (40_000 // len(LONG) + 1)
    assert_same(both, [*TEXTS, huge, (huge, LONG[:150]), (LONG[:150], huge)], from_left)


def test_a_vocabulary_as_an_editor_saves_it(tmp_path):
    save_tiny_encoder(tmp_path / "model", "distilbert")
    model, published = (
        EncoderCheckpoint.open(tmp_path / "model"),
        locate(TOKENIZERS["distilbert"], None),
    )
    edited = shutil.copytree(
        published, tmp_path / "edited", ignore=lambda *_: ["model.safetensors"]
    )
    lines = (published / "vocab.txt").read_bytes().replace(b"\n", b"\r\n")
    (edited / "vocab.txt").write_bytes(b"\xef\xbb\xbf" + lines.rstrip())
    clean, found = (
        TextReader(model, folder, None).read([*TEXTS, "[PAD]"], ReadOptions(), {})[0]
        for folder in (published, edited)
    )
    assert found.tokens.tolist() == clean.tokens.tolist()


def test_robertas_older_files(tmp_path):
    _, reference = save_tiny_encoder(tmp_path, "roberta")
    reference.backend_tokenizer.model.save(str(tmp_path))
    (tmp_path / "tokenizer.json").unlink()
    (tmp_path / "tokenizer_config.json").unlink()
    reader = TextReader(EncoderCheckpoint.open(tmp_path), tmp_path, LIMIT)
    assert_same((reader, reference, False), [TEXTS[0], LONG, TEXTS[3], ("a</s>", "b")], False)


@pytest.mark.parametrize("family", ["distilbert", "roberta", "xlm-roberta", "mpnet"])
def test_ids_places_and_texts_are_the_librarys(tmp_path, family):
    _, reference = save_tiny_encoder(tmp_path, family)
    model = Encoder(tmp_path, threads=1)
    for text in [*TEXTS, LONG * (40_000 // len(LONG) + 1)]:
        for special in (True, False):
            wanted = reference(text, add_special_tokens=special, return_offsets_mapping=True)
            found = model.tokenize(text, pieces=True, add_special_tokens=special)
            assert found.tokens == wanted["input_ids"]
            assert [(piece.start, piece.end) for piece in found.pieces] == wanted["offset_mapping"]
        decoded = reference.backend_tokenizer.decode(found.tokens, skip_special_tokens=False)
        assert model.detokenize(found.tokens) == decoded
    pieces = model.tokenize("a pipit", pieces=True, add_special_tokens=False).pieces
    spelt = "".join(piece.text for piece in pieces)
    assert spelt.strip() == ("a pipit" if "roberta" in family else "apip##it")
