"""What training makes of the columns that real tables have."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

from pipit_model.inputs.errors import InputError
from pipit_model.training.recipe import MLP, TrainingError
from pipit_model.training.table_data import read_table
from tests.support.tables import encode

COUNT = 200
N = np.arange(COUNT)
NOISE = np.random.default_rng(0).permutation(COUNT)
REMARKS = ["Nest was never seen full.", "Too little blood to test.", "", "", "", ""]


def read(name, values, **options):
    frame = pd.DataFrame({"kind": N % 2, "size": N / 7, name: list(values)})
    return read_table(frame.to_csv(index=False).encode(), "kind", MLP, **options)


@pytest.mark.parametrize(
    ("name", "values", "use"),
    [
        ("PassengerId", N + 1, "left out"),
        ("passengerid", NOISE * 997, "left out"),
        ("line", NOISE + 5000, "left out"),
        ("Sample Number", N % 70, "left out"),
        ("Ticket", [f"PC {n}" if n % 4 == 0 else 17000 + n % 150 for n in NOISE], "left out"),
        ("Name", [f"Smith, Mr. A{n}" for n in N], "left out"),
        ("Comments", [REMARKS[n % 6] for n in N], "left out"),
        ("said", [f"It was bird {n} today" if n < 9 else "all was well" for n in N], "left out"),
        ("store_id", N % 3, "3 categories: 0, 1, 2"),
        ("Dependents", [("0", "1", "2", "3+")[n % 4] for n in NOISE], "4 categories: 0, 1, 2, 3+"),
        ("income", NOISE**2 + 20_000, "numbers"),
        ("paid", NOISE % 30, "numbers, 0 to 29"),
        ("number of children", N % 4, "numbers, 0 to 3"),
        ("fat", [f"{10 + n % 9}%" for n in NOISE], "percentages, 10% to 18%"),
        ("price", [f"${1000 + n % 9:,}" for n in NOISE], "amounts in $, 1000 to 1008"),
        ("bill", [f"{30 + n / 10} mm" for n in NOISE], "amounts in mm, 30"),
        ("heat", [f"{n % 9 - 4}°C" for n in NOISE], "amounts in °C, -4 to 4"),
        ("wide", [f"\uff11{n % 9}\uff0e\uff15℃" for n in NOISE], "amounts in ℃, 10.5 to 18.5"),
        ("mass", [f"{3000 + n % 9:,}.0 g" if n else 3000 for n in NOISE], "amounts in g, 3000"),
        ("term", [("1 month", "36 months")[n % 2] for n in NOISE], "amounts in month"),
        ("Depth (m)", [n % 9 if n > 5 else f"{n} m" for n in NOISE], "amounts in m, 0 to 8"),
        ("place", [("1st", "2nd", "3rd", "4th")[n % 4] for n in NOISE], "4 categories"),
        ("seat", [f"{n % 7}{'AB'[n % 2]}" for n in NOISE], "14 categories"),
        ("seen", [f"{10 + n % 9}/03/21" for n in NOISE], "dates, 2021-03-10 to 2021-03-18"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_column_is_used_as_what_it_is(name, values, use):
    data = read(name, values)
    assert dict(data.uses)[name].startswith(use)
    assert (name in data.input.names) == (use != "left out") == (not data.notes)


def test_use_overrules_the_guess():
    assert read("line", N, use=["line"]).input.names == ("size", "line")


def test_what_a_table_does_not_settle_is_asked():
    days = [f"{1 + n % 9}/10/2021" for n in NOISE]
    with pytest.raises(InputError, match="--dates day-first"):
        read("seen", days)
    assert dict(read("seen", days, day_first=True).uses)["seen"].endswith("01 to 2021-10-09")
    for odd in ("5", "$5"):
        with pytest.raises(InputError, match=r"row 200 \(line 201\).* has another unit than '5%'"):
            read("fat", ["5%"] * 199 + [odd])


def test_new_categories_and_far_values_are_pointed_out_and_do_no_harm():
    table = read("town", ["Bern"] * 150 + ["Bonn"] * 50).input
    size, town = table.columns
    rows = [[5, "Bern"], [5, "Oslo"], [1e9, "Bonn"], [size.bounds[1], "Bonn"]]
    encoded = table.read_rows(rows)
    assert not encoded.errors
    assert list(encoded.warnings) == [2, 3, 1]
    assert encoded.warnings[1] == ["column 'town': 'Oslo' was not seen in training"]
    assert "column 'size': 1e+09 is far outside the " in encoded.warnings[2][0]
    assert encoded.values[1, 1:] == pytest.approx([0.75, 0.25], abs=0.05) == town.fill
    assert encoded.values[2].tolist() == encoded.values[3].tolist()


def test_a_row_of_nothing_but_gaps_is_left_out_with_a_note():
    rows = "".join(f"{n},{n % 2},{'NA' if n == 7 else n % 5}\n" for n in N)
    data = read_table(f"id,kind,size\n{rows}".encode(), "kind", MLP)
    assert len(data.items) == len(data.targets) == COUNT - 1
    assert (
        data.notes[0] == "rows without a value to learn from are left out: 1, the first on line 9"
    )


def test_a_measurement_is_never_read_in_another_unit():
    with pytest.raises(InputError, match=r"has another unit than '\d+ (g|kg)'"):
        read("mass", [f"{n + 1} {'g' if n % 9 else 'kg'}" for n in N])
    with pytest.raises(InputError, match="expected a number, got '5 kg'"):
        read("mass", [*(N[1:] % 50), "5 kg"])
    in_grams = read("mass", [f"{n % 50} g" for n in N]).input
    assert encode(in_grams, [[1, "20g"]]).tolist() == encode(in_grams, [[1, 20]]).tolist()
    with pytest.raises(InputError, match="expected an amount in g, got '5 kg'"):
        encode(in_grams, [[1, "5 kg"]])
    named = read("mass_g", N % 50).input
    assert list(named.read_rows([[1, "20 g"], [1, "5 kg"]]).errors) == [1]


@pytest.mark.parametrize(
    ("values", "far", "near"),
    [
        (2700 + N % 37 * 100, [5.2, -500, 9000], [2000, 7000]),
        (20_000 + N % 50 * 20_000, [55, -1], [10_000]),
        (N % 50 * 200, [-1, -999], [0]),
        (N % 50 - 10, [-50], [-20]),
    ],
)
def test_a_value_that_is_likely_a_slip_gets_a_warning(values, far, near):
    table = read("x", values).input
    for value in far + near:
        assert bool(table.read_rows([[1, value]]).warnings) == (value in far), value


@pytest.mark.parametrize("values", [N % 90 / 2, 170 + N % 55, [f"{n % 90} mm" for n in N]])
def test_a_measurement_is_refused_as_the_label(values):
    data = pd.DataFrame({"kind": N % 2, "length": values}).to_csv(index=False).encode()
    with pytest.raises(TrainingError, match=r"does no regression.*--numbered-classes"):
        read_table(data, "length", MLP)
    assert len(read_table(data, "length", replace(MLP, numbered_classes=True)).labels) > 50


def test_numbered_classes_of_a_fair_size_need_no_flag():
    data = pd.DataFrame({"size": N / 7, "letter": N % 26}).to_csv(index=False).encode()
    assert len(read_table(data, "letter", MLP).labels) == 26
