"""Text that a grammar forces comes in the tokens that `tokenizers` gives it."""

import json
import random

import jsonschema
import numpy as np
import pytest
import tokenizers
from hypothesis import given, settings
from hypothesis import strategies as st

from pipit_model.text.tokenizer import Tokenizer
from pipit_server.engine.grammars.matchers import Matchers, index_vocabulary
from pipit_server.engine.grammars.protocol import CallGrammar

WORD = {"type": "string", "maxLength": 8}


def record(**properties):
    return {"type": "object", "properties": properties, "required": list(properties)}


class Vocabulary:
    def __init__(self, folder, eos):
        self.reference = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
        self.tokenizer, self.eos = Tokenizer(folder), self.reference.token_to_id(eos)
        self.index = index_vocabulary(self.tokenizer, [self.eos])

    def matchers(self, kind, grammar):
        return Matchers(self.index, kind, grammar if kind == "regex" else json.dumps(grammar))

    def spell(self, ids):
        return b"".join(self.tokenizer.spellings[token] for token in ids)

    def replies(self, matchers, start=()):
        """Every list of tokens that a finite grammar allows."""
        for token in allowed(matchers, start):
            yield from [start] if token == self.eos else self.replies(matchers, (*start, token))


def allowed(matchers, ids):
    """From the start, as after a crash."""
    return tokens_in(matchers.look_ahead(object(), ids, most=0).masks[0])


def tokens_in(mask):
    return np.flatnonzero(np.unpackbits(np.frombuffer(mask, np.uint8), bitorder="little")).tolist()


def save_sentence_piece(folder):
    """As Llama 2's and Mistral's, it puts a space before a text. It also composes accents."""
    built = tokenizers.Tokenizer(tokenizers.models.BPE(byte_fallback=True))
    built.normalizer = tokenizers.normalizers.NFC()
    built.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(prepend_scheme="first")
    steps = tokenizers.decoders
    built.decoder = steps.Sequence([steps.ByteFallback(), steps.Fuse(), steps.Metaspace()])
    reserved = ["</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    trainer = tokenizers.trainers.BpeTrainer(special_tokens=reserved, show_progress=False)
    built.train_from_iterator(['{"score": "é", "note": null, "ok": true, "no": false}'], trainer)
    definition = json.loads(built.to_str())
    del definition["added_tokens"][1:]
    (folder / "tokenizer.json").write_text(json.dumps(definition))


@pytest.fixture(scope="module")
def smol(smollm_folder):
    return Vocabulary(smollm_folder, "<|im_end|>")


@pytest.fixture(scope="module", params=["smol", "gpt2", "sentence-piece"])
def vocabulary(request, smol, gpt2_folder, tmp_path_factory):
    if request.param == "sentence-piece":
        save_sentence_piece(folder := tmp_path_factory.mktemp("sentence-piece"))
        return Vocabulary(folder, "</s>")
    return smol if request.param == "smol" else Vocabulary(gpt2_folder, "<|endoftext|>")


@pytest.mark.parametrize(
    ("value", "usual", "unusual"),
    [
        ({"type": "string"}, [' "', ' "$'], [" "]),
        ({"type": ["string", "null"]}, [' "', " null"], [" ", " n", " nu"]),
        ({"type": "boolean"}, [" true", " false"], [" ", " t", " f"]),
        ({"type": "array", "items": WORD}, [' ["'], [" ", " ["]),
        ({"type": ["string", "integer"]}, [' "', " "], []),  # its digits follow a bare space
    ],
)
def test_what_may_begin_a_value(smol, value, usual, unusual):
    matchers = smol.matchers("json_schema", record(score=value))
    ids = allowed(matchers, smol.reference.encode('{"score":').ids)
    texts = {smol.reference.decode([token]) for token in ids}
    assert texts >= set(usual)
    assert not texts & set(unusual)


@pytest.mark.parametrize(
    ("kind", "grammar", "texts"),
    [
        ("allowed_texts", ["negative", "neutral", "positive"], ["negative", "neutral", "positive"]),
        ("allowed_texts", ["très", "für"], ["très", "für"]),
        ("regex", "The answer is (yes|no)", ["The answer is yes", "The answer is no"]),
        ("regex", r'\{"ok": (true|false)\}', ['{"ok": true}', '{"ok": false}']),
    ],
)
def test_choices_have_only_their_usual_tokens(smol, kind, grammar, texts):
    replies = set(smol.replies(smol.matchers(kind, grammar)))
    assert replies == {tuple(smol.reference.encode(text).ids) for text in texts}


def test_punctuation_stays_with_its_word_where_the_tokenizer_joins_them(tmp_path):
    """As in Qwen's `<parameter=line>`."""
    steps, built = tokenizers.pre_tokenizers, tokenizers.Tokenizer(tokenizers.models.BPE())
    words = steps.Split(tokenizers.Regex(r"[^\p{L}]?\p{L}+|[^\p{L}]+"), "isolated")
    built.pre_tokenizer = steps.Sequence([words, steps.ByteLevel(False, use_regex=False)])
    built.decoder = tokenizers.decoders.ByteLevel()
    options = {"special_tokens": ["</s>"], "initial_alphabet": steps.ByteLevel.alphabet()}
    built.train_from_iterator(["key=line=note"], tokenizers.trainers.BpeTrainer(**options))
    built.save(str(tmp_path / "tokenizer.json"))
    vocabulary, texts = Vocabulary(tmp_path, "</s>"), ["key=line", "key=note"]
    replies = set(vocabulary.replies(vocabulary.matchers("allowed_texts", texts)))
    assert replies >= {tuple(built.encode(text).ids) for text in texts}


def test_a_word_that_the_model_makes_up_keeps_its_tokens(smol):
    matchers, ids = (
        smol.matchers("regex", "Code [a-f]{6}"),
        smol.reference.encode("Code abcdef").ids,
    )
    assert all(token in allowed(matchers, ids[:at]) for at, token in enumerate(ids))


PIECES = ["or", "der", "Id", "s", "n", "no", "te", " ", '"', ",", "1", "é", "e\u0301", "\U0001f426"]


@settings(max_examples=40)
@given(st.sets(st.lists(st.sampled_from(PIECES), min_size=1, max_size=4).map("".join), min_size=1))
def test_every_text_stays_within_reach(vocabulary, texts):
    replies = vocabulary.replies(vocabulary.matchers("allowed_texts", sorted(texts)))
    assert {vocabulary.spell(ids).decode() for ids in replies} == texts


def test_a_name_that_begins_another_can_be_followed_by_a_special_token(smol):
    marker = smol.reference.token_to_id("<|im_start|>")
    schemas = dict.fromkeys(("get", "gets"), record())
    matchers = smol.matchers("tools", CallGrammar(schemas, [], [marker], [], None, [], None))
    texts = {smol.spell(ids) for ids in smol.replies(matchers)}
    assert texts == {b"get<|im_start|>{}", b"gets<|im_start|>{}"}


def test_a_walk_fits_its_schema_and_each_mask_is_that_of_a_replay(vocabulary):
    tags = {"type": "array", "items": {"enum": ["note", "notes", "no"]}, "maxItems": 3}
    schema = record(score=WORD, ok={"type": ["boolean", "null"]}, inner=record(tags=tags))
    matchers, rng = vocabulary.matchers("json_schema", schema), random.Random(0)
    for walk in range(4):
        ids = []
        while vocabulary.eos not in ids:
            choices = tokens_in(matchers.look_ahead(walk, ids, most=0).masks[0])
            assert choices == allowed(matchers, ids)
            ids.append(rng.choice(choices))
        jsonschema.validate(json.loads(vocabulary.spell(ids[:-1])), schema)


def test_looking_ahead_gives_a_replays_masks_whichever_way_the_reply_goes(vocabulary):
    tags = {"type": "array", "items": {"enum": ["a note", "a notebook"]}, "maxItems": 2}
    schema = record(the_score=WORD, day={"type": "string", "format": "date"}, inner=record(t=tags))
    matchers, rng = vocabulary.matchers("json_schema", schema), random.Random(0)
    for walk in range(4):
        ids, questions = [], 0
        while vocabulary.eos not in ids:
            forced, masks = matchers.look_ahead(walk, ids, most=3 + 9 * walk)
            questions += 1
            for foreseen, mask in zip([*forced, None], masks, strict=True):
                assert tokens_in(mask) == allowed(matchers, ids)
                ids.append(rng.choice(tokens_in(mask)))
                if ids[-1] != foreseen:
                    break
        assert questions < len(ids) - 5


@pytest.mark.parametrize("is_ascii", [False, True])
def test_a_valid_reply_keeps_its_tokens_and_its_keys_are_guessed(smol, is_ascii):
    schema = record(
        city_of_birth={"enum": ["Bogotá", "Kraków"]},
        größe={"type": "number", "maximum": 1},
        mood=WORD | {"pattern": "^[^a]+$"},
        day_of_birth={"type": "boolean"},
    )
    value = dict(zip(schema["properties"], ["Bogotá", 3e-05, "é\U0001f426", True], strict=True))
    ids = smol.reference.encode(json.dumps(value, ensure_ascii=is_ascii)).ids
    matchers, guessed = smol.matchers("json_schema", schema), []
    for at, token in enumerate([*ids, smol.eos]):
        forced, masks = matchers.look_ahead(0, ids[:at], most=32)
        assert token in tokens_in(masks[0]), smol.spell(ids[:at])
        guessed.append(smol.spell(forced))
    assert guessed[0].startswith(b'{"city_of_birth":')
    assert any(text.startswith(b' "day_of_birth":') for text in guessed)
