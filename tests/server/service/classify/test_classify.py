"""/classify and gRPC Classify: every input form, bad inputs, and sharing the worker."""

import base64
import io
import math
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
from huggingface_hub import InferenceClient
from PIL import Image

from pipit_client import Client, InvalidRequest, ModelNotFound
from pipit_model import export_classifier
from pipit_model.classifiers.tables import CategoryColumn
from pipit_proto.v1 import inference_pb2 as pb
from pipit_server.cli.main import main
from tests.support.servers import Refused, as_dict, as_refusal, serving, wait_until

SAMPLES = Path(__file__).parents[4] / "docs" / "samples"
CAT = (SAMPLES / "cat.jpg").read_bytes()
CSV = (SAMPLES / "digit.csv").read_bytes()
COLUMNS, CELLS = (line.split(",") for line in CSV.decode().split())
THREE = list(map(float, CELLS))


def encoded(picture, kind="PNG", **options):
    picture.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def b64(data):
    return base64.b64encode(data).decode()


def over_grpc(server, **fields):
    with as_refusal():
        reply = as_dict(server.stub.Classify(pb.ClassifyRequest(**fields)))
    of_results = [(one, name) for one in reply["results"] for name in ("warnings", "entities")]
    for holder, name in [(reply, "notes"), *of_results]:
        if not holder[name]:  # REST leaves these out when they are empty
            del holder[name]
    return reply


def test_every_form_of_a_row(server):
    reply = server.post("/classify", {"features": [THREE], "top_k": 2, "logits": True})
    [result] = reply["results"]
    assert (reply["model"], result["label"], result["index"]) == ("digits", "3", 3)
    assert result["top"][0] == {key: result[key] for key in ("label", "index", "score")}
    assert result["score"] == pytest.approx(float(torch.tensor(result["logits"]).softmax(0)[3]))

    options, named = {"top_k": 2, "logits": True}, dict(zip(COLUMNS, THREE, strict=True))
    saved = "\ufeffMy digits\r\n" + "\r\n".join(";".join(r[::-1]) for r in (COLUMNS, CELLS)).upper()
    replies = [server.post("/classify", options | {"features": f}) for f in (THREE, named, [named])]
    for arguments in (
        {"content": CSV, "params": options},
        {"content": saved.encode("utf-16-le"), "params": options},
        {"files": {"file": ("digit.csv", CSV)}, "data": options},
    ):
        replies.append(server.http.post("/classify", **arguments).json())
    cells = {name: {"number": value} for name, value in named.items()}
    for fields in (
        {"features": [{"numbers": THREE}]},
        {"features": [{"cells": cells}]},
        {"csv": CSV},
    ):
        replies.append(over_grpc(server, **fields, **options))
    assert replies[4].pop("notes") == ["what is above the header on line 2 is taken for a title"]
    assert replies == [reply] * 9


def test_every_form_of_a_picture(server):
    reply = server.http.post("/classify", content=CAT).json()
    [result] = reply["results"]
    assert (reply["model"], len(result["top"])) == ("resnet-50", 5)
    assert "cat" in result["label"]
    for text in (b64(CAT), f"data:image/jpeg;base64,{b64(CAT)}", base64.encodebytes(CAT).decode()):
        assert server.post("/classify", {"images": [text]}) == reply
    assert server.http.post("/classify", files={"any": CAT}).json() == reply
    assert over_grpc(server, images=[CAT])["results"] == [result | {"logits": []}]


def test_results_keep_their_order_across_batches(server):
    grey = encoded(Image.new("L", (50, 50), 128))
    pictures = [CAT, grey, grey, CAT, grey, CAT]
    results = server.post("/classify", {"images": list(map(b64, pictures))})["results"]
    assert ["cat" in result["label"] for result in results] == [p is CAT for p in pictures]
    rows = [THREE if n % 3 else [0] * 64 for n in range(2500)]
    results = server.post("/classify", {"features": rows, "top_k": 0})["results"]
    assert [result["score"] == pytest.approx(results[1]["score"]) for result in results] == [
        row is THREE for row in rows
    ]


def test_hugging_faces_client(server):
    client = InferenceClient(server.url, token="any")
    expected = server.http.post("/classify", content=CAT).json()["results"][0]["top"]
    for options, count in (({}, 5), ({"top_k": 2}, 2)):
        answer = client.image_classification(CAT, **options)
        assert [(a.label, a.score) for a in answer] == [
            (e["label"], e["score"]) for e in expected[:count]
        ]


@pytest.mark.slow
def test_a_6_mb_photo_over_grpc(server):
    noise = np.random.default_rng(0).integers(0, 256, (1800, 2400, 3), np.uint8)
    photo = encoded(Image.fromarray(noise), "JPEG", quality=98)
    assert len(photo) > 6_000_000
    assert len(over_grpc(server, images=[photo])["results"]) == 1


@pytest.mark.parametrize(
    ("make", "kind", "cause"),
    [
        (lambda: encoded(Image.new("1", (14000, 14000))), "too_large", "pixels"),
        (lambda: encoded(Image.new("L", (1, 20000))), "invalid_request", "1x20000"),
        (lambda: CAT[: len(CAT) // 2], "invalid_request", "cut short"),
        (lambda: b"", "invalid_request", "empty"),
    ],
)
def test_a_bad_picture_fails_its_own_request_by_position(server, make, kind, cause):
    bad = make()
    with ThreadPoolExecutor() as pool:
        neighbour = pool.submit(over_grpc, server, images=[CAT])
        with pytest.raises(Refused, match=f"{kind}: image 2: .*{cause}"):
            server.post("/classify", {"images": [b64(CAT), b64(bad)]})
        with pytest.raises(Refused, match=f"{kind}: image 2: .*{cause}"):
            over_grpc(server, images=[CAT, bad])
    assert "cat" in neighbour.result()["results"][0]["label"]


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ({"images": ["not base64!"]}, "image 1: it is not valid base64"),
        ({"images": ["http://127.0.0.1/cat.jpg"]}, "never fetches a URL"),
        ({"features": [THREE, THREE[:-1]]}, "row 2 has 63 cells.*'pixel_7_7'; expected 64"),
        ({"features": [1e39, *THREE[1:]]}, "row 1, column 'pixel_0_0'.*1e\\+39"),
        ({"features": ["many", *THREE[1:]]}, "row 1, column 'pixel_0_0': expected a number"),
        ({"features": []}, "no rows"),
        ({"features": THREE, "model": "resnet-50"}, "resnet-50 classifies images"),
        ({"features": THREE, "model": "gpt2"}, "gpt2 is not one"),
        ({"feature": THREE}, "did you mean `features`"),
        ({}, "one of `features`, `images` and `texts`"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_bad_requests(server, body, message):
    with pytest.raises(Refused, match=f"400.*{message}"):
        server.post("/classify", body)


def test_a_classifier_does_not_generate(server):
    with pytest.raises(Refused, match=r"400.*digits is not one"):
        server.generate(model="digits", prompt="a")


def test_requests_that_wait_together_share_a_batch(server):
    batches = server.metric("batch_size_count", model="digits")
    with ThreadPoolExecutor(12) as pool:
        server.worker.suspend()
        try:
            calls = [pool.submit(server.post, "/classify", {"features": THREE}) for _ in range(12)]
            wait_until(lambda: server.metric("requests_waiting", model="digits") == 12)
        finally:
            server.worker.resume()
    assert {call.result()["results"][0]["label"] for call in calls} == {"3"}
    assert server.metric("batch_size_count", model="digits") - batches < 12


@pytest.mark.slow
def test_floods_of_pictures_and_tokens_do_not_starve_each_other(server):
    done = threading.Event()

    def flood(request):
        while not done.is_set():
            request()

    pictures = lambda: over_grpc(server, images=[CAT] * 2)  # noqa: E731
    tokens = lambda: server.generate(prompts=["a"] * 4, max_tokens=10, ignore_eos=True)  # noqa: E731
    for flooding, flooded, other in ((pictures, "resnet-50", tokens), (tokens, "gpt2", pictures)):
        done.clear()
        with ThreadPoolExecutor(3) as pool:
            floods = [pool.submit(flood, flooding) for _ in range(3)]
            try:
                wait_until(lambda name=flooded: server.metric("requests_running", model=name))
                assert len(other()["results"]) > 1  # the flood ends only after this
            finally:
                done.set()
        assert [own.result() for own in floods] == [None] * 3


def test_rows_stay_with_their_models_name_whatever_its_columns_become(tmp_path, capsys):
    for name in ("ab", "cd", "efg"):
        export_classifier(torch.nn.Linear(len(name), 2), tmp_path / name, labels="xy", columns=name)
    models = f"first={tmp_path}/ab", f"twin={tmp_path}/ab", f"other={tmp_path}/cd"
    with (
        serving(*models, "--admin-key", "admin") as server,
        Client(server.url, api_key="admin") as client,
    ):

        def answering(columns):
            return client.classify(dict.fromkeys(columns, 1))[0].model

        client.load_model("first", str(tmp_path / "efg"))
        assert (answering("cd"), answering("efg")) == ("other", "first")
        with pytest.raises(InvalidRequest, match="lacks the columns 'e', 'f'"):
            answering("ab")
        (tmp_path / "rows.csv").write_text("a,b\n1,2\n")
        assert main(["classify", str(tmp_path / "rows.csv"), "--url", server.url]) == 1
        assert "default model is first" in capsys.readouterr().err
        client.load_model("first", str(tmp_path / "cd"))
        assert answering("cd") == "other"
        client.unload_model("first")
        assert answering("cd") == "other"
        with pytest.raises(ModelNotFound, match="first was the default"):
            answering("ab")


def test_exported_networks_are_served_and_chosen_by_their_columns(tmp_path):
    xor = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.ReLU(), torch.nn.Linear(2, 1, False))
    weights = {"0.weight": [[1, 1], [1, 1]], "0.bias": [0, -1], "2.weight": [[1, -2]]}
    xor.load_state_dict({name: torch.tensor(values) for name, values in weights.items()})
    export_classifier(xor, tmp_path / "xor", labels=["same", "different"])
    colour = torch.nn.Linear(3, 3, bias=False)
    colour.weight.data = torch.eye(3)
    column = CategoryColumn("colour", ("red", "blue", None))
    export_classifier(colour, tmp_path / "colour", labels="rb?", columns=[column])

    with serving(tmp_path / "xor", tmp_path / "colour") as server:
        reply = server.post("/classify", {"features": [[0, 0], [0, 1], [1, 0], [1, 1]]})
        assert [r["label"] for r in reply["results"]] == ["same", "different", "different", "same"]
        assert reply["results"][1]["score"] == pytest.approx(1 / (1 + math.exp(-1)))
        rows = [{"cells": {"colour": cell}} for cell in ({"text": "blue"}, {})]
        reply = over_grpc(server, features=rows)
        assert (reply["model"], [r["label"] for r in reply["results"]]) == ("colour", ["b", "?"])
        with pytest.raises(Refused, match=r"400.*item 2 .* overflows"):
            server.post("/classify", {"model": "xor", "features": [[0, 0], [3e38, 3e38]]})
