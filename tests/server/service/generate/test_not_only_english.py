"""Replies whose characters span tokens, on real tokenizers and every transport."""

import pytest
import tokenizers
import torch

from pipit_model.checkpoint.source import locate
from tests.support.servers import TRANSPORTS, serving
from tests.support.tiny_models import tiny_model

SOURCES = {"byte-level": "openai-community/gpt2", "unigram": "FacebookAI/xlm-roberta-base"}
REPLY = "Kraków Bogota\u0301 北京是首都。 مرحبا \N{WOMAN}\N{BIRD} fin"
POSITIONS = 64


def save_reciter(folder, tokenizer, ids):
    """After a prompt of one token, its position alone chooses each of `ids` in turn."""
    sizes = {"n_embd": POSITIONS, "n_head": 1, "n_layer": 1, "n_positions": POSITIONS}
    model = tiny_model(vocab_size=tokenizer.get_vocab_size(), tie_word_embeddings=False, **sizes)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.zero_()
        model.transformer.ln_f.weight += 1
        model.transformer.wpe.weight += torch.eye(POSITIONS)
        model.lm_head.weight[ids, range(len(ids))] = 20
    model.half().save_pretrained(folder)
    tokenizer.save(str(folder / "tokenizer.json"))


@pytest.fixture(
    scope="module", params=["byte-level", pytest.param("unigram", marks=pytest.mark.slow)]
)
def reciter(request, tmp_path_factory):
    """A server, its tokenizer as the library reads it, and the ids of its reply."""
    path = locate(SOURCES[request.param], None) / "tokenizer.json"
    tokenizer = tokenizers.Tokenizer.from_file(str(path))
    ids = tokenizer.encode(REPLY, add_special_tokens=False).ids
    save_reciter(folder := tmp_path_factory.mktemp("reciter"), tokenizer, ids)
    with serving(folder, "--threads", 1, "--no-weight-cache") as server:
        yield server, tokenizer, ids


def continuation(tokenizer, ids):
    """What the ids add to the text of a token before them."""
    return tokenizer.decode([10, *ids]).removeprefix(tokenizer.decode([10]))


@pytest.mark.parametrize("transport", TRANSPORTS)
def test_a_reply_is_the_librarys_wherever_it_ends(reciter, transport):
    server, tokenizer, ids = reciter
    for count in range(1, len(ids) + 1):
        reply = server.generate(transport, prompt=[10], max_tokens=count, temperature=0)
        assert reply["text"] == continuation(tokenizer, ids[:count])


@pytest.mark.parametrize("transport", TRANSPORTS)
def test_any_character_can_begin_a_stop_string(reciter, transport):
    server, tokenizer, ids = reciter
    whole = continuation(tokenizer, ids)
    fields = {"prompt": [10], "max_tokens": len(ids), "temperature": 0}
    for stop in (whole[at : at + 2] for at in range(len(whole))):
        reply = server.generate(transport, **fields, stop=[stop])
        assert reply["text"] == whole[: whole.index(stop)]
    # These share their first bytes with characters of the reply.
    assert server.generate(transport, **fields, stop=["匘", "\N{PENGUIN}"])["text"] == whole


def test_ids_places_and_text_are_the_librarys(reciter):
    server, tokenizer, _ = reciter
    wanted, found = (
        tokenizer.encode(REPLY),
        server.post("/tokenize", {"prompt": REPLY, "pieces": True}),
    )
    assert found["tokens"] == wanted.ids
    assert [(piece["start"], piece["end"]) for piece in found["pieces"]] == wanted.offsets
    decoded = tokenizer.decode(wanted.ids, skip_special_tokens=False)
    assert server.post("/detokenize", {"tokens": wanted.ids})["prompt"] == decoded
