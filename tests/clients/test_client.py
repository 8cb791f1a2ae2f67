"""Each test that takes `client` runs over REST and gRPC, sync and async."""

import asyncio
import io
import json
import tomllib
from dataclasses import asdict
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image

import pipit_client
from pipit_client import AsyncClient, Client
from tests.support.scripted_model import cue
from tests.support.servers import wait_until

SAMPLES = Path(__file__).parents[2] / "docs/samples"
CHAT = [{"role": "user", "content": "What is a pipit?"}]
LONG = {"model": "gpt2", "max_tokens": 1000, "ignore_eos": True}


def test_generate_and_stream_give_the_servers_reply(client, server):
    options = {"model": "tiny", "max_tokens": 6, "seed": 2**63 - 1, "top_p": 0.9, "logprobs": 2}
    expected = server.generate(prompt="Hello", logit_bias={"7": 3.0}, stop="zzz", **options)
    options |= {"logit_bias": {7: 3.0}, "stop": "zzz", "top_k": None}
    stream = client.stream("Hello", **options)
    streamed = "".join(delta.text for delta in stream)
    for reply in (client.generate(np.array([15496]), **options), stream.result()):
        got = asdict(reply)
        for name in ("text", "token_ids", "logprobs", "seed", "finish_reason", "model_version"):
            assert got[name] == expected[name]
        assert reply.usage.completion_tokens == 6
    assert streamed == expected["text"]


def test_chat_and_constraints(client, server):
    options = {"max_tokens": 2, "temperature": 0}
    expected = server.generate(messages=CHAT, **options)
    assert client.chat(CHAT, **options).text == expected["text"]
    assert client.stream(CHAT, **options).result().text == expected["text"]
    assert len(client.tokenize(CHAT).tokens) == expected["usage"]["prompt_tokens"]
    reply = client.generate("Hi", model="tiny", json_schema={"enum": ["yes", "no"]})
    assert json.loads(reply.text) in ("yes", "no")


def test_tokens_and_models(client):
    result = client.tokenize("Hello world", pieces=True)
    assert (result.tokens, result.max_model_len) == ([15496, 995], 1024)
    assert result.pieces[1] == pipit_client.Piece(995, " world", 5, 11)
    assert client.detokenize((15496, 995)) == "Hello world"
    assert client.tokenize("").tokens == []
    models = {model.name: model for model in client.models()}
    assert (models["gpt2"].parameters, models["gpt2"].chat) == (124_439_808, False)
    assert (len(models["digits"].columns), models["digits"].context_length) == (64, None)
    assert models["resnet-50"].image_shape == [3, 224, 224]


def test_rows_in_every_form(client, server):
    names, cells = (line.split(",") for line in (SAMPLES / "digit.csv").read_text().split())
    row = list(map(int, cells))
    [expected] = server.post("/classify", {"features": row, "logits": True})["results"]
    named = dict(zip(names, row, strict=True))
    frame = pd.DataFrame([named, named]).iloc[:, ::-1]
    files = (SAMPLES / "digit.csv", ",".join(cells).encode())
    for one in (row, np.float32(row), named, frame.iloc[0], *files):
        [result] = client.classify(one, logits=True)
        assert (result.label, result.logits) == ("3", expected["logits"])
    for two in ([row, row], np.array([row, row]), [np.array(row), named], iter([row, row]), frame):
        assert [(r.label, len(r.top)) for r in client.classify(two, top_k=2)] == [("3", 2)] * 2
    [gaps] = server.post("/classify", {"features": [1] + [None] * 63, "logits": True})["results"]
    by_name = dict.fromkeys(names) | {names[0]: 1}
    for sparse in (pd.DataFrame([[1] + [pd.NA] * 63]), np.array([1] + [np.nan] * 63), by_name):
        assert client.classify(sparse, logits=True)[0].logits == gaps["logits"]
    with pytest.raises(pipit_client.InvalidRequest, match="no value"):
        client.classify(np.full(64, np.nan))


@pytest.mark.parametrize("flavour", ["http", "grpc-async"])
def test_pictures_in_every_form(client):
    path, turned = SAMPLES / "cat.jpg", io.BytesIO()
    picture = Image.open(path)
    picture.getexif()[274] = 6  # the orientation: turn it right to view it
    picture.rotate(90, expand=True).save(turned, "PNG", exif=picture.getexif())
    results = client.classify([str(path), np.asarray(Image.open(path)), Image.open(turned)])
    assert "cat" in results[0].label
    assert [result.score for result in results] == pytest.approx([results[0].score] * 3, abs=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("flavour", ["http-async", "grpc"])
def test_a_photo_of_six_megabytes(client):
    photo = io.BytesIO()
    Image.open(SAMPLES / "cat.jpg").resize((1700, 1250)).save(photo, "BMP")
    assert photo.tell() > 6_000_000
    assert "cat" in client.classify(photo.getvalue())[0].label


def test_errors_are_typed_and_name_their_cause(client):
    invalid = pipit_client.InvalidRequest
    for call, kind, words in [
        (lambda: client.generate("a", model="gtp2"), pipit_client.ModelNotFound, "loaded: gpt2"),
        (lambda: client.stream("a", model="gtp2").result(), pipit_client.ModelNotFound, "gtp2"),
        (lambda: client.generate("a", stop=["x"] * 65), pipit_client.TooLarge, "limit is 64"),
        (lambda: client.generate("a", temperature=float("nan")), invalid, "`temperature`"),
        (lambda: client.generate("a", max_tokens=1.5), invalid, "`max_tokens`"),
        (lambda: client.generate("a", temprature=0), invalid, "did you mean `temperature`"),
        (lambda: client.generate("a", allowed_texts=[]), invalid, "must not be empty"),
        (lambda: client.generate("\ud83d"), invalid, "surrogate"),
        (lambda: client.generate(["a", "b"]), invalid, "not a list of texts"),
        (lambda: client.chat("Hello"), invalid, "`messages` must be a list"),
        (lambda: client.classify([]), invalid, "nothing to classify"),
        (lambda: client.classify([1, 2]), invalid, "64"),
        (lambda: client.classify(np.zeros((3, 8, 8))), invalid, "uint8"),
        (lambda: client.classify("absent.jpg"), FileNotFoundError, "absent.jpg"),
    ]:
        with pytest.raises(kind, match=words):
            call()
    with pytest.raises(invalid) as raised:
        client.generate("a", top_p=2)
    assert raised.value.param == "top_p"


def test_an_error_inside_a_stream_is_raised_after_its_text(client):
    texts = []
    with pytest.raises(pipit_client.Internal, match="not finite"):
        texts.extend(delta.text for delta in client.stream(cue(14), model="scripted", seed=0))
    assert "".join(texts).startswith("abcd")


def test_closing_a_stream_cancels_it(client, server):
    before = server.metric("requests_total", outcome="cancelled")
    stream = client.stream("Hello", **LONG)
    next(stream)
    stream.close()
    wait_until(lambda: server.metric("requests_total", outcome="cancelled") == before + 1)
    with pytest.raises(pipit_client.PipitError, match="closed before"):
        stream.result()


@pytest.mark.parametrize("scheme", ["http", "grpc"])
def test_leaving_a_loop_or_cancelling_a_task_cancels_the_request(server, scheme):
    url = server.url if scheme == "http" else f"grpc://{server.grpc_address}"
    before = server.metric("requests_total", outcome="cancelled")

    def wait_for_cancellations(count):
        wait_until(lambda: server.metric("requests_total", outcome="cancelled") == before + count)
        server.wait_until_idle()

    async def cancel():
        async with AsyncClient(url) as client:
            task = asyncio.create_task(client.generate("Hello", **LONG))
            await asyncio.to_thread(wait_until, lambda: server.metric("requests_running"))
            task.cancel()
            await asyncio.to_thread(wait_for_cancellations, 2)

    with Client(url) as client:
        for _ in client.stream("Hello", **LONG):
            break
        wait_for_cancellations(1)
    asyncio.run(cancel())


def test_a_timeout_ends_calls_and_streams(client):
    with pytest.raises(pipit_client.DeadlineExceeded):
        client.generate("Hello", timeout=0.05, **LONG)
    with pytest.raises(TimeoutError):
        client.stream("Hello", timeout=0.2, **LONG).result()


def test_a_server_that_is_down(connect, nobody):
    client = connect(nobody, retries=0)
    for call in (client.models, client.stream("Hello").result):
        with pytest.raises(pipit_client.ConnectionFailed, match=nobody.grpc_address):
            call()


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"url": "127.0.0.1:1"}, "URL must be like"),
        ({"url": "http://127.0.0.1:port"}, "URL must be like"),
        ({"api_key": "key\n"}, "no space or newline"),
        ({"tls_ca": __file__}, "need an https or grpcs URL"),
        ({"url": "https://127.0.0.1:1", "tls_ca": SAMPLES / "digit.csv"}, "not a PEM file"),
        ({"timeout": float("nan")}, "positive number"),
        ({"retries": -1}, "0 or more"),
    ],
)
def test_bad_settings_are_refused_at_once(settings, words):
    with pytest.raises(ValueError, match=words):
        Client(**settings)


def test_both_distributions_ship_the_same_client():
    whole, alone = (
        tomllib.loads((SAMPLES.parents[1] / name).read_text())["project"]
        for name in ("pyproject.toml", "clients/pyproject.toml")
    )
    assert alone["version"] == whole["version"]
    assert set(alone["dependencies"]) <= set(whole["dependencies"])
