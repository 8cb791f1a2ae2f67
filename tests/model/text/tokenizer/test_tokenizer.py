"""Ids, offsets and text against the `tokenizers` library."""

import json
import pickle

import pytest
import tokenizers
from hypothesis import example, given, settings
from hypothesis import strategies as st
from tokenizers import decoders, models, normalizers, processors, trainers

from pipit_model.checkpoint.errors import CheckpointError
from pipit_model.text.tokenizer import TextError, Tokenizer
from pipit_model.text.tokenizer.backends import TiktokenEncoder
from tests.support.references import spans

FRAGMENTS = [
    "<|endoftext|>",
    "<|im_start|>",
    "<s>",
    " ",
    "  ",
    "\n",
    "\r\n",
    "\t",
    "'s",
    "'LL",
    "12",
]
texts = st.lists(
    st.one_of(st.text(max_size=12), st.text("abet <|>'.1\u00e9\u00a0"), st.sampled_from(FRAGMENTS))
).map("".join)


def library(folder):
    return tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))


@pytest.fixture(scope="module")
def sentencepiece_folder(tmp_path_factory):
    """Llama 2's kind: spaces as U+2581, bytes as a fallback, and BOS in front."""
    tokenizer = tokenizers.Tokenizer(models.BPE())
    tokenizer.normalizer = normalizers.Sequence(
        [normalizers.Prepend("\u2581"), normalizers.Replace(" ", "\u2581")]
    )
    trainer = trainers.BpeTrainer(vocab_size=60, special_tokens=["<s>"], show_progress=False)
    tokenizer.train_from_iterator(["the bat ate a beet", "better late at the table"], trainer)
    steps = [decoders.Replace("\u2581", " "), decoders.ByteFallback(), decoders.Fuse()]
    tokenizer.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1, 0)])
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    tokenizer.enable_truncation(3)
    definition = json.loads(tokenizer.to_str())
    vocab = definition["model"]["vocab"]
    vocab |= {f"<0x{byte:02X}>": len(vocab) + byte for byte in range(256)}
    definition["model"]["byte_fallback"] = True
    folder = tmp_path_factory.mktemp("sentencepiece")
    (folder / "tokenizer.json").write_text(json.dumps(definition))
    return folder


@pytest.fixture(scope="module", params=["gpt2", "smollm", "sentencepiece"])
def pair(request):
    folder = request.getfixturevalue(f"{request.param}_folder")
    ours, theirs, plain = Tokenizer(folder), library(folder), library(folder)
    assert isinstance(ours.encoder, TiktokenEncoder) == (request.param == "gpt2")
    theirs.no_truncation()
    plain.no_truncation()
    plain.encode_special_tokens = True
    return ours, theirs, plain


@settings(max_examples=400)
@given(text=texts)
@example(text="in 2024, 1234567")
@example(text="a \nb")
@example(text="I'M")
def test_ids_offsets_and_text(pair, text):
    ours, theirs, plain = pair
    expected = theirs.encode(text)
    assert ours.encode(text) == expected.ids
    assert spans(ours, text) == expected.offsets
    assert ours.decode(expected.ids) == theirs.decode(expected.ids, skip_special_tokens=False)
    bare = ours.encode(text, parse_special=False, add_special_tokens=False)
    assert bare == plain.encode(text, add_special_tokens=False).ids


@pytest.mark.slow
def test_every_character_is_classed_as_the_library_classes_it(gpt2_folder):
    """The two have Unicode tables of their own, which could disagree on what a letter is."""
    points = [*range(0xD800), *range(0xE000, 0x20000), *range(0x20000, 0x34000, 7)]
    text = "".join(f"{chr(point)}'s" for point in points)
    parts = [text[start : start + 3000] for start in range(0, len(text), 3000)]
    expected = [encoding.ids for encoding in library(gpt2_folder).encode_batch_fast(parts)]
    assert list(map(Tokenizer(gpt2_folder).encode, parts)) == expected


@pytest.fixture(scope="module")
def gpt2_pair(gpt2_folder):
    return Tokenizer(gpt2_folder), library(gpt2_folder)


@given(ids=st.lists(st.one_of(st.integers(90, 260), st.integers(0, 50256))))
def test_incremental_decoding_of_any_ids(gpt2_pair, ids):
    ours, theirs = gpt2_pair
    decoder = ours.incremental()
    text = "".join(map(decoder.push, ids)) + decoder.flush()
    assert text == ours.decode(ids) == theirs.decode(ids, skip_special_tokens=False)


@pytest.mark.parametrize("normalized", [False, True])
@pytest.mark.parametrize("kind", ["gpt2", "sentencepiece"])
def test_every_added_token_decodes_as_in_the_library(request, tmp_path, kind, normalized):
    theirs = library(request.getfixturevalue(f"{kind}_folder"))
    theirs.no_truncation()
    words = ["\u2581" * 4, "\u2581\u2581if", "\u0120pipit", "a \u0120b", "\u00e9 x", "\n\n", "zq"]
    theirs.add_tokens([tokenizers.AddedToken(word, normalized=normalized) for word in words])
    theirs.add_special_tokens([tokenizers.AddedToken("<end\u2581of>", normalized=normalized)])
    theirs.save(str(tmp_path / "tokenizer.json"))
    ours, first = Tokenizer(tmp_path), theirs.token_to_id("a")
    for token in theirs.get_added_tokens_decoder():
        expected = theirs.decode([first, token], skip_special_tokens=False)
        assert ours.decode([first, token]) == expected
        assert ours.piece(token) == ours.incremental().push(token) == expected[1:]
    text = "a " + "t ".join(words)
    assert (ours.encode(text), spans(ours, text)) == (
        theirs.encode(text).ids,
        theirs.encode(text).offsets,
    )


def test_an_added_word_that_the_library_garbles_comes_back_whole(gpt2_folder, tmp_path):
    theirs = library(gpt2_folder)
    theirs.add_tokens(["caf\u00e9"])
    theirs.save(str(tmp_path / "tokenizer.json"))
    assert Tokenizer(tmp_path).decode([50257]) == "caf\u00e9"


def test_added_tokens_in_the_old_layout(gpt2_folder, tmp_path):
    theirs = library(gpt2_folder)
    theirs.model.save(str(tmp_path))
    theirs.add_tokens(["pipit bird", "pipit"])
    theirs.add_special_tokens(["<pad>"])
    added = {text: theirs.token_to_id(text) for text in ("pipit bird", "pipit", "<pad>")}
    (tmp_path / "added_tokens.json").write_text(json.dumps(added))
    (tmp_path / "special_tokens_map.json").write_text('{"pad_token": {"content": "<pad>"}}')
    text = "A pipit bird, pipits <pad><|endoftext|>"
    ours = Tokenizer(tmp_path)
    assert (type(ours.encoder), ours.special_ids) == (TiktokenEncoder, {50256, 50259})
    assert ours.encode(text) == theirs.encode(text).ids
    assert ours.decode(ours.encode(text)) == text


def test_merges_may_have_blank_lines_but_must_not_be_empty(gpt2_folder, tmp_path):
    library(gpt2_folder).model.save(str(tmp_path))
    merges = tmp_path / "merges.txt"
    merges.write_bytes(merges.read_bytes() + b"  \r\n")
    assert Tokenizer(tmp_path).encode("Hello world") == [15496, 995]
    merges.write_bytes(b"")
    with pytest.raises(CheckpointError, match="no merges"):
        Tokenizer(tmp_path)


def test_a_pickled_copy_gives_the_same_ids(pair):
    ours, theirs, _ = pair
    text = "the bat ate 12 caf\u00e9s"
    assert pickle.loads(pickle.dumps(ours)).encode(text) == theirs.encode(text).ids


def test_text_that_tiktoken_cannot_split(gpt2_pair):
    with pytest.raises(TextError, match="whitespace"):
        gpt2_pair[0].encode(" " * 1_000_000 + "a")


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ('{"model": ', "not valid JSON"),
        ("{}", "lacks 'model'"),
        ('{"model": {"vocab": {"a": 0}}, "decoder": {"type": "WordPiece"}}', "WordPiece"),
    ],
)
def test_a_damaged_tokenizer_is_named(tmp_path, content, cause):
    (tmp_path / "tokenizer.json").write_text(content)
    with pytest.raises(CheckpointError, match=f"tokenizer.json.*{cause}"):
        Tokenizer(tmp_path)
