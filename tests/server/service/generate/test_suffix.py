"""Filling in the middle."""

import pytest
import tokenizers
import torch
from openai import OpenAI

from pipit_client import Client, InvalidRequest
from pipit_server import LanguageModel
from tests.support.servers import TRANSPORTS, Refused, serving
from tests.support.tiny_models import tiny_model
from tests.support.tool_models import EOS, save_tokenizer

# Granite and Qwen do not mark theirs as special, and StarCoder2 does.
PIPED = ["<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>", "<|fim_pad|>"]
BARE = ["<fim_prefix>", "<fim_suffix>", "<fim_middle>", "<file_sep>"]
FIRST, SECOND, THIRD, ENDING = range(EOS + 1, EOS + 5)
BEFORE, AFTER = "def grüße(名前):\n    return ", "\n\nprint(grüße('世界'))\n"
GREEDY = {"temperature": 0, "max_tokens": 6}


@pytest.fixture(scope="module")
def coders(tmp_path_factory, gpt2_folder, tiny_folder):
    folder = tmp_path_factory.mktemp("coders")
    reference = tiny_model(vocab_size=EOS + 5, eos_token_id=EOS, n_positions=512)
    save_tokenizer(folder / "piped", gpt2_folder, "", [], PIPED)
    bare = save_tokenizer(folder / "bare", gpt2_folder, "", BARE, [])
    with_bos = "<|endoftext|> $A", None, [("<|endoftext|>", EOS)]
    bare.post_processor = tokenizers.processors.TemplateProcessing(*with_bos)
    bare.save(str(folder / "bare/tokenizer.json"))
    for name in ("piped", "bare"):
        reference.save_pretrained(folder / name)
    flags = "--dtype", "float32", "--threads", 1
    with serving(folder / "piped", folder / "bare", f"tiny={tiny_folder}", *flags) as server:
        server.folder, server.reference = folder, reference
        yield server


@pytest.mark.parametrize(("name", "markers"), [("piped", PIPED), ("bare", BARE)])
@pytest.mark.parametrize(("before", "after"), [(BEFORE, AFTER), ("", AFTER), (BEFORE, "")])
def test_the_reply_is_that_of_transformers(coders, name, markers, before, after):
    tokenizer = tokenizers.Tokenizer.from_file(str(coders.folder / name / "tokenizer.json"))
    ids = tokenizer.encode(markers[0] + before + markers[1] + after + markers[2]).ids
    assert (ids[0] == EOS) == (name == "bare")
    whole = coders.reference.generate(torch.tensor([ids]), max_new_tokens=6, do_sample=False)
    for transport in TRANSPORTS:
        reply = coders.generate(transport, model=name, prompt=before, suffix=after, **GREEDY)
        assert reply["token_ids"] == whole[0, len(ids) :].tolist()
        assert reply["usage"]["prompt_tokens"] == len(ids)


def test_every_client_gets_the_same(coders):
    text = coders.generate(prompt=BEFORE, suffix=AFTER, **GREEDY)["text"]
    plain = coders.generate(prompt=BEFORE, **GREEDY)["text"]
    assert text != plain
    for url in (coders.url, f"grpc://{coders.grpc_address}"):
        with Client(url) as client:
            assert client.generate(BEFORE, suffix=AFTER, **GREEDY).text == text
    library = LanguageModel(coders.folder / "piped", dtype="float32")
    assert library.generate(BEFORE, suffix=AFTER, progress=False, **GREEDY)[0].text == text
    with OpenAI(base_url=f"{coders.url}/v1", api_key="unused") as client:
        for suffix, expected in ((AFTER, text), ("", plain)):
            reply = client.completions.create(model="piped", prompt=BEFORE, suffix=suffix, **GREEDY)
            assert reply.choices[0].text == expected


@pytest.mark.parametrize(("name", "markers"), [("piped", PIPED), ("bare", BARE)])
def test_markers_in_the_users_text_stay_text(coders, name, markers):
    typed = f"TOKENS = {[*markers, '<|endoftext|>']}"
    body = {"model": name, "prompt": typed, "suffix": typed, "add_special_tokens": False}
    body |= {"echo": True, "logprobs": 0, "max_tokens": 0}
    [choice] = coders.post("/v1/completions", body)["choices"]
    assert choice["text"] == markers[0] + typed + markers[1] + typed + markers[2]
    tokens = choice["logprobs"]["tokens"]
    assert [token for token in tokens if token in (*markers, "<|endoftext|>")] == markers[:3]


@pytest.mark.parametrize("token", [FIRST, SECOND, THIRD, ENDING])
@pytest.mark.parametrize("name", ["piped", "bare"])
def test_a_marker_ends_only_a_middle(coders, name, token):
    asked = {"model": name, "prompt": BEFORE, "logit_bias": {token: 100}, **GREEDY}
    reply = coders.generate(**asked, suffix=AFTER)
    assert (reply["text"], reply["token_ids"], reply["finish_reason"]) == ("", [token], "stop")
    assert coders.generate(**asked)["token_ids"] == [token] * 6
    assert coders.generate(**asked, suffix=AFTER, ignore_eos=True)["token_ids"] == [token] * 6


def test_the_prefix_comes_from_the_cache_while_someone_types(coders):
    file = "".join(f"value_{n} = {n}\n" for n in range(30))
    unchanged = coders.post("/tokenize", {"prompt": file})["count"]
    usages = [
        coders.generate(prompt=file + "total = su"[:typed], suffix=AFTER, **GREEDY)["usage"]
        for typed in range(1, 10)
    ]
    assert usages[0]["cached_tokens"] == 0
    assert all(usage["cached_tokens"] > unchanged - 16 for usage in usages[1:])


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"model": "tiny", "prompt": "a"}, "tiny cannot take a `suffix`"),
        ({"prompt": [1, 2]}, "not token ids"),
        ({"messages": [{"role": "user", "content": "a"}]}, "not a chat"),
        ({"prompt": "a", "truncate": True}, "`truncate` cannot go with `suffix`"),
        ({"prompt": "", "suffix": ""}, "must not be empty"),
        ({"prompt": "a", "suffix": "b c " * 300}, "context of 512"),
    ],
)
def test_refusals(coders, fields, cause):
    with pytest.raises(Refused, match=cause) as refusal:
        coders.generate(**{"suffix": "b"} | fields)
    assert refusal.value.status == 400


def test_the_library_refuses_it_for_another_model(tiny_folder):
    with pytest.raises(InvalidRequest, match="cannot take a `suffix`"):
        LanguageModel(tiny_folder).generate("a", suffix="b", progress=False)
