import shutil
from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest
import torch
from PIL import Image
from sklearn.datasets import load_iris
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from torch.optim.optimizer import register_optimizer_step_pre_hook

from pipit_model.classifiers.tables import CategoryColumn
from pipit_model.inputs.errors import InputError
from pipit_model.inputs.sheets import Source
from pipit_model.training.image_data import read_pictures
from pipit_model.training.loop import train
from pipit_model.training.modules import build_module
from pipit_model.training.recipe import CNN, MLP, TrainingError
from pipit_model.training.table_data import read_table, read_texts
from tests.support.tables import read_csv

QUICK = replace(MLP, hidden=(8,), epochs=4)
CLEAN = "kind,size,colour\n" + "".join(
    f"{n % 12},{'NA' if n == 4 else n / 4},{('red', 'blå', '')[n % 3]}\n" for n in range(60)
)


def read(text, **options):
    return read_table(text.encode(), "kind", QUICK, **options)


def test_columns_are_fitted_to_the_training_rows_alone():
    data = read(CLEAN)
    size, colour = data.input.columns
    seen = [n / 4 for n in data.training if n != 4]
    assert (size.mean, size.std) == pytest.approx((np.mean(seen), np.std(seen)))
    assert data.items[4, 0] == 0
    shares = [np.mean(data.training % 3 == n) for n in (1, 0, 2)]
    assert colour == CategoryColumn("colour", ("blå", "red", None), tuple(shares))
    assert data.labels == [str(number) for number in range(12)]
    assert sorted(data.targets[data.validation]) == list(range(12))
    assert sorted([*data.training, *data.validation]) == list(range(60))


@pytest.mark.parametrize(
    "saved",
    [
        Source(CLEAN.replace(",", ";").replace(".", ",").encode("cp1252"), "cp1252"),
        CLEAN.replace(",", "\t").replace("\n", "\r\n").encode("utf-16"),
        ("Kind\nA survey, 2024\n\n" + CLEAN.replace("\n", "\n,,\n")).encode("utf-8-sig"),
        CLEAN.replace("kind", "KIND").replace("red", "Red ", 2).encode(),
        CLEAN.replace("red", "red.", 1).replace("blå", "\uff42la\u030a", 1).encode(),
        "\n".join(",".join(np.roll(line.split(","), -1)) for line in CLEAN.split()).encode(),
    ],
    ids=[
        "European",
        "Unicode text",
        "title and empty rows",
        "letter case",
        "spelling",
        "reordered",
    ],
)
def test_a_file_gives_the_clean_files_dataset(saved):
    clean, data = read(CLEAN), read_table(saved, "kind", QUICK)
    assert (data.input, data.labels) == (clean.input, clean.labels)
    np.testing.assert_array_equal(data.items, clean.items)
    np.testing.assert_array_equal(data.targets, clean.targets)


def test_what_is_left_out_is_reported():
    rows = "".join(f"{n},{'ab'[n % 2]},id{n},{n % 3},{n}\n" for n in range(30))
    data = read(f",kind,name,code,leak\n{rows}30,,x,1,1", ignore=["leak"], categorical=["code"])
    assert [(own.name, own.categories) for own in data.input.columns] == [("code", ("0", "1", "2"))]
    for note, part in zip(data.notes, ["line 32", "column 1", "column 'name'"], strict=True):
        assert part in note


@pytest.mark.parametrize(("other", "labels"), [("+", ["+", "-", "a"]), ("b", ["a", "b"])])
def test_a_dash_is_a_class_only_beside_a_plus(other, labels):
    assert read("kind,size\n" + f"a,1\n-,2\n{other},3\n" * 2).labels == labels


@pytest.mark.parametrize(("one", "other"), [("No", "no"), ("1", "1.0")])
def test_classes_that_may_be_one_are_pointed_out(one, other):
    data = read("kind,size\n" + f"{one},1\n{other},2\nyes,3\n" * 2)
    assert data.labels == [one, other, "yes"]
    [note] = data.notes
    assert f"{one!r} and {other!r}" in note


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (CLEAN + "1,big,red", r"row 61 \(line 62\), column 'size': expected a number"),
        (CLEAN + "1,1e39,red", "column 'size': expected a number that fits float32"),
        (CLEAN + "1,2", "line 62 has 2 cells and ends before column 'colour'"),
        (CLEAN.replace("kind", "sort"), "no column 'kind'; it has sort, size, colour"),
        (CLEAN.replace("kind,size", "size,kind"), "looks like a measurement"),
        ("kind,size\n,1\n,2", "no row has a label"),
        ("kind,size\na,1\na,2", "at least two classes"),
        ("kind,size\na,1\nb,2", "none to validate on"),
    ],
    ids=lambda value: value[-20:],
)
def test_a_bad_table_names_the_cause(text, cause):
    with pytest.raises((InputError, TrainingError), match=cause):
        read(text)


def test_pictures_are_read_by_class_and_a_broken_one_is_named(tmp_path):
    for name in ("10/a.png", "10/deeper/b.PNG", "9/a.png", "9/b.png"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        colour = (200, 0, 0, 255 * name.startswith("9"))
        Image.new("RGBA", (9, 7 + ("b" in name)), colour).save(tmp_path / name)
    for name in ("9/._a.png", "9/Thumbs.db", "9/notes.txt"):
        (tmp_path / name).write_text("not a picture")
    data = read_pictures(tmp_path, CNN)
    assert (data.labels, data.input.shape) == (["9", "10"], (3, 9, 9))
    assert data.items[:, :, 0, 0].tolist() == [[255, 255, 255]] * 2 + [[200, 0, 0]] * 2
    assert "notes.txt" in data.notes[0]
    served = data.input.decode((tmp_path / "9/b.png").read_bytes())
    np.testing.assert_array_equal(served, data.batch(np.array([3]))[0])
    (tmp_path / "9/c.jpg").touch()
    with pytest.raises(InputError, match=r"c\.jpg: the image is empty"):
        read_pictures(tmp_path, CNN)


def save_pictures(folder, places):
    """Two different ones in each place."""
    for number, place in enumerate(places):
        (folder / place).mkdir(parents=True)
        for at in range(2):
            Image.new("L", (8, 8), 2 * number + at).save(folder / place / f"{at}.png")


@pytest.mark.parametrize(
    "places",
    [
        "Training/cat Training/dog Validation/cat Validation/dog Testing/cat Testing/dog",
        "seg_train/seg_train/sea seg_train/seg_train/ice seg_test/x/sea seg_test/x/ice seg_pred/x",
        "学習/猫 学習/犬 学習/鳥 評価/猫 評価/犬",
        "train/cat train/dog test",
        "Train Val",
    ],
)
def test_a_folder_of_splits_is_not_taken_for_classes(tmp_path, places):
    save_pictures(tmp_path, places.split())
    with pytest.raises(TrainingError, match=r"splits, not classes.*--folders-are-classes"):
        read_pictures(tmp_path, CNN)
    data = read_pictures(tmp_path, replace(CNN, folders_are_classes=True))
    assert set(data.labels) == {place.split("/")[0] for place in places.split()}


@pytest.mark.parametrize(
    "places",
    ["bus train", "bus/train bus/test train/train train/test", "bus/a bus/b train/b train/c"],
)
def test_classes_may_have_subfolders_and_any_name(tmp_path, places):
    save_pictures(tmp_path, places.split())
    assert read_pictures(tmp_path, CNN).labels == ["bus", "train"]


def test_a_linked_folder_is_read_in_its_own_class(tmp_path):
    save_pictures(tmp_path, ["pets/cat", "pets/dog", "disk"])
    (tmp_path / "pets/dog/more").symlink_to(tmp_path / "disk")
    (tmp_path / "pets/cat/loop").symlink_to(tmp_path / "pets")
    assert read_pictures(tmp_path / "pets", CNN).targets.tolist() == [0, 0, 1, 1, 1, 1]


def test_copies_of_a_picture_stay_on_one_side(tmp_path):
    save_pictures(tmp_path, ["cat/a", "cat/b", "dog"])
    for path in list(tmp_path.rglob("*.png")):
        for number in range(3):
            shutil.copy(path, path.with_stem(f"{path.stem} ({number})"))
    data = read_pictures(tmp_path, CNN)
    shades = data.items[:, 0, 0, 0]
    assert (len(data.validation), len(set(shades[data.validation]))) == (8, 2)
    assert not set(shades[data.validation]) & set(shades[data.training])
    assert data.notes == ["copies of other examples stay on the same side of the split: 18"]


def test_copies_of_a_text_stay_on_one_side_whatever_their_labels():
    rows = [f"{word} {n},{'ab'[n % 2]}" for n in range(20) for word in ("Bird", "bird")]
    rows += [f"bird {n},only {n}" for n in range(0, 20, 3)]
    source = Source("\n".join(["said,kind", *rows]).encode())
    texts, examples = read_texts(source, "said", "kind", MLP)
    learnt = {texts[at].lower() for at in examples.training}
    assert learnt.isdisjoint(texts[at].lower() for at in examples.validation)
    assert len(set(examples.targets[examples.training])) == len(examples.labels)


@pytest.mark.parametrize("columns", [2, 8])
def test_every_one_of_a_few_cases_is_learnt(columns):
    """Rows agree here because there is little to choose from, and not because they were copied."""
    cases = [[f"v{n // 3}", *[f"w{n}"] * (columns - 1)] for n in range(9)]
    header = ",".join(["kind", *(f"c{at}" for at in range(columns))])
    rows = [",".join([f"k{n % 2}", *case]) for n, case in enumerate(cases)] * 20
    data = read("\n".join([header, *rows]))
    assert (len(set(data.training % 9)), data.notes) == (9, [])


def test_a_rare_class_that_was_oversampled_is_validated_on_other_rows():
    points = np.random.default_rng(0).normal(size=(105, 6)).round(4)
    rows = [",".join(["no" if n < 100 else "yes", *map(str, x)]) for n, x in enumerate(points)]
    rows += rows[100:] * 19
    data = read("\n".join(["kind,a,b,c,d,e,f", *rows]))
    assert {rows[at] for at in data.training}.isdisjoint(rows[at] for at in data.validation)


def test_rows_that_agree_by_chance_are_no_copies():
    choices = np.random.default_rng(0).integers(0, 8, (600, 2))
    assert read("kind,a,b\n" + "".join(f"{a < b},x{a},y{b}\n" for a, b in choices)).notes == []


def test_the_seed_decides_the_weights():
    data = read(CLEAN)
    first, again, other = (
        train(data, replace(QUICK, seed=s)).module.network[0].weight for s in (1, 1, 2)
    )
    assert first.equal(again)
    assert not first.equal(other)


def test_training_stops_early_and_keeps_the_best_epoch():
    data = read(CLEAN)  # its size says nothing of its kind, so a large network soon overfits
    rates = []
    with register_optimizer_step_pre_hook(lambda x, *_: rates.append(x.param_groups[0]["lr"])):
        trained = train(data, replace(MLP, epochs=500, patience=3))
    losses = trained.losses
    assert len(losses) == trained.best_epoch + 3 < 500
    logits = trained.module(torch.from_numpy(data.items[data.validation])).detach()
    kept = torch.nn.functional.cross_entropy(logits, torch.tensor(data.targets[data.validation]))
    assert float(kept) == pytest.approx(min(losses))
    assert all(a > b for a, b in pairwise(rates))
    assert rates[0] == MLP.learning_rate


@pytest.mark.parametrize(("activation", "variance"), [("gelu", 2 / 200), ("tanh", 2 / 800)])
def test_the_initialisation_suits_the_activation(activation, variance):
    torch.manual_seed(0)
    module = build_module(replace(MLP, hidden=(600,), activation=activation), (200,), 2)
    assert module[0].weight.var().item() == pytest.approx(variance, rel=0.03)


@pytest.mark.slow
def test_a_small_table_is_learned_as_well_as_a_linear_model_learns_it():
    frame = load_iris(as_frame=True).frame
    data = read_table(frame[::2].to_csv(index=False).encode(), "target", MLP)
    x = read_csv(data.input, frame[1::2].to_csv(index=False).encode())
    peer = LinearDiscriminantAnalysis().fit(data.items[data.training], data.targets[data.training])
    winners = train(data, MLP).module(torch.from_numpy(x)).argmax(1).numpy()
    assert (winners == frame.target[1::2]).mean() >= peer.score(x, frame.target[1::2]) - 0.02


@pytest.mark.slow
def test_what_no_line_divides_is_learned_too():
    points = np.random.default_rng(0).uniform(-1, 1, (400, 2))
    data = read("kind,x,y\n" + "".join(f"{x * y > 0},{x:.4f},{y:.4f}\n" for x, y in points))
    confusion = train(data, replace(MLP, epochs=20)).confusion
    assert confusion.trace() / confusion.sum() > 0.9
