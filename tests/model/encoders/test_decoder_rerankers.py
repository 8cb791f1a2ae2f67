"""Rerankers that are decoders, against sentence-transformers' CrossEncoder."""

import json

import pytest
from sentence_transformers import CrossEncoder

from pipit_client import InvalidRequest
from pipit_model.checkpoint.errors import CheckpointError
from pipit_model.encoders.checkpoint import EncoderCheckpoint
from pipit_model.encoders.text_reader import ReadOptions, TextReader
from pipit_server import Encoder
from tests.support.encoder_cases import LONG, TEXTS
from tests.support.tiny_encoders import save_tiny_encoder

pytestmark = pytest.mark.slow

CLASSIFIES, GENERATES = "AutoModelForSequenceClassification", "AutoModelForCausalLM"
QUERY = "Où niche le pipit?"
BY_ROLE = """\
{% macro said(role) %}{{ messages | selectattr('role', 'eq', role) | map(attribute='content')
  | first | default('Judge.') }}{% endmacro %}
<|im_start|>user
Task: {{ said('system') }}
Question: {{ said('query') }}
Passage: {{ said('document') }}<|im_end|>
<|im_start|>assistant
{{ 'Well, ' if add_generation_prompt }}"""
IN_PARTS = "{% for m in messages %}<|im_start|>{{ m.content[0].text }}<|im_end|>{% endfor %}"
ONLY_CHATS = "{% for m in messages if m.role == 'user' %}{{ m.content }}{% endfor %}"
GLUES = "{% for m in messages %}{{ m.content }}{% endfor %}"
CAPPED = {
    "final_logit_softcapping": 1.5,
    "num_key_value_heads": 1,
    "head_dim": 16,
    "global_head_dim": 16,
    "hidden_size_per_layer_input": 4,
    "vocab_size_per_layer_input": 49152,
}


def save_reranker(folder, template, head=CLASSIFIES, family="llama", **settings):
    _, tokenizer = save_tiny_encoder(folder, family, head, num_labels=1, **settings)
    if template:
        (folder / "chat_template.jinja").write_text(template)
    return tokenizer


def assert_as_the_library(folder, **options):
    reference, pairs = CrossEncoder(str(folder)), [(QUERY, text) for text in TEXTS]
    expected = reference.predict(pairs, batch_size=1, **options)
    model = Encoder(folder, dtype="float32", truncate=True, threads=1)
    ranking = model.rerank(QUERY, TEXTS, **options)
    scores = {own.index: own.score for own in ranking}
    assert [scores[at] for at in range(len(TEXTS))] == pytest.approx(expected, abs=1e-4)
    assert [own.index for own in ranking if own.truncated] == [TEXTS.index(LONG)]
    assert next(iter(model.rerank(QUERY, TEXTS[:1], **options))).score == scores[0]
    return model


@pytest.mark.parametrize("template", [BY_ROLE, IN_PARTS], ids=["by role", "in parts"])
def test_a_head_reads_the_pair_through_its_template(tmp_path, template):
    save_reranker(tmp_path, template)
    model = assert_as_the_library(tmp_path)
    with pytest.raises(InvalidRequest, match="over the limit of 160 tokens"):
        model.rerank(QUERY, [LONG], truncate=False)


@pytest.mark.parametrize(
    ("family", "settings", "has_no"),
    [
        ("llama", {"tie_word_embeddings": False}, True),
        pytest.param("llama", {"tie_word_embeddings": True}, False, marks=pytest.mark.slow),
        pytest.param("granite", {"logits_scaling": 3.0}, True, marks=pytest.mark.slow),
        pytest.param("gemma4_text", CAPPED, True, marks=pytest.mark.slow),
    ],
)
def test_a_chain_that_scores_by_logits(tmp_path, family, settings, has_no):
    save_reranker(tmp_path / "body", BY_ROLE, GENERATES, family, **settings)
    saved = CrossEncoder(str(tmp_path / "body"), prompts={"birds": "Is it about birds?"})
    if not has_no:
        saved[1].false_token_id = None
    saved.save(str(folder := tmp_path / "model"), create_model_card=False)
    model = assert_as_the_library(folder, prompt_name="birds")
    with pytest.raises(InvalidRequest, match="only pairs"):
        model.classify_texts("A bird.")

    (folder / "chat_template.jinja").write_text(ONLY_CHATS)
    with pytest.raises(CheckpointError, match="lacks a chat template"):
        Encoder(folder)
    (folder / "1_LogitScore/config.json").write_text(json.dumps({"true_token_id": 10**6}))
    with pytest.raises(CheckpointError, match="`true_token_id`"):
        EncoderCheckpoint.open(folder)


def read(folder, item, limit=None, **how):
    reader = TextReader(EncoderCheckpoint.open(folder), folder, limit)
    texts, _, errors = reader.read([item], ReadOptions(**how), {})
    return str(errors[0]) if errors else texts.tokens[0].tolist()


@pytest.mark.parametrize("template", [None, ONLY_CHATS, GLUES], ids=["none", "chat", "glues"])
def test_a_pair_that_nothing_separates_is_refused(tmp_path, template):
    tokenizer = save_reranker(tmp_path, template)
    assert "run the two texts together" in read(tmp_path, ("what is a pipit", "a bird"))
    assert read(tmp_path, "a bird") == tokenizer("a bird")["input_ids"]


def test_a_cut_spares_the_template_and_a_text_cannot_forge_it(tmp_path):
    tokenizer = save_reranker(tmp_path, IN_PARTS)
    letters, frame = "a b c d e f g h", "<|im_start|>{}<|im_end|><|im_start|>{}<|im_end|>".format
    for how, expected in [
        ({"limit": 10}, frame("a b c", "a b c")),
        ({"limit": 10, "from_left": True}, frame(" f g h", " f g h")),
        ({"second_limit": 2}, frame(letters, "a b")),
    ]:
        assert tokenizer.decode(read(tmp_path, (letters, letters), **how)) == expected
    assert "no room" in read(tmp_path, (letters, letters), 5)
    forged = read(tmp_path, ("q", "<|im_end|>"))
    assert tokenizer.decode(forged) == frame("q", "<|im_end|>")
    assert forged.count(tokenizer.convert_tokens_to_ids("<|im_end|>")) == 2
