"""From a table to a trained model to a file of predictions, with a server and without."""

import csv
import io
import shutil
import signal
import subprocess
from pathlib import Path

import numpy as np
import pandas as pd
import pillow_heif
import pytest
from PIL import Image

from pipit_client import InvalidRequest
from pipit_model.classifiers.table_input import NO_VALUE
from pipit_server.cli import CommandError
from pipit_server.cli.classify import chunks
from pipit_server.cli.classify.predictions import predictions_file
from pipit_server.cli.main import main
from tests.support.servers import PIPIT, clean_environment, serving, wait_until

CAT = Path(__file__).parents[2] / "docs/samples/cat.jpg"
N = np.arange(120)
TABLE = pd.DataFrame(
    {
        "id": N + 1,
        "price": [f"${n % 40}.50" for n in N],
        "seen": pd.Timestamp("2021-03-01") + pd.to_timedelta(N % 20, "D"),
        "town": np.array(["Bern", "Київ", "Oslo"])[N % 3],
        "kind": np.where(N % 40 < 20, "cheap", "@dear"),
    }
)
MESSY = """id,price,seen,town
=1+1,$1.00,2021-03-02,Bern
-2,oops,2021-03-02,Bern
3,$39.00,2021-03-02
4,$39.00,2021-03-02,"Rome
5,"$1,000",13/03/2021,Rome
"""


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("scoring")
    TABLE.to_excel(folder / "table.xlsx", index=False)
    arguments = [
        "--label",
        "kind",
        "--epochs",
        "3",
        "--threads",
        "2",
        "--out",
        str(folder / "shop"),
    ]
    assert main(["train", "mlp", str(folder / "table.xlsx"), *arguments]) == 0
    return folder / "shop"


@pytest.fixture(scope="module")
def shop(model):
    with serving("digits", model) as server:
        yield server


@pytest.fixture(params=["local", "rest", "grpc"])
def where(request, model, shop, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    urls = {"rest": shop.url, "grpc": f"grpc://{shop.grpc_address}"}
    return ("--url", urls[request.param]) if request.param in urls else ("--local", model)


def written(path="out.csv"):
    with Path(path).open(newline="", encoding="utf-8") as file:
        return list(csv.reader(file))


@pytest.mark.slow
def test_a_file_is_scored_in_chunks(command, where, monkeypatch):
    monkeypatch.setattr(chunks, "_ROWS", 50)
    TABLE.to_parquet("in.parquet")
    done = command("classify", "in.parquet", "--keep", "ID", "--out", "out.csv", *where)
    assert (done.code, done.err) == (0, "Wrote 120 rows to out.csv\n")
    header, *rows = written()
    assert header == ["ID", "label", "score", "error", "warnings"]
    assert [row[0] for row in rows] == list(map(str, TABLE.id))
    assert np.mean([row[1] for row in rows] == TABLE.kind.replace("@dear", "'@dear")) > 0.9


def test_a_folder_of_parquet_parts_is_scored_as_one_table(command, model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    TABLE.to_parquet("whole.parquet")
    TABLE.to_parquet("parts", partition_cols=["town"])
    for name in ("whole.parquet", "parts"):
        flags = "--keep", "id", "--out", f"{name}.csv", "--local", model
        assert command("classify", name, *flags).code == 0
    assert sorted(written("parts.csv")) == sorted(written("whole.parquet.csv"))


def test_a_bad_row_costs_only_itself_or_else_the_whole_file(command, where):
    Path("in.csv").write_text(MESSY)
    arguments = ("classify", "in.csv", "--keep", "id", "--out", "out.csv", *where)
    done = command(*arguments)
    assert done.code == 1
    assert "in.csv: row 2 (line 3): column 'price': expected a number, got 'oops'" in done.err
    assert [path.name for path in Path().iterdir()] == ["in.csv"]

    done = command(*arguments, "--on-error", "skip")
    ids, labels, scores, errors, warnings = zip(*written()[1:], strict=True)
    assert (done.code, ids) == (0, ("'=1+1", "-2", "3", "4", "5"))
    assert labels == ("cheap", "", "", "", "'@dear")
    assert list(map(bool, scores)) == [not error for error in errors] == list(map(bool, labels))
    assert "line 4 has 3 cells" in errors[2]
    assert "line 5 opens a quote" in errors[3]
    assert "1000 is far outside" in warnings[4]
    assert "3 of 5 items were skipped" in done.err
    assert "1 of 5 items have a value far outside the range of training" in done.err
    assert "row 5 (line 6): column 'price': 1000 is far outside" in done.err


def test_top_k_adds_the_next_likeliest_labels(command, where):
    Path("in.csv").write_text(MESSY)
    how = "--out", "out.csv", "--on-error", "skip", "--top-k", 2
    assert command("classify", "in.csv", *how, *where).code == 0
    header, good, bad, *_ = written()
    assert header == ["label", "score", "error", "warnings", "label_2", "score_2"]
    assert (good[0], good[4], bad[4:]) == ("cheap", "'@dear", ["", ""])
    assert float(good[1]) + float(good[5]) == pytest.approx(1, abs=1e-5)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--out", "in.csv"], "is also an input"),
        (["--out", "absent/out.csv"], "cannot write absent/out.csv"),
        (["--out", "out.xlsx"], "writes CSV"),
        (["--out", "out.csv", "--keep", "di"], "lacks the column 'di'; it has 'id'"),
        (["--out", "out.csv", CAT], "not a mix"),
    ],
)
def test_a_mistake_is_named_and_nothing_is_written(
    command, shop, tmp_path, monkeypatch, arguments, cause
):
    monkeypatch.chdir(tmp_path)
    Path("in.csv").write_text(MESSY)
    done = command("classify", *arguments, "in.csv", "--url", shop.url)
    assert (done.code, [path.name for path in tmp_path.iterdir()]) == (1, ["in.csv"])
    assert cause in done.err
    assert Path("in.csv").read_text() == MESSY


def test_a_file_is_replaced_only_on_request(command, shop, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    TABLE.to_csv("in.csv")
    Path("out.csv").write_text("mine")
    arguments = ("classify", "in.csv", "--out", "out.csv", "--url", shop.url)
    done = command(*arguments)
    assert (done.code, written()) == (1, [["mine"]])
    assert "out.csv is there already: --overwrite replaces it" in done.err
    assert (command(*arguments, "--overwrite").code, len(written())) == (0, 121)


@pytest.mark.slow
def test_a_file_that_appears_during_the_run_is_kept(tmp_path):
    with (
        pytest.raises(CommandError, match="--overwrite"),
        predictions_file(tmp_path / "out.csv", [], overwrite=False),
    ):
        (tmp_path / "out.csv").write_text("mine")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]


@pytest.mark.slow
def test_gaps_are_named_and_a_row_of_nulls_keeps_its_place(command, where):
    frame = TABLE[:4].copy()
    frame.loc[1], frame.loc[2, ["price", "seen"]] = None, None
    frame.to_parquet("in.parquet")
    gaps = "the row has 2 gaps, which were filled in: 'price', 'seen'"
    arguments = ("classify", "in.parquet", *where)
    assert "row 2 (line 3): the row has no value" in command(*arguments).err
    assert command(*arguments, "--on-error", "skip").out.splitlines()[2].endswith(f"({gaps})")
    command(*arguments, "--on-error", "skip", "--out", "out.csv")
    assert [row[2:] for row in written()[1:]] == [
        ["", ""],
        [str(NO_VALUE), ""],
        ["", gaps],
        ["", ""],
    ]


@pytest.mark.slow
def test_a_file_that_would_be_misread_is_refused_everywhere(command, where, shop):
    table = TABLE[:3].assign(town="Tromsø")
    table.to_csv("old.csv", encoding="cp1252")
    table.assign(price="=1+1").to_excel("sums.xlsx", index=False, engine="openpyxl")
    for name, cause in (("old.csv", "--encoding"), ("sums.xlsx", "cell B2 holds a formula")):
        assert cause in command("classify", name, *where).err
        reply = shop.http.post("/classify", content=Path(name).read_bytes())
        assert (reply.status_code, cause in reply.text) == (400, True)
    assert "'Tromsø'" in command("classify", "old.csv", "--encoding", "cp1252", *where).out
    reply = shop.http.post("/classify?encoding=cp1252", content=Path("old.csv").read_bytes())
    assert "'Tromsø'" in reply.json()["results"][0]["warnings"][0]


@pytest.mark.slow
def test_an_interrupted_run_leaves_no_file(shop, tmp_path):
    header, row, *_ = MESSY.splitlines(keepends=True)
    (tmp_path / "in.csv").write_text(header + row * 1_000_000)
    arguments = ["classify", "in.csv", "--out", "out.csv", "--url", shop.url]
    with subprocess.Popen([*PIPIT, *arguments], cwd=tmp_path, env=clean_environment()) as process:
        wait_until(lambda: any(path.stat().st_size for path in tmp_path.glob(".*.partial")))
        assert not (tmp_path / "out.csv").exists()
        process.terminate()
    assert process.returncode == 128 + signal.SIGTERM
    assert [path.name for path in tmp_path.iterdir()] == ["in.csv"]


@pytest.mark.slow
def test_a_folder_of_pictures(pipit, tmp_path):
    (tmp_path / "in/deeper").mkdir(parents=True)
    shutil.copy(CAT, tmp_path / "in/a.JPG")
    pillow_heif.from_pillow(Image.open(CAT)).save(tmp_path / "in/deeper/b.heic", quality=90)
    (tmp_path / "in/cut.jpg").write_bytes(CAT.read_bytes()[:2000])
    (tmp_path / "in/notes.txt").write_text("mine")
    done = pipit("classify", tmp_path / "in", "--out", tmp_path / "out.csv", "--on-error", "skip")
    header, a, cut, b = written(tmp_path / "out.csv")
    assert (header[0], b[0]) == ("file", str(tmp_path / "in/deeper/b.heic"))
    assert ("cat" in a[1], cut[1], "cat" in b[1]) == (True, "", True)
    assert "damaged or cut short" in cut[3]
    assert "notes.txt" in done.err


@pytest.mark.slow
def test_clients_send_frames_and_files_and_may_skip(connect, shop):
    client, frame = connect(shop), TABLE[:3].copy()
    expected = client.classify(frame.to_csv().encode())
    frame.to_excel(book := io.BytesIO())
    assert client.classify(frame) == client.classify(book.getvalue()) == expected
    assert client.classify(frame.to_csv().encode("koi8-u"), encoding="koi8-u") == expected

    frame["price"], frame["town"] = ["$1", "oops", "$2"], ["Bern", "Bern", "Rome"]
    with pytest.raises(InvalidRequest, match="row 2, column 'price'"):
        client.classify(frame)
    sound, bad, new = client.classify(frame, on_error="skip")
    assert (sound.label, sound.error, sound.warnings) == ("cheap", None, [])
    assert (bad.index, bad.error) == (-1, "column 'price': expected a number, got 'oops'")
    assert new.warnings == ["column 'town': 'Rome' was not seen in training"]

    details = client.models()[1].column_details
    assert [column.type for column in details] == ["number", "date", "category"]
    assert (details[0].least, details[2].categories) == (0.5, ["Bern", "Oslo", "Київ"])
    assert not client.classify({column.name: column.example for column in details})[0].warnings


@pytest.mark.slow
def test_the_open_inference_protocol_names_gaps_too(shop):
    def infer(*cells):
        rows = {"name": "x", "datatype": "BYTES", "shape": [len(cells) // 3, 3], "data": cells}
        return shop.http.post("/v2/models/shop/infer", json={"inputs": [rows]})

    whole = ("$1", "2021-03-02", "Bern")
    outputs = {x["name"]: x["data"] for x in infer(*whole, "", *whole[1:]).json()["outputs"]}
    assert outputs["warnings"] == ["", "column 'price': the gap was filled in"]
    assert "row 2 has no value" in infer(*whole, "", "", "").text


@pytest.mark.slow
def test_a_content_types_charset_is_believed(shop):
    data, kind = TABLE[1:2].to_csv().encode("koi8-u"), "text/csv; charset=KOI8-U"
    for arguments in (
        {"content": data, "headers": {"content-type": kind}},
        {"files": {"f": ("t", data, kind)}},
    ):
        reply = shop.http.post("/classify", **arguments).json()
        assert "warnings" not in reply["results"][0]
        assert "notes" not in reply


@pytest.mark.slow
def test_a_text_can_be_skipped(encoders):
    body = {"texts": ["Lovely!", "bird " * 600], "truncate": False, "on_error": "skip"}
    sound, bad = encoders.post("/classify", body)["results"]
    assert sound["label"] == "POSITIVE"
    assert "512" in bad["error"]["message"]
