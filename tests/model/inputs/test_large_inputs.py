"""Tables are read in parts, with the result of the whole, and pictures as Pillow shows them."""

import io

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageOps

from pipit_model.classifiers.table_input import TableInput
from pipit_model.classifiers.tables import CategoryColumn, NumberColumn
from pipit_model.inputs import cells, pictures
from pipit_model.inputs.errors import InputError
from pipit_model.inputs.table_files import TableFile
from tests.support.tables import encode, read_csv

TABLE = TableInput((NumberColumn("a"), CategoryColumn("b", ("x", "y"))))


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("name", ["nearest", "bilinear", "lanczos"])
def test_a_picture_is_what_pillow_makes_of_it(orientation, name):
    exif, file = Image.Exif(), io.BytesIO()
    exif[0x0112] = orientation
    noise = np.random.default_rng(0).integers(0, 256, (53, 71, 4), np.uint8)
    Image.fromarray(noise).save(file, "PNG", exif=exif)
    front = ImageOps.exif_transpose(Image.open(file))
    page = Image.new("RGB", front.size, "white")
    page.paste(front, mask=front)
    expected = np.asarray(page.resize((17, 12), pictures.FILTERS[name])).transpose(2, 0, 1)
    own = pictures.ImageInput((3, 12, 17), (12, 17), name, (0, 0, 0), (1 / 255,) * 3)
    np.testing.assert_allclose(own.decode(file.getvalue()), expected, atol=1e-3)


def in_parts(data):
    parts = TableFile(data, TABLE.names).parts(most_rows=2)
    return np.concatenate([TABLE.read_part(part).whole() for part in parts])


def test_a_later_part_settles_the_decimal_mark():
    assert in_parts(b"a;b\n1.250;x\n2;x\n3;y\n0,5;y\n")[:, 0].tolist() == [1250, 2, 3, 0.5]


def test_rows_are_numbered_across_parts():
    with pytest.raises(InputError, match=r"row 3 \(line 5\), column 'b'"):
        in_parts(b"a,b\n1,x\n\n2,y\n3,z\n")


@pytest.mark.parametrize(
    ("cell", "cause"),
    [
        ("1" * 131_000 + "x", "expected a number, got '111"),
        ("a" + "\u0301" * 65_000 + "\u0316" * 65_000, "expected a number, got 'a"),
        ("1" * 131_073, "131,073 characters; the limit is 131,072"),
    ],
    ids=["digits", "accents", "too long"],
)
def test_a_long_cell_is_refused(cell, cause):
    """The first two took minutes."""
    with pytest.raises(InputError, match=f"row 1, column 'a': .*{cause}"):
        encode(TABLE, [[cell, "x"]])


@pytest.mark.parametrize("unit", [b"ab,", b'"' + b"a" * 99 + b'\n",'])
def test_a_row_has_a_limit_over_all_its_lines(unit):
    with pytest.raises(InputError, match="the row has more than the limit of 2,000,000"):
        read_csv(TABLE, b"a,b\n" + unit * (2_100_000 // len(unit)))


@settings(max_examples=500)
@given(st.text("019.e+-", max_size=7))
def test_a_plain_number_is_what_python_reads(text):
    try:
        expected = float(text)
    except ValueError:
        expected = None
    assert cells.parse_number(text) == expected


@given(st.floats(-1e15, 1e15), st.sampled_from([",.", ".,", " ,", "'."]))
def test_a_grouped_number_is_read_in_any_country(number, marks):
    text = f"{number:,.2f}".translate(str.maketrans(",.", marks))
    assert cells.parse_number(text) == float(f"{number:.2f}")
