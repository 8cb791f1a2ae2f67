"""A long text is tokenized in windows, and gets the ids that the library gives the whole."""

import random

import pytest
import tokenizers
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import pre_tokenizers

from pipit_model.text.tokenizer import Tokenizer, long_texts
from pipit_model.text.tokenizer.backends import any_of
from tests.model.text.tokenizer.test_tokenizer import FRAGMENTS, library, sentencepiece_folder  # noqa: F401
from tests.support.references import spans

# Llama 3's: digits go in threes from the start of a number, and a newline looks far ahead.
_LLAMA_3 = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_UNITS = [*FRAGMENTS, "a", "the bat ", "7", "=", "\N{BIRD}", "é", "你好", "e\u0301"]


@pytest.fixture(scope="module")
def llama_3_folder(tmp_path_factory, smollm_folder):
    own, folder = library(smollm_folder), tmp_path_factory.mktemp("llama-3")
    pieces = pre_tokenizers.Split(tokenizers.Regex(_LLAMA_3), "isolated")
    own.pre_tokenizer = pre_tokenizers.Sequence(
        [pieces, pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)]
    )
    own.post_processor = tokenizers.processors.TemplateProcessing(
        "a $A b", special_tokens=[("a", 1), ("b", 2)]
    )
    own.save(str(folder / "tokenizer.json"))
    return folder


@pytest.mark.parametrize("name", ["gpt2", "llama_3", "sentencepiece"])
def test_windows_give_the_tokens_of_the_whole(request, monkeypatch, name):
    monkeypatch.setattr(long_texts, "WINDOW_CHARACTERS", 4096)
    folder = request.getfixturevalue(f"{name}_folder")
    ours, theirs, rng = Tokenizer(folder), library(folder), random.Random(0)
    theirs.no_truncation()
    for longest_run in (3, 3000, 3000):
        text = ""
        while len(text) < 50_000:
            text += rng.choice(_UNITS) * int(longest_run ** rng.random())
        expected = theirs.encode(text)
        parts = list(ours.encode_in_parts(text, True, True))
        assert len(parts) > 3
        assert [token for part in parts for token in part] == expected.ids
        assert spans(ours, text) == expected.offsets


@given(st.lists(st.text("ab|", min_size=1, max_size=4), max_size=6), st.text("ab|c"))
def test_any_of_matches_the_longest(texts, subject):
    found = any_of(texts).match(subject)
    assert (found and found[1]) == max(filter(subject.startswith, texts), key=len, default=None)
