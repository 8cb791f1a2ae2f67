"""The commands, the asyncio client and the library's classifier, on encoders."""

import json

import pytest

from pipit_client import InvalidRequest
from pipit_server import Classifier, Encoder
from tests.support.encoder_cases import LONG, REAL_ENCODERS
from tests.support.tiny_encoders import save_tiny_encoder

pytestmark = pytest.mark.slow


def test_embed_takes_arguments_or_lines(encoders, run):
    body = {"inputs": ["A bird.", "", LONG], "dimensions": 4, "truncate": True}
    expected = encoders.post("/embed", body)
    flags = "--url", encoders.url, "--dimensions", 4
    done = run("pipit", "embed", "A bird.", "", LONG, *flags, "--truncate")
    assert list(map(json.loads, done.stdout.splitlines())) == expected
    assert done.stderr == "pipit: text 3 was cut to fit\n"
    for stdin in (f"\ufeffA bird.\r\n\r\n{LONG}\r\n\r\n", f"A bird.\r \r{LONG}\r"):
        done = run("pipit", "embed", *flags, "--truncate", stdin=stdin)
        assert list(map(json.loads, done.stdout.splitlines())) == expected[::2]
        assert done.stderr.splitlines() == [
            "note: empty lines are left out: 1, such as line 2",
            "pipit: text 3 was cut to fit",
        ]
    refused = run("pipit", "embed", *flags, stdin="a\n" * 300 + "bird " * 300)
    assert refused.returncode == 1
    assert refused.stderr.startswith("pipit: text 301: it has 302 tokens, over the limit of 256")


def test_tokenize_asks_which_model_is_meant(encoders, run):
    refused = run("pipit", "tokenize", "a", "--url", encoders.url)
    assert refused.returncode == 1 and "--model as one of minilm, marco, sst" in refused.stderr
    done = run("pipit", "tokenize", "a", "--model", "minilm", "--url", encoders.url)
    assert done.stdout == "101 1037 102\n"


@pytest.mark.parametrize(
    ("model", "body", "place"),
    [
        ("minilm", {"inputs": ["a", LONG]}, "`inputs[1]`"),
        ("marco", {"query": "a", "texts": ["a", LONG]}, "`texts[1]`"),
    ],
)
def test_a_batch_refuses_a_long_text_or_marks_its_cut(command, tmp_path, model, body, place):
    requests, out = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    lines = [body, body | {"truncate": True}, body | {"truncate": False}]
    requests.write_text("\n".join(map(json.dumps, lines)))
    for flags, refused in (((), [0, 2]), (("--truncate", "--overwrite"), [2])):
        assert command("batch", REAL_ENCODERS[model], requests, "--out", out, *flags).code == 0
        for at, reply in enumerate(map(json.loads, out.read_text().splitlines())):
            if at in refused:
                assert reply["error"]["message"].startswith(f"{place}: it has ")
            else:
                assert reply["truncated"] == [1]


def test_a_trained_model_cuts_as_its_training_did(command, tmp_path):
    """From the left, which is where this tokenizer cuts: only the last word tells the classes."""
    save_tiny_encoder(base := tmp_path / "base")
    settings = json.loads((path := base / "tokenizer_config.json").read_text())
    path.write_text(json.dumps(settings | {"truncation_side": "left", "model_max_length": 8}))
    texts = {word: "a " * 20 + word for word in ("owl", "rice")}
    rows = [f"{'b ' * count}{text},{word}" for word, text in texts.items() for count in range(10)]
    (table := tmp_path / "texts.csv").write_text("\n".join(["said,kind", *rows]))
    flags = "--text", "said", "--label", "kind", "--from", base, "--out", tmp_path / "out"
    assert "cut to the model's 8 tokens: 20" in command("train", "text", table, *flags).err
    results = Encoder(tmp_path / "out").classify_texts(texts.values())
    assert [(r.label, r.truncated) for r in results] == [("owl", True), ("rice", True)]
    with pytest.raises(InvalidRequest, match="23 tokens, over the limit of 8"):
        Encoder(tmp_path / "out", truncate=False).classify_texts(texts["owl"])


def test_classify_takes_a_text(encoders, run):
    done = run("pipit", "classify", "--text", "What a dull film.", "--url", encoders.url)
    assert done.stdout.startswith("What a dull film.: NEGATIVE ")


def test_classify_refuses_a_long_text_or_marks_its_row(encoders, command, tmp_path):
    (table := tmp_path / "in.csv").write_text(f"said\nLovely!\n{'dull ' * 600}\n")
    flags = table, "--column", "said", "--url", encoders.url, "--out", (out := tmp_path / "out.csv")
    refused = command("classify", *flags)
    assert refused.code == 1 and not out.exists()
    assert "line 3" in refused.err and "602 tokens, over the limit of 512" in refused.err
    assert command("classify", *flags, "--truncate").code == 0
    assert ["cut" in line for line in out.read_text().splitlines()] == [False, False, True]


def test_every_kind_of_client(encoders, connect):
    client = connect(encoders)
    assert client.embed(iter(["a"])).vectors == encoders.post("/embed", {"inputs": "a"})
    assert client.rerank("Where is Rome?", ["It rained.", "Rome is in Italy."])[0].index == 1
    assert client.classify_texts("Lovely!", top_k=1)[0].top[0].label == "POSITIVE"


def test_the_library_classifies_rows_as_the_server_does(encoders, connect):
    model, sample = Classifier("digits"), "docs/samples/digit.csv"
    assert model.classify(sample, logits=True) == connect(encoders).classify(sample, logits=True)
    with pytest.raises(ValueError, match="digits is a classifier, not an encoder"):
        Encoder("digits")
