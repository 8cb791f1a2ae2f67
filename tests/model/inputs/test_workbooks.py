"""Formulas and merged cells, whose values are not where a plain cell's are."""

import io
import zipfile
from datetime import date, datetime, time

import openpyxl
import pytest
from openpyxl.cell.rich_text import CellRichText, TextBlock
from openpyxl.cell.text import InlineFont
from openpyxl.descriptors import base
from openpyxl.xml.constants import SHARED_STRINGS, SHEET_MAIN_NS

from pipit_model.inputs.errors import InputError
from pipit_model.inputs.sheets import Source
from pipit_model.inputs.table_files import TablePart
from pipit_model.training.recipe import MLP
from pipit_model.training.table_data import read_table

HEADER = ["kind", "town", "mass"]
ROWS = [[f"k{n % 2}", ("Bern", "Oslo")[n // 3], str(n)] for n in range(6)]
STORED_BY_A_SPREADSHEET = (' fullCalcOnLoad="1"', "")


def saved(rows, merged=(), edits=()):
    """`edits` are replacements in the XML, for what openpyxl would not write."""
    book = openpyxl.Workbook()
    for row in rows:
        book.active.append(row)
    for cells in merged:
        book.active.merge_cells(cells)
    book.save(plain := io.BytesIO())
    with zipfile.ZipFile(plain) as archive:
        parts = {name: archive.read(name).decode() for name in archive.namelist()}
    parts = {
        name: xml.replace("<v></v>", "<v/>").replace(" />", "/>") for name, xml in parts.items()
    }
    for old, new in edits:
        assert old in "".join(parts.values())
        parts = {name: xml.replace(old, new) for name, xml in parts.items()}
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        for name, xml in parts.items():
            archive.writestr(name, xml)
    return file.getvalue()


def read(data, names=HEADER):
    table = TablePart.read(Source(data, most_bytes=100_000), names)
    by_column, faults = table.select(dict.fromkeys(names, "category"))
    assert not faults
    return list(map(list, zip(*by_column, strict=True)))


def with_formula(*edits):
    return saved([HEADER, *ROWS, ["k0", "Rome", "=3+4"]], edits=edits)


@pytest.mark.parametrize("stored", ["<v/>", "", "<v>0</v>"], ids=["openpyxl", "none", "XlsxWriter"])
def test_a_formula_without_its_value_is_refused_by_name(stored):
    data = with_formula(("<v/>", stored))
    for use in (lambda: read(data), lambda: read_table(data, "kind", MLP)):
        with pytest.raises(InputError, match=r"cell C8 holds a formula .* spreadsheet.* save it"):
            use()


def test_a_formula_that_nothing_reads_does_no_harm():
    assert read(with_formula(), HEADER[:2])[-1] == ["k0", "Rome"]
    assert read_table(with_formula(), "kind", MLP, ignore=["mass"]).input.names == ("town",)


@pytest.mark.parametrize(
    ("edits", "value"),
    [
        ([("<v/>", "<v>7</v>")], "7"),
        ([("<v/>", "<v>0</v>"), STORED_BY_A_SPREADSHEET], "0"),
        ([('r="C8"', 'r="C8" t="str"'), STORED_BY_A_SPREADSHEET], ""),
    ],
)
def test_a_formula_gives_its_stored_value(edits, value):
    assert read(with_formula(*edits))[-1] == ["k0", "Rome", value]


def test_each_type_of_cell_reads_as_the_sheet_shows_it():
    shown = {
        "-7": -7,
        "1e-07": 1e-7,
        "True": True,
        "2024-02-29": date(2024, 2, 29),
        "2024-02-29 13:30:00": datetime(2024, 2, 29, 13, 30),
        "13:30:00": time(13, 30),
        "#N/A": "#N/A",
        "two lines": "two_x000D_\nlines",
        "half bold": CellRichText("half ", TextBlock(InlineFont(b=True), "bold")),
    }
    data = saved([HEADER, *(["k", "t", value] for value in shown.values())])
    assert [row[2] for row in read(data)] == list(shown)


def test_shared_strings_are_read_without_their_pronunciation():
    inline = '<c r="B2" t="inlineStr"><is><t>Bern</t></is></c>'
    kind = f'<Override PartName="/xl/texts.xml" ContentType="{SHARED_STRINGS}"/></Types>'
    data = saved([HEADER, ROWS[0]], edits=[(inline, '<c t="s"><v>1</v></c>'), ("</Types>", kind)])
    texts = "<si><t>no</t></si><si><t>東京</t><rPh><t>トウキョウ</t></rPh></si>"
    with zipfile.ZipFile(file := io.BytesIO(data), "a") as archive:
        archive.writestr("xl/texts.xml", f'<sst xmlns="{SHEET_MAIN_NS}">{texts}</sst>')
    assert read(file.getvalue()) == [["k0", "東京", "0"]]


def test_a_merged_cell_has_its_value_in_each_of_its_rows():
    last = ["k0", "", "9"]
    assert read(saved([HEADER, *ROWS, last], ["B2:B4", "B5:B7"])) == [*ROWS, last]


def test_a_merged_title_and_a_header_of_two_rows():
    top = [["Birds by kind"], [], ["kind", "Measured"], [None, "town", "mass"]]
    data = saved([*top, *ROWS], ["A1:C2", "A3:A4", "B3:C3"])
    assert read(data) == ROWS
    assert read_table(data, "kind", MLP).input.names == ("town", "mass")


def test_a_range_to_the_end_of_the_sheet_costs_only_the_rows_that_are_there():
    data = saved([HEADER, *ROWS], ["C5:C7"], [("C5:C7", "C5:XFD1048576")])
    assert [row[2] for row in read(data)] == ["0", "1", "2", "3", "3", "3"]


def test_a_merged_text_counts_towards_the_limit_in_each_row():
    rows = [HEADER, ["k0", "a" * 10_000, 1], *[["k1", None, 2]] * 20]
    with pytest.raises(InputError, match="unpacks to more than the limit"):
        read(saved(rows, ["B2:B22"]))


def test_a_lack_of_memory_is_not_blamed_on_the_file(monkeypatch):
    class TooLarge:
        def __init__(self, value):
            raise MemoryError

    data = saved([HEADER])
    # openpyxl turns whatever is raised while it converts an attribute into a TypeError.
    monkeypatch.setattr(
        base, "_convert", lambda _, value, real=base._convert: real(TooLarge, value)
    )
    with pytest.raises(MemoryError):
        read(data)
