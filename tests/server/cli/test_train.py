import argparse
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.datasets import load_digits

from benchmarks.digits import write_digits
from pipit_model.bundled import digits_folder
from pipit_model.classifiers.checkpoint import ClassifierCheckpoint
from pipit_model.training.dataset import split
from pipit_model.training.recipe import MLP
from pipit_server.cli import CommandError, train
from tests.support.classifier_networks import network_of
from tests.support.tables import encode, read_csv

DIGITS = load_digits()
_, HELD_OUT = split(list("0123456789"), DIGITS.target, np.arange(len(DIGITS.target)), MLP, [])


@pytest.fixture(scope="module")
def digits(tmp_path_factory):
    return write_digits(tmp_path_factory.mktemp("digits"))


@pytest.fixture(autouse=True)
def restore_threads():
    threads = torch.get_num_threads()
    yield
    torch.set_num_threads(threads)


def pipit_train(*arguments):
    parser = argparse.ArgumentParser()
    train.add_arguments(parser)
    args = parser.parse_args(list(map(str, arguments)))
    args.run(args)


def predict(checkpoint, x):
    winners = checkpoint.score(network_of(checkpoint)(x).numpy()).winners
    return np.array([int(checkpoint.labels[winner]) for winner in winners])


def reported_accuracy(output):
    right, total = re.search(r"Validation accuracy: \S+ \((\d+) of (\d+)\)", output).groups()
    return int(right) / int(total)


def test_the_digits_as_a_table(digits, tmp_path, capsys):
    pipit_train("mlp", digits[0], "--label", "digit", "--out", tmp_path / "my model")
    output, progress = capsys.readouterr()
    checkpoint = ClassifierCheckpoint.open(tmp_path / "my model")
    predicted = predict(checkpoint, read_csv(checkpoint.input, digits[0].read_bytes()))[HELD_OUT]
    assert (predicted == DIGITS.target[HELD_OUT]).mean() == reported_accuracy(output) >= 0.96
    eights = np.bincount(predicted[DIGITS.target[HELD_OUT] == 8], minlength=10)
    recall = f"{eights[8] / eights.sum():.1%}"
    assert ["8", *map(str, eights), recall] in [line.split() for line in output.splitlines()]
    assert f"pipit serve '{tmp_path}/my model'" in output
    assert "\r" not in progress


def test_only_a_terminal_is_shown_progress(tmp_path, capsys, monkeypatch):
    (table := tmp_path / "t.csv").write_text("x,y\n1,a\n2,a\n3,b\n4,b\n")
    monkeypatch.setattr("sys.stderr.isatty", lambda: True)
    pipit_train("mlp", table, "--label", "y", "--out", tmp_path / "model", "--epochs", 1)
    assert "\rtraining" in capsys.readouterr().err


def test_copies_do_not_make_random_labels_look_learnt(tmp_path, capsys):
    random = np.random.default_rng(0)
    frame = pd.DataFrame(random.normal(size=(100, 20)).round(2)).add_prefix("m")
    frame["kind"] = random.choice(["yes", "no"], 100)
    copies = pd.concat([frame] * 4, ignore_index=True).rename_axis("id").reset_index()
    copies.to_parquet(parts := tmp_path / "parts", partition_cols=["kind"])
    pipit_train("mlp", parts, "--label", "kind", "--out", tmp_path / "model", "--patience", 10)
    output, notes = capsys.readouterr()
    assert reported_accuracy(output) < 0.75
    assert "copies of other examples stay on the same side of the split: 300" in notes


@pytest.mark.slow
def test_the_digits_as_pictures(digits, tmp_path, capsys):
    pipit_train("cnn", digits[1], "--out", tmp_path, "--epochs", 5, "--threads", 1)
    checkpoint = ClassifierCheckpoint.open(tmp_path)
    assert (checkpoint.kind, checkpoint.input.shape) == ("cnn", (1, 8, 8))
    assert reported_accuracy(capsys.readouterr().out) >= 0.96
    paths = sorted(digits[1].glob("*/*.png"))[::10]
    predicted = predict(
        checkpoint, np.stack([checkpoint.input.decode(p.read_bytes()) for p in paths])
    )
    assert (predicted == [int(path.parent.name) for path in paths]).mean() >= 0.96


def test_the_bundled_model_reads_held_out_digits_and_the_sample():
    checkpoint = ClassifierCheckpoint.open(digits_folder())
    predicted = predict(checkpoint, encode(checkpoint.input, DIGITS.data[HELD_OUT].tolist()))
    assert (predicted == DIGITS.target[HELD_OUT]).mean() >= 0.96
    sample = Path(__file__).parents[3] / "docs" / "samples" / "digit.csv"
    assert predict(checkpoint, read_csv(checkpoint.input, sample.read_bytes())).tolist() == [3]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("mlp absent.csv --label y --out out", "absent.csv: No such file"),
        ("mlp t.csv --label z --out out", "no column 'z'; it has x, y"),
        ("mlp t.csv --label y --out out --dropout nan", "dropout is nan"),
        ("mlp t.csv --label y --out taken", "taken already exists"),
        ("mlp t.csv --label y --out taken --overwrite", "did not write"),
        ("mlp t.csv --label y --out t.csv/out", "not a writable folder"),
        ("cnn taken --out out", "a folder of pictures for each class"),
    ],
)
def test_a_mistake_is_one_clear_line_and_writes_nothing(tmp_path, monkeypatch, arguments, cause):
    monkeypatch.chdir(tmp_path)
    Path("t.csv").write_text("x,y\n1,a\n2,a\n3,b\n4,b\n")
    Path("taken").mkdir()
    Path("taken/thesis.txt").write_text("mine")
    with pytest.raises(CommandError, match=cause):
        pipit_train(*arguments.split())
    assert {path.name for path in tmp_path.rglob("*")} == {"t.csv", "taken", "thesis.txt"}


def test_a_rare_class_is_reported_and_balance_catches_more_of_it(tmp_path, capsys):
    is_rare = np.arange(1000) < 50
    sizes = np.random.default_rng(0).normal(1.5 * is_rare)
    rows = (
        f"{size:.4f},{'yes' if rare else 'no'}" for size, rare in zip(sizes, is_rare, strict=True)
    )
    (table := tmp_path / "table.csv").write_text("\n".join(["size,fraud", *rows]))

    def caught(*flags):
        how = "--label", "fraud", "--epochs", 3, "--out", tmp_path / "model", "--overwrite"
        pipit_train("mlp", table, *how, *flags)
        output, notes = capsys.readouterr()
        assert "Always answering 'no' would get 95.0% (190 of 200)" in output
        _, _, found, recall = next(
            x for x in map(str.split, output.splitlines()) if x[:1] == ["yes"]
        )
        assert recall == f"{int(found) / 10:.1%}"
        return int(found), "--balance" in notes

    (plain, is_advised), (balanced, is_advised_again) = caught(), caught("--balance")
    assert plain <= 3 and balanced >= 6
    assert is_advised and not is_advised_again
