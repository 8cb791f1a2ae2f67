"""The commands, the asyncio client and the library's classifier, on encoders."""

import json

import pytest

from pipit_server import Classifier, Encoder
from tests.support.encoder_cases import LONG


def test_embed_takes_arguments_or_lines(encoders, run):
    expected = encoders.post("/embed", {"inputs": ["A bird.", "", LONG], "dimensions": 4})
    flags = "--url", encoders.url, "--dimensions", 4
    for arguments, stdin in (
        (("A bird.", "", LONG), ""),
        ((), f"\ufeffA bird.\r\n\r\n{LONG}\r\n"),
        ((), f"A bird.\r\r{LONG}\r"),
    ):
        done = run("pipit", "embed", *arguments, *flags, stdin=stdin)
        assert list(map(json.loads, done.stdout.splitlines())) == expected
        assert done.stderr == "pipit: text 3 was cut to fit\n"
    refused = run("pipit", "embed", LONG, "--no-truncate", *flags)
    assert refused.returncode == 1 and "limit of 256 tokens" in refused.stderr


def test_classify_takes_a_text(encoders, run):
    done = run("pipit", "classify", "--text", "What a dull film.", "--url", encoders.url)
    assert done.stdout.startswith("What a dull film.: NEGATIVE ")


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
