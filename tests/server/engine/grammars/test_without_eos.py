"""Grammars on a model of characters, which has no EOS and lacks most of ASCII."""

import json
import re

import pytest
import tokenizers

from pipit_client import InvalidRequest
from pipit_server import LanguageModel
from tests.model.decoders.test_homemade_gpt import NANO, save

LETTERS = ' ,:"{}0123456789bcdefklnorstuyé'


# The stand-in for an EOS comes after the last token, where it may begin a new word of the mask.
@pytest.fixture(scope="module", params=[LETTERS, f"{LETTERS}!"])
def model(request, tmp_path_factory):
    folder, letters = tmp_path_factory.mktemp("characters"), request.param
    save(folder, NANO | {"vocab_size": len(letters)})
    ids = {letter: at for at, letter in enumerate(letters)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(ids))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Split("", "isolated")
    tokenizer.decoder = tokenizers.decoders.Fuse()
    tokenizer.save(str(folder / "tokenizer.json"))
    return LanguageModel(folder, threads=1)


def reply_to(model, **options):
    [reply] = model.generate("be", seed=0, progress=False, **options)
    return reply


def test_a_reply_ends_when_nothing_more_may_follow(model):
    reply = reply_to(model, regex="[0-9]{3} (yes|no)é", stop="é0")
    assert re.fullmatch("[0-9]{3} (yes|no)é", reply.text)
    assert (reply.finish_reason, len(reply.token_ids)) == ("stop", len(reply.text))
    schema = {"type": "object", "properties": {"ok": {"enum": [True, None]}}, "required": ["ok"]}
    assert json.loads(reply_to(model, json_schema=schema).text) in ({"ok": True}, {"ok": None})


def test_a_reply_that_may_always_go_on_runs_to_its_limit(model):
    reply = reply_to(model, regex="[0-9]+", max_tokens=20)
    assert (reply.finish_reason, len(reply.text)) == ("length", 20)


def test_a_character_that_the_model_lacks_is_blamed(model):
    with pytest.raises(InvalidRequest, match="a character for which the model has no token"):
        reply_to(model, regex="bZ")
