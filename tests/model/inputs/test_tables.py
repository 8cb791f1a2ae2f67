import numpy as np
import pandas as pd
import pytest

from pipit_model.classifiers.table_input import NO_VALUE, TableInput
from pipit_model.classifiers.tables import CategoryColumn, DateColumn, NumberColumn
from pipit_model.inputs.errors import InputError
from pipit_model.inputs.sheets import Source
from pipit_model.inputs.table_files import TablePart
from tests.support.tables import encode, read_csv

TABLE = TableInput(
    (
        NumberColumn("length", mean=1, std=2, fill=3),
        CategoryColumn("town", ("Bern", "Zürich", None)),
        NumberColumn("body_mass"),
    )
)
EXPECTED = [[0.25, 0, 1, 0, 3750], [1, 0, 0, 1, -2], [0, 1, 0, 0, 0.5]]
CLEAN = "length,town,body_mass\n1.5,Zürich,3750\nNA,,-2\n1,Bern,0.5\n"
EUROPEAN = CLEAN.replace(",", ";").replace(".", ",")
SAVED_AS = {
    "clean": CLEAN.encode(),
    "decimal commas": EUROPEAN.encode(),
    "thousands points": EUROPEAN.replace("3750", "3.750").encode(),
    "thousands commas": CLEAN.replace("3750", '"3,750"').encode(),
    "tabs": CLEAN.replace(",", "\t").encode(),
    "BOM": CLEAN.encode("utf-8-sig"),
    "CRLF": CLEAN.replace("\n", "\r\n").encode(),
    "CR": CLEAN.replace("\n", "\r").encode(),
    "UTF-16": CLEAN.encode("utf-16"),
    "title": ("Town,,\nMeasured in May, 2024\n\n" + CLEAN).encode(),
    "empty rows": CLEAN.replace("\n", "\n\n,,\n").encode(),
    "repeated header": CLEAN.replace("NA,", "length,town,body_mass\nNA,").encode(),
    "spaces": CLEAN.replace(",", " , ").encode(),
    "letter case": CLEAN.upper().replace("_", " ").encode(),
    "no header": CLEAN.partition("\n")[2].encode(),
    "no header, decimal commas": EUROPEAN.partition("\n")[2].encode(),
    "reordered": "id,body_mass,town,length\n1,3750,Zürich,1.5\n2,-2,,\n3,.5,Bern,1".encode(),
}


@pytest.mark.parametrize("form", SAVED_AS)
def test_a_file_gives_the_clean_files_result(form):
    np.testing.assert_array_equal(read_csv(TABLE, SAVED_AS[form]), EXPECTED)


def test_a_file_in_a_named_encoding_gives_it_too():
    part = TablePart.read(Source(CLEAN.encode("cp1252"), "cp1252"), TABLE.names)
    np.testing.assert_array_equal(TABLE.read_part(part).whole(), EXPECTED)


def test_a_result_names_every_gap_that_was_filled():
    numbers = [NumberColumn(name, fill=1) for name in "abcd"]
    others = DateColumn("e", fill=1), CategoryColumn("f", ("x",)), CategoryColumn("g", ("x", None))
    whole = [1, 1, 1, 1, "2024-01-01", "x", "x"]
    rows = [whole, [*whole[:6], None], ["?", *whole[1:]], [None, "", "NA", np.nan, None, None, "x"]]
    encoded = TableInput((*numbers, *others)).read_rows(rows)
    assert not encoded.errors
    assert encoded.warnings == {
        2: ["column 'a': the gap was filled in"],
        3: ["the row has 6 gaps, which were filled in: 'a', 'b', 'c', 'd', 'e', 'f'"],
    }


def test_a_row_without_any_value_is_an_error_in_its_place():
    table = TableInput((NumberColumn("size", fill=1), CategoryColumn("town", ("Oslo", "Na", None))))
    rows = [["-", "Oslo"], ["-", None], [2, ""], ["NA", "n/a"], [None, "Na"]]
    assert table.read_rows(rows).errors == {1: NO_VALUE, 3: NO_VALUE}
    nulls = pd.DataFrame({"size": [1, None, 2, None], "town": ["Oslo", None, None, None]})
    encoded = table.read_part(TablePart.read(nulls.to_parquet(), table.names))
    assert (len(encoded.values), encoded.errors) == (4, {1: NO_VALUE, 3: NO_VALUE})


def test_a_word_that_a_stored_model_learnt_as_its_gap_is_still_read():
    table = TableInput(
        (CategoryColumn("pain", ("mild", None)), CategoryColumn("salt", ("K", None)))
    )
    encoded = table.read_rows([["none", "Na"], [None, ""]])
    assert encoded.values[0].tolist() == [0, 1, 0, 1]
    assert (encoded.errors, encoded.warnings) == ({1: NO_VALUE}, {})


def test_lists_and_dicts_give_the_same():
    rows = [
        [1.5, "Zürich", "3750"],
        {"town": None, "Body Mass": -2, "LENGTH": None, "id": 7},
        np.array([1, " bern", 0.5], object),
    ]
    features = encode(TABLE, rows)
    assert features.dtype == np.float32
    np.testing.assert_array_equal(features, EXPECTED)


def test_a_numeric_code_finds_its_category():
    table = TableInput((CategoryColumn("class", ("1", "2")), NumberColumn("n")))
    assert encode(table, [[2.0, 0], [1, 0], [None, 0]])[:, :2].tolist() == [[0, 1], [1, 0], [0, 0]]


def test_a_category_may_be_spelled_like_a_gap():
    table = TableInput((CategoryColumn("pain", ("none", "-", "mild", None)),))
    rows = [["none"], ["None"], ["-"], ["NA"], [None], [float("nan")]]
    assert encode(table, rows).argmax(axis=1).tolist() == [0, 0, 1, 3, 3, 3]


@pytest.mark.parametrize("header", [b"0,1\n", b"2024,\n0,1\n", b""])
def test_a_row_is_not_taken_for_a_header_of_numbers(header):
    table = TableInput((NumberColumn("0"), NumberColumn("1")))  # pandas' default names
    assert read_csv(table, header + b"5,6\n0,1\n7,8\n").tolist() == [[5, 6], [0, 1], [7, 8]]


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ([1, "Bern"], "row 2 has 2 cells and ends before column 'body_mass'; expected 3"),
        ([1, "Bern", 2, 3], "row 2 has 4 cells"),
        ([1e39, "Bern", 2], "row 2, column 'length': expected a number that fits float32"),
        ([10**400, "Bern", 2], "row 2, column 'length': expected a number that fits float32"),
        (["long", "Bern", 2], "row 2, column 'length': expected a number, got 'long'"),
        ([True, "Bern", 2], "row 2, column 'length': expected a number, got True"),
        ([[1], "Bern", 2], r"row 2, column 'length': expected a number, got \[1\]"),
        (["1,234", "Bern", 2], "row 2, column 'length': the comma in '1,234' is ambiguous"),
        ([1, "Bonn", 2], "row 2, column 'town': expected one of 'Bern', 'Zürich'; got 'Bonn'"),
        ([1, "Bern", float("nan")], "row 2, column 'body_mass': .* takes no gaps"),
        ({"lenght": 1, "town": "Bern", "body_mass": 2}, "row 2 lacks the column 'length'"),
        (5, "row 2 is 5; expected a list"),
    ],
)
def test_a_bad_row_is_named(row, cause):
    with pytest.raises(InputError, match=cause):
        encode(TABLE, [[1, "Bern", 2], row])


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "empty"),
        (b"length,town,body_mass\n", "no rows"),
        (b"length,town\n1,Bern", "lacks the column 'body_mass'"),
        (b"length,town,body_mass\n\n1,Bern", "line 3 has 2 cells and ends before column 'body_"),
        (b"length,town,body_mass\n1,5,Bern,2", "line 2 has 4 cells"),
        (b"length,town,body_mass\n1e39,Bern,2", r"row 1 \(line 2\), column 'length'"),
        (b"length;town;body_mass\n1;Bern;3.750", "column 'body_mass': '3.750' may have a decimal"),
        (b"length,town,body_mass,town\n1,Bern,2,Bern", "2 and 4 are both named 'town'"),
        (b"length,town,body_mass\n1,Bern\0,2\n", "line 2 holds a NUL"),
        (b"PK\x03\x04\x14\x00\x00\x00\x08\x00\xff", "not text"),
    ],
)
def test_a_bad_file_names_the_cause(data, cause):
    with pytest.raises(InputError, match=cause):
        read_csv(TABLE, data)


def test_lists_of_numbers_get_the_features_that_named_cells_get():
    table = TableInput((NumberColumn("a", 0.1, 3.0), NumberColumn("b", -2.0, 0.7, fill=5.0)))
    for rows in ([[1, 2.5], [-3e20, 0]], [[1, float("nan")]]):
        named = [dict(zip("ab", row, strict=True)) for row in rows]
        np.testing.assert_array_equal(encode(table, rows), encode(table, named))
    for cell in (True, 10**400, 3e38):
        with pytest.raises(InputError, match="row 1, column 'b'"):
            encode(table, [[1, cell]])


def test_the_header_of_other_columns_is_no_bad_row_to_be_skipped():
    table = TableInput((NumberColumn("a"), NumberColumn("b")))
    with pytest.raises(InputError, match="lacks the columns 'a', 'b'; it has 'c', 'd'"):
        table.read_part(TablePart.read(b"c,d\n1,2\n", table.names))
    assert list(table.read_part(TablePart.read(b"c,2\n1,2\n", table.names)).errors) == [0]
