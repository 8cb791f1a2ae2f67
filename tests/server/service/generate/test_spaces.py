"""SentencePiece's spaces, in every form that a reply takes, against the `tokenizers` library."""

import json

import pytest
import tokenizers
from tokenizers import decoders, models, normalizers

from pipit_server import LanguageModel
from tests.support.tiny_models import tiny_model

SPACE = "\u2581"
INDENT = SPACE * 4
ASK = [{"role": "user", "content": "a"}]


def save(folder, *, adds_space):
    """Gemma lists runs of spaces as added tokens. Llama 2 and Phi-3 put a space before a text."""
    pieces = ["<eos>", SPACE, "a", f"{SPACE}a", *(f"<0x{byte:02X}>" for byte in range(256))]
    vocab = {piece: token for token, piece in enumerate(pieces)}
    library = tokenizers.Tokenizer(models.BPE(vocab, [(SPACE, "a")], byte_fallback=True))
    before = [normalizers.Prepend(SPACE)] * adds_space
    library.normalizer = normalizers.Sequence([*before, normalizers.Replace(" ", SPACE)])
    steps = [decoders.Replace(SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    library.decoder = decoders.Sequence(steps + [decoders.Strip(" ", 1, 0)] * adds_space)
    library.add_special_tokens(["<eos>"])
    library.add_tokens([tokenizers.AddedToken(INDENT, normalized=False)])
    tiny_model(vocab_size=library.get_vocab_size()).save_pretrained(folder)
    library.save(str(folder / "tokenizer.json"))
    template = {"chat_template": "{{ messages[0].content }}"}
    (folder / "tokenizer_config.json").write_text(json.dumps(template))
    return library


def test_an_added_run_of_spaces_is_spaces_in_text_logprobs_and_grammars(tmp_path):
    indent = save(tmp_path, adds_space=False).token_to_id(INDENT)
    model, biased = LanguageModel(tmp_path), {"logit_bias": {indent: 100}, "progress": False}
    [free] = model.generate(["a"], max_tokens=2, logprobs=0, **biased)
    assert free.text == model.detokenize(free.token_ids) == " " * 8
    assert [entry.text for entry in free.logprobs] == ["    "] * 2
    [held] = model.generate(["a"], regex=" {1,4}a", **biased)
    assert (held.token_ids[0], held.text) == (indent, "    a")


@pytest.mark.parametrize("adds_space", [False, True])
def test_a_chats_reply_begins_as_the_library_decodes_it(tmp_path, adds_space):
    library, model = save(tmp_path, adds_space=adds_space), LanguageModel(tmp_path)
    options = {"logit_bias": {3: 100}, "max_tokens": 2, "progress": False}
    assert model.generate([ASK], **options)[0].text == library.decode([3, 3])
    assert model.generate(["a"], **options)[0].text == " a a"
    assert model.generate([ASK], regex=" a a", **options)[0].text == " a a"
