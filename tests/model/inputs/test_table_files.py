"""Tables as people, spreadsheets and pandas save them."""

import csv
import io
import re
import sys
import zipfile
from datetime import date, datetime

import openpyxl
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pipit_model.classifiers.table_input import TableInput
from pipit_model.classifiers.tables import DateColumn, NumberColumn
from pipit_model.inputs import dates
from pipit_model.inputs.errors import InputError, InputTooLargeError
from pipit_model.inputs.sheets import Source
from pipit_model.inputs.table_files import TableFile
from tests.support.tables import read_csv

HEADER = ["kind", "mass", "length", "town", "note"]
ROWS = [[f"k{n % 3}", str(100 + n), f"{n}.5", "Bern", "ok"] for n in range(12)]
CLEAN = "".join(",".join(row) + "\n" for row in [HEADER, *ROWS])


def read(data, names=("kind",), **how):
    file = TableFile(Source(data.encode() if isinstance(data, str) else data, **how), names)
    return list(file), file.notes


def rows_of(data, **how):
    return [own.cells for own in read(data, **how)[0]]


@pytest.mark.parametrize(
    ("text", "note"),
    [
        (CLEAN + "Total,1266,72,,\n", "line 14 is left out as a total"),
        (CLEAN + "Total,1266,72,,\nAverage,105.5,6,,\n", "line 15"),
        (CLEAN + "\nSource: a survey, in May\n", "'Source: a survey'"),
        (CLEAN + ",,,,\n* weighed in grams,,,,\n", "line 15"),
        ("Dataset,Birds\nGrouped by,Kind\n\n" + CLEAN, "above the header on line 4"),
    ],
    ids=["total", "statistics", "footer", "padded footer", "title with the label's name"],
)
def test_what_is_not_a_row_is_left_out_with_a_note(text, note):
    records, notes = read(text)
    assert [own.cells for own in records] == ROWS
    assert note in " ".join(notes)


@pytest.mark.parametrize("last", ["Total,105,3.5,Bern,ok", "k1,,,,", "Average,1,2,,"])
def test_a_row_that_only_looks_like_a_footer_stays(last):
    assert rows_of(CLEAN + last) == [*ROWS, last.split(",")]


def test_texts_without_labels_are_no_footer():
    rows = [[f"What a lovely bird: number {n}", ""] for n in range(5)]
    assert rows_of("text,kind\n" + "\n".join(map(",".join, rows))) == rows


@pytest.mark.parametrize("strays", [[3], [3, 8], [3, 4, 5], [0, 10]])
@pytest.mark.parametrize("cell", ['"shy bird', '"'])
def test_an_open_quote_costs_only_its_own_row(strays, cell):
    lines = [",".join([*row[:4], cell if at in strays else "ok"]) for at, row in enumerate(ROWS)]
    records, _ = read("\n".join([",".join(HEADER), *lines, ""]))
    assert [own.cells[:4] for own in records] == [row[:4] for row in ROWS]
    faults = {at: own.fault for at, own in enumerate(records) if own.fault}
    assert list(faults) == strays
    assert f"line {strays[0] + 2} opens a quote" in str(faults[strays[0]])


@pytest.mark.parametrize(
    "texts",
    [
        ['"Best film of the year, he said', "Win a prize now", 'The screen is 15"', "See you"],
        ['"Soon" is not a time', '"Never', '"Yes" or "no"', '"He said "hi" to me"', '"'],
    ],
)
@pytest.mark.parametrize("form", ["k{0}\t{1}", "{1}\tk{0}"])
def test_a_tsv_file_without_quoting_gives_its_texts_as_typed(texts, form):
    lines = [form.format(at % 2, text) for at, text in enumerate(texts)]
    records, _ = read("\n".join([form.format("ind", "text"), *lines, ""]))
    assert [(own.cells, own.fault) for own in records] == [(x.split("\t"), None) for x in lines]


@pytest.mark.parametrize(
    ("cell", "text"),
    [
        ('"Soon" is', '"Soon" is'),
        ('"Well, no" he said', '"Well, no" he said'),
        ('"a, ""b""" ', 'a, "b"'),
        (r'"a \"b\", c"', 'a "b", c'),
    ],
)
def test_a_cell_loses_only_the_quotes_that_enclose_it(cell, text):
    assert rows_of(f'kind,text,more\n"a",{cell},\n') == [["a", text, ""]]


def test_two_stray_quotes_in_a_narrow_file_swallow_no_rows():
    records, _ = read('kind,text\nham,"Best film\nspam,Win now\nham,It is 15"\n')
    assert [bool(record.fault) for record in records] == [True, False, False]
    records, _ = read('kind\ttext\nham\t"Best film\nspam\nham\tIt is 15"\n')
    assert [bool(record.fault) for record in records] == [False, True, False]


@pytest.mark.parametrize(
    "text",
    [
        'kind\ttext\na\t"Order\npears\t3"\nb\tok\n',
        'kind\ttext\n1\t"Steps\n1\tboil"\nb\tok\n',
        'text\tkind\n"Best film\tham\nIt is 15"\teggs\nok\tb\n',
        'kind,text\nham,"Best film\nspam,It is 15"\nb,ok\n',
        'kind,text\nham, "Best film\nspam, It is 15"\nb, ok\n',
        'text;kind\n"Лучший фильм;да\nЭкран 15";нет\nok;b\n',  # noqa: RUF001
    ],
)
def test_lines_that_may_be_rows_or_one_cell_are_refused(text):
    (doubtful, last), _ = read(text)
    assert re.match(r"the row on line 2 .* line 3 closes.* remove the two", str(doubtful.fault))
    assert (last.line, last.fault) == (4, None)
    records, _ = read(text.replace('"', ""))
    assert [record.fault for record in records] == [None] * 3


@pytest.mark.parametrize("delimiter", ",;\t")
def test_a_doubtful_cell_is_one_in_a_row_of_quoted_cells_or_below_another_long_cell(delimiter):
    text = f"Order\npears{delimiter}3"
    for texts, quoting in ([text], csv.QUOTE_ALL), (["two\nlines", text], csv.QUOTE_MINIMAL):
        frame = pd.DataFrame({"kind": "a", "text": texts})
        records, _ = read(frame.to_csv(sep=delimiter, index=False, quoting=quoting))
        assert (records[-1].cells, records[-1].fault) == (["a", " ".join(text.split())], None)


@pytest.mark.parametrize("ending", ["\n", "\r\n"])
@pytest.mark.parametrize(
    "text",
    [
        "12 High Street\nBern, Switzerland",
        "Dear Ada,\nthank you,\nBob",
        "Good\n2, maybe 3 stars",
        "Tall, dark\n\nand, well, 很好",
        "Order\nthese\npears,3",
    ],
)
@pytest.mark.parametrize("delimiter", ",\t")
def test_addresses_and_reviews_stay_one_cell(text, delimiter, ending):
    text = text.replace(",3", f"{delimiter}3")
    for columns in ({"kind": "1", "text": [text]}, {"text": [text], "kind": "1"}):
        frame = pd.DataFrame(columns)
        [record], _ = read(frame.to_csv(sep=delimiter, index=False, lineterminator=ending))
        assert (sorted(record.cells), record.fault) == (["1", " ".join(text.split())], None)


def test_a_tsv_file_that_a_program_quoted_may_repeat_a_label_in_a_cell():
    data = 'kind\ttext\nBob\t"two\nlines"\nBob\t"hi\nBob\tbye"\n'
    assert rows_of(data) == [["Bob", "two lines"], ["Bob", "hi Bob bye"]]


def test_what_pandas_quoted_in_a_tsv_file_comes_back():
    texts = ['"Soon" is', "two\nlines", "def f():\n\treturn 1", "a\nb\n\tc", "a\tb", '15"']
    data = pd.DataFrame({"kind": "a", "text": texts}).to_csv(sep="\t", index=False)
    assert rows_of(data) == [["a", " ".join(text.split())] for text in texts]


@given(
    st.lists(
        st.lists(st.text('ab,"\n ', max_size=8), min_size=2, max_size=2), min_size=1, max_size=5
    )
)
def test_what_a_csv_writer_quoted_comes_back(rows):
    rows = [["x", *row] for row in rows]
    file = io.StringIO()
    csv.writer(file, quoting=csv.QUOTE_ALL).writerows([["kind", "a", "b"], *rows])
    records, _ = read(file.getvalue())
    assert [x.cells for x in records] == [[" ".join(cell.split()) for cell in row] for row in rows]
    assert not any(record.fault for record in records)


@pytest.mark.parametrize(
    ("encoding", "said"),
    [
        ("cp1251", "Эта птица живёт на краю моря, и её можно увидеть только летом"),
        ("gb18030", "这种鸟生活在海边 我们只有在夏天的时候才可以看到它们"),
        ("cp932", "この鳥は海の近くに住んでいて、夏にだけ見ることができます"),
    ],
)
def test_an_older_encoding_that_is_plain_to_see_is_found_and_named(encoding, said):
    records, [note] = read(CLEAN.replace("ok", f'"{said}"').encode(encoding))
    assert [record.cells[-1] for record in records] == [said] * len(ROWS)
    assert encoding in note


@pytest.mark.parametrize(
    ("encoding", "cell"),
    [
        *(("cp1252", cell) for cell in ("España", "Tromsø", "£5", "20°C", "Zürich", "5 €")),
        *[("cp1250", "Łódź"), ("cp1254", "Iğdır"), ("cp1253", "Αθήνα"), ("mac-roman", "Genève")],  # noqa: RUF001
    ],
)
@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
def test_an_encoding_that_could_be_another_is_asked_for(encoding, cell, ending):
    data = CLEAN.replace("k2", cell).replace("\n", ending).encode(encoding)
    with pytest.raises(InputError, match=r"line 4 is not in utf-8.*--encoding .*\?encoding="):
        read(data)
    assert rows_of(data, encoding=encoding)[2][0] == cell


@pytest.mark.parametrize(
    "said",
    ["Zürich", "Эта птица живёт на краю моря", "There was a little bird on the roof of the café"],
)
@pytest.mark.parametrize("stray", [b"\xa0", b"\x92", b"\xe9"])
def test_a_stray_byte_in_utf_8_is_pointed_out(said, stray):
    row = f"k0,{said}\n".encode()
    with pytest.raises(InputError, match=rf"line 1002 is not in utf-8, at 'k1,a\\x{stray.hex()}'"):
        read(b"kind,said\n" + row * 1000 + b"k1,a" + stray + b"\n" + row)


def test_a_control_character_does_not_put_the_encoding_in_doubt():
    assert read(CLEAN + "\x1a") == read(CLEAN)


def test_a_terminals_colour_codes_are_text():
    said = "\x1b[32mAnna lives in Tromsø.\x1b[0m"
    assert rows_of(f"kind,text\n1,{said}\n") == [["1", said]]


def test_empty_rows_among_the_others_are_noted():
    assert read(",,,,\n" + CLEAN + ",,,,\n" * 3) == read("\n" + CLEAN)
    records, notes = read(CLEAN.replace("k2,102", ",,,,\nk2,102"))
    assert [record.cells for record in records] == ROWS
    assert notes == ["empty rows are left out, such as line 4"]


def test_a_named_encoding_wins():
    data = "kind,a\nЖ,1".encode("koi8-r")
    assert read(data, encoding="koi8-r") == ([(2, ["Ж", "1"], None, 0)], [])
    for name, cause in [
        ("utf-8", "line 2 is not in utf-8"),
        ("hex", "not the name"),
        ("idna", "not the"),
    ]:
        with pytest.raises(InputError, match=cause):
            read(data, encoding=name)


@pytest.fixture
def frame():
    seen = pd.to_datetime(["2021-03-01 00:00", "2021-03-02 12:00", None])
    kinds = pd.Categorical(["a", "b", "a"])
    return pd.DataFrame({"kind": kinds, "mass": [1.234, None, 7], "seen": seen, "text": "1,5"})


@pytest.mark.parametrize("form", ["to_excel", "to_parquet"])
def test_a_typed_file_gives_its_values(frame, form):
    getattr(frame, form)(file := io.BytesIO(), index=False)
    table = TableInput((NumberColumn("mass", fill=-1), DateColumn("seen", 18687, fill=18680)))
    assert read_csv(table, file.getvalue()).T.tolist() == [
        pytest.approx([1.234, -1, 7]),
        [0, 1.5, -7],
    ]
    assert [row[0] for row in rows_of(file.getvalue())] == ["a", "b", "a"]
    with pytest.raises(InputError, match="cannot be read as"):
        read(file.getvalue()[:-40])


def test_parquet_names_its_extra(frame, monkeypatch):
    data = frame.to_parquet()
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    with pytest.raises(InputError, match=r"Parquet needs an extra: .* install 'pyarrow"):
        read(data)


def test_the_sheet_with_the_columns_is_read():
    book = openpyxl.Workbook()
    book.active.append(["About these birds"])
    sheet = book.create_sheet("Data")
    for row in [HEADER, *ROWS]:
        sheet.append(row)
    book.save(file := io.BytesIO())
    records, notes = read(file.getvalue())
    assert ([own.cells for own in records], notes) == (
        ROWS,
        ["of the 2 sheets, only 'Data' is read"],
    )


def test_a_small_file_may_not_unpack_to_a_huge_table():
    with zipfile.ZipFile(file := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("xl/sharedStrings.xml", " " * 2_000_000)
    repeated = pd.DataFrame({"kind": pd.Categorical(["a" * 1000] * 10_000)}).to_parquet()
    for data in (file.getvalue(), repeated):
        assert len(data) < 10_000
        with pytest.raises(InputTooLargeError, match="unpacks to more than the limit of 1 MiB"):
            read(data, most_bytes=2**20)


def test_parquet_texts_without_a_dictionary_are_read():
    frame = pd.DataFrame({"kind": ["ab", "abc"]})
    data = frame.to_parquet(use_dictionary=False, column_encoding={"kind": "DELTA_BYTE_ARRAY"})
    assert [record.cells for record in TableFile(data, ["kind"])] == [["ab"], ["abc"]]


@given(
    st.dates(date(1931, 1, 1), date(2029, 12, 31)),
    st.sampled_from(["%Y-%m-%d", "%Y/%m/%d", "%d/%m/%Y", "%d.%m.%y", "%d-%b-%y", "%B %d, %Y"]),
    st.sampled_from(["", " 00:00", " 12:00:00 AM", "T02:00:00+02:00"]),
)
def test_a_date_is_read_in_its_usual_spellings(day, form, time):
    text = day.strftime(form) + time
    assert dates.parse_date(text, day_first=True) == (day - datetime(1970, 1, 1).date()).days


@pytest.mark.parametrize("text", ["10", "May", "1.2.3", "3/4", "2021", "31/31/2020", "C23 C25 27"])
def test_other_texts_are_no_dates(text):
    assert dates.parse_date(text) is None


def test_a_columns_other_dates_settle_the_order_and_else_the_models():
    def days(text, **own):
        return read_csv(TableInput((DateColumn("d", **own),)), f"d,x\n{text}".encode())[0, 0]

    assert days("01/02/1970,0\n13/01/1970,0", day_first=False) == 31
    assert days("01/02/1970,0\n01/13/1970,0", day_first=True) == 1
    assert days("01/02/1970,0", day_first=True) == 31
    with pytest.raises(InputError, match="may begin with the day or the month"):
        days("01/02/1970,0")


@pytest.mark.parametrize(
    ("cell", "unit", "value"),
    [
        ("10.5%", "%", 0.105),
        ("10,5 %", "", 0.105),
        ("$1,234", "$", 1234),
        ("($3.50)", "$", -3.5),
        ("-$3.50", "$", -3.5),
        ("1.234,50 €", "€", 1234.5),
        ("7", "€", 7),
    ],
)
def test_prices_and_percentages_are_numbers(cell, unit, value):
    assert NumberColumn("a", unit=unit).read(cell) == (pytest.approx(value), None)


@pytest.mark.parametrize(
    ("unit", "cause"), [("$", "an amount in \\$"), (None, "expected a number")]
)
def test_another_unit_is_refused(unit, cause):
    with pytest.raises(InputError, match=cause):
        NumberColumn("a", unit=unit).read("€3")


@pytest.mark.parametrize(("delimiter", "quote"), [(",", '"'), (" ", '"'), (";", '"'), ("\t", "")])
def test_r_names_each_row_and_gives_that_column_no_header(delimiter, quote):
    lines = [HEADER, *([f"r{at}", *row] for at, row in enumerate(ROWS))]
    text = "".join(delimiter.join(f"{quote}{x}{quote}" for x in line) + "\n" for line in lines)
    file = TableFile(text.encode(), ["kind"])
    assert file.header == ["", *HEADER]
    assert [(record.cells[1:], record.fault) for record in file] == [(row, None) for row in ROWS]


def test_a_stray_comma_in_each_row_is_not_taken_for_a_name():
    records, _ = read("id,mass,kind\n1,3,5,a\n2,4,5,b\n")
    assert all("runs past the last column" in str(record.fault) for record in records)
    assert rows_of('"id","kind"\n"1","a",\n"2","b",\n') == [["1", "a"], ["2", "b"]]
