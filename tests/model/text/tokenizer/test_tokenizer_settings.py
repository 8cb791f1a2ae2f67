"""The files beside a tokenizer's vocabulary, against transformers' reading of the same folder."""

import json

import pytest
import tokenizers
import transformers

from pipit_model.checkpoint.errors import CheckpointError
from pipit_model.text.chat import ChatTemplate
from pipit_model.text.tokenizer import Tokenizer
from tests.support.producers import tiny_tokenizer, trained_bpe
from tests.support.references import encode_chat

TEXTS = [
    "the pipit's song, at 12345 or 123.\n\n I'M the (pipit) cafe\u0301",
    " the<|endoftext|>pipit <pad> <sep>the <a> <b>  song<img>",
    "",
]
NAMES = ("bos", "eos", "unk", "sep", "pad", "cls", "mask", "image")
TEMPLATE = "{{ messages[0].content }}" + "".join(f"|{{{{ {name}_token }}}}" for name in NAMES)
CHAT = [{"role": "user", "content": "a pipit"}]
END = {"0": {"content": "<|endoftext|>", "special": True}}

SETTINGS = {
    "none": {},
    "bos": {"add_bos_token": True},
    "own bos and eos": {"add_bos_token": True, "add_eos_token": True, "bos_token": "<a>"},
    "no bos to add": {"add_bos_token": True, "bos_token": None},
    "prefix space": {"add_prefix_space": True},
    "prefix space in a plain class": {"add_prefix_space": True, "tokenizer_class": None},
    "named": {"pad_token": "<pad>", "sep_token": "<sep>", "mask_token": "the", "cls_token": "<a>"},
    "named freely": {"image_token": "<img>", "additional_special_tokens": ["<b>", "<a>"]},
    "named in a table": {"extra_special_tokens": {"image_token": "<img>"}},
    "listed": {"extra_special_tokens": ["<b>", "<a>"], "pad_token": "<pad>"},
    "numbered": {
        "pad_token": "<pad>",
        "added_tokens_decoder": END
        | {
            "301": {"content": "<b>", "lstrip": True, "rstrip": True, "special": False},
            "300": {"content": "<a>", "special": True},
        },
    },
}


def write(folder, files):
    for name, values in files.items():
        (folder / name).write_text(json.dumps(values))


def save(folder, layout, family="gpt2"):
    write(folder, {"config.json": {"model_type": family}})
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    if layout == "vocab.json":
        trained_bpe().save_model(str(folder))
    else:
        kind = transformers.GPT2Tokenizer if family == "gpt2" else transformers.Qwen2Tokenizer
        tiny_tokenizer(kind).backend_tokenizer.save(str(folder / "tokenizer.json"))


def assert_reads_as_transformers(folder):
    ours, theirs = Tokenizer(folder), transformers.AutoTokenizer.from_pretrained(folder)
    for text in TEXTS:
        assert ours.encode(text) == theirs.encode(text)
        bare = theirs.encode(text, add_special_tokens=False)
        assert ours.encode(text, add_special_tokens=False) == bare
        assert ours.decode(bare) == theirs.decode(bare)
    assert (
        encode_chat(ChatTemplate.find(ours), CHAT) == theirs.apply_chat_template(CHAT)["input_ids"]
    )
    assert ours.special_ids == {n for n, t in theirs.added_tokens_decoder.items() if t.special}


@pytest.mark.parametrize("case", SETTINGS)
@pytest.mark.parametrize("family", ["gpt2", "qwen2"])
@pytest.mark.parametrize("layout", ["vocab.json", "tokenizer.json"])
def test_tokenizer_config(tmp_path, layout, family, case):
    save(tmp_path, layout, family)
    write(tmp_path, {"tokenizer_config.json": SETTINGS[case]})
    assert_reads_as_transformers(tmp_path)


@pytest.mark.parametrize("newer", [{}, {"added_tokens_decoder": END}], ids=str)
@pytest.mark.parametrize("layout", ["vocab.json", "tokenizer.json"])
def test_the_older_files_count_unless_the_config_replaces_them(tmp_path, layout, newer):
    save(tmp_path, layout)
    files = {
        "tokenizer_config.json": {"sep_token": "<|endoftext|>"} | newer,
        "special_tokens_map.json": {"sep_token": {"content": "<sep>"}},
        "added_tokens.json": {"<sep>": 301, "<a>": 300},
    }
    write(tmp_path, files)
    assert_reads_as_transformers(tmp_path)


def test_the_class_may_be_named_without_a_model(tmp_path):
    """As in an adapter's folder."""
    save(tmp_path, "vocab.json", "qwen3")
    expected = transformers.AutoTokenizer.from_pretrained(tmp_path).encode(TEXTS[0])
    (tmp_path / "config.json").unlink()
    assert Tokenizer(tmp_path).encode(TEXTS[0]) != expected
    write(tmp_path, {"tokenizer_config.json": {"tokenizer_class": "Qwen2TokenizerFast"}})
    assert Tokenizer(tmp_path).encode(TEXTS[0]) == expected


@pytest.mark.parametrize("saved_with", [True, False])
@pytest.mark.parametrize("change", [{}, {"legacy": True}], ids=str)
def test_llamas_prefix_space(tmp_path, saved_with, change):
    trained = tokenizers.SentencePieceBPETokenizer()
    trained.train_from_iterator(TEXTS[:1], 60, 1, ["<unk>", "<s>", "</s>"], show_progress=False)
    model = json.loads(trained.to_str())["model"]
    vocab = model["vocab"] | {f"<0x{n:02X}>": len(model["vocab"]) + n for n in range(256)}
    transformers.LlamaTokenizer(
        vocab, list(map(tuple, model["merges"])), add_prefix_space=saved_with
    ).save_pretrained(tmp_path)
    (tmp_path / "chat_template.jinja").write_text(TEMPLATE)
    config = json.loads((tmp_path / "tokenizer_config.json").read_text()) | change
    write(tmp_path, {"tokenizer_config.json": config | {"add_prefix_space": not saved_with}})
    assert_reads_as_transformers(tmp_path)


@pytest.mark.parametrize(
    ("file", "values", "cause"),
    [
        ("vocab.json", {"a": "1"}, "the id of 'a' is '1'; it must be an integer"),
        ("vocab.json", {"a": 1.5}, "the id of 'a' is 1.5"),
        ("vocab.json", {"a": True}, "the id of 'a' is True"),
        ("added_tokens.json", {"<a>": -1}, "the id of '<a>' is -1"),
        ("added_tokens.json", {"<a>": 305}, "'<a>' the id 305, but the vocabulary implies 300"),
        ("tokenizer_config.json", {"tokenizer_class": "RobertaTokenizer"}, "`tokenizer_class`"),
        ("tokenizer_config.json", {"split_special_tokens": True}, "`split_special_tokens`"),
        ("tokenizer_config.json", {"add_bos_token": "yes"}, "`add_bos_token`"),
        ("tokenizer_config.json", {"added_tokens_decoder": {"x": {}}}, "`added_tokens_decoder`"),
        ("tokenizer_config.json", {"added_tokens_decoder": {"300": 1}}, "`added_tokens_decoder`"),
    ],
    ids=str,
)
def test_what_cannot_be_followed_is_refused_by_name(tmp_path, file, values, cause):
    save(tmp_path, "vocab.json")
    write(tmp_path, {file: values})
    with pytest.raises(CheckpointError, match=f"{file}.*{cause}"):
        Tokenizer(tmp_path)
