"""The playground's Classify and Rank tabs, in headless Chromium."""

import csv
import io
import os
import re
import zipfile

import openpyxl
import pytest
from PIL import Image
from playwright.sync_api import expect

from pipit_server.cli.main import main
from tests.clients import test_playground
from tests.clients.test_playground import SAMPLES, draw
from tests.support.servers import serving

pytestmark = pytest.mark.slow

browser, visit = test_playground.browser, test_playground.visit

TRANSFER = """([kind, content, name, type]) => {
    const transfer = new DataTransfer();
    if (name) transfer.items.add(new File([content], name, { type }));
    else transfer.setData("text/plain", content);
    const event = kind === "drop"
        ? new DragEvent(kind, { dataTransfer: transfer, bubbles: true, cancelable: true })
        : new ClipboardEvent(kind, { clipboardData: transfer, bubbles: true, cancelable: true });
    (document.querySelector(".cells input") ?? document.body).dispatchEvent(event);
}"""
DROP_SEVERAL = """(files) => {
    const dataTransfer = new DataTransfer();
    for (const [name, bytes] of files) {
        dataTransfer.items.add(new File([new Uint8Array(bytes)], name));
    }
    document.body.dispatchEvent(new DragEvent("drop", { dataTransfer, bubbles: true }));
}"""


@pytest.fixture(scope="module")
def birds(tmp_path_factory):
    """A server with no language model. One of its classifier's labels looks like a formula."""
    folder = tmp_path_factory.mktemp("birds")
    rows = [
        f'{"pipit" if size < 50 else "=raven()"},{size},"{home}",{size + 200}'
        for size in range(0, 100, 5)
        for home in ("moor", "coast, rocky")
    ]
    (folder / "birds.csv").write_text("\n".join(["species,size,home,wing", *rows * 3]))
    how = ["--label", "species", "--out", str(folder / "birds")]
    assert main(["train", "mlp", str(folder / "birds.csv"), *how]) == 0
    with serving(folder / "birds", "digits") as server:
        yield server


def test_it_opens_on_a_tab_that_has_a_model(visit, birds):
    page = visit(birds.url, "")
    expect(page.locator("#classify")).to_be_visible()
    expect(page.locator("#notice")).to_be_hidden()


def test_every_row_of_a_table_is_counted_and_can_be_saved(visit, birds):
    page = visit(birds.url, "classify")
    rows = ["size,home,wing", *["10,moor,210"] * 55, "90,moor,290", "90,town,290", "big,moor,1"]
    file = {"name": "new.csv", "mimeType": "text/csv", "buffer": "\n".join(rows).encode()}
    expect(page.locator("#classify")).to_be_visible()
    page.set_input_files("[name=file]", file)
    counts = "birds · 58 rows · 1 without a result · 1 with warnings"
    expect(page.locator("#classify .summary")).to_contain_text(counts)
    expect(page.locator(".totals .bar")).to_have_text(["pipit55", "=raven()2"])
    expect(page.locator(".scores > .hint").first).to_have_text("Row 59")
    expect(page.locator(".scores .notice")).to_contain_text(["got 'big'", "'town' was not seen"])
    with page.expect_download() as saved:
        page.get_by_role("button", name="Download all 58 rows").click()
    assert saved.value.suggested_filename == "new-labels.csv"
    *_, plain, warned, failed = lines = list(
        csv.DictReader(saved.value.path().read_text("utf-8-sig").splitlines())
    )
    assert (len(lines), plain["row"], plain["label"]) == (58, "57", "'=raven()")
    assert "town" in warned["warnings"] and "big" in failed["error"] and not failed["label"]


def download(page, button=0):
    with page.expect_download() as saved:
        page.get_by_role("button", name="Download all").nth(button).click()
    return list(csv.reader(io.StringIO(saved.value.path().read_text("utf-8-sig"))))


def as_file(name, content, kind="application/octet-stream"):
    return {"name": name, "mimeType": kind, "buffer": content}


def test_saved_results_line_up_with_each_of_several_tables(visit, birds):
    sheet = [
        ["Survey of\n2026"],
        [],
        ["tag", "size", "home", "wing", "note"],
        ["Å1", 10, "moor", 210, "seen\ntwice\n"],
        ["", "", "", "", ""],
        ["=B2", 90, "moor", 290, ""],
        [],
        [],
        ["c3", "big", "moor", 1, ""],
        ["d4", 10, "moor", 210, ""],
    ]
    csv.writer(text := io.StringIO()).writerows(sheet)
    book = openpyxl.Workbook()
    for row in sheet:
        book.active.append(row)
    book.active["A6"].data_type = "s"
    book.save(binary := io.BytesIO())
    page = visit(birds.url, "classify")
    expect(page.locator(".cells input")).to_have_count(3)
    files = {"a.csv": text.getvalue().encode(), "b.xlsx": binary.getvalue()}
    files |= {"empty.csv": b"", "bare.csv": b"10,moor,210\n\n90,moor,290\n"}
    page.set_input_files("[name=file]", [as_file(*file) for file in files.items()])
    expect(page.locator(".scores h2")).to_have_text(list(files))
    gap = ["", "", ""]
    for button in (0, 1):
        assert [row[:3] for row in download(page, button)] == [
            *(gap, gap),
            ["row", "first_cell", "label"],
            ["4", "Å1", "pipit"],
            gap,
            ["6", "'=B2", "'=raven()"],
            *(gap, gap),
            ["9", "c3", ""],
            ["10", "d4", "pipit"],
        ]
    bare = [["1", "10", "pipit"], gap, ["3", "90", "'=raven()"]]
    assert [row[:3] for row in download(page, 2)] == bare


def test_every_pasted_row_is_used(visit, birds):
    page = visit(birds.url, "classify")
    expect(page.locator(".cells input")).to_have_count(3)
    # By itself, the second row's id would fit the column of sizes better than its size does.
    rows = '701\t10\tmoor\t210\t"two\nlines"\r\n\r\n5\t99\tmoor\t295\t\r\n703\t15\tmoor\t215\t\r\n'
    for header, above in (("", 0), ("id\tsize\thome\twing\tnote\n", 1)):
        page.evaluate(TRANSFER, ["paste", header + rows])
        expect(page.locator("#classify .summary")).to_contain_text("birds · 3 rows · Left out")
        saved = [row[1:3] for row in download(page)]
        assert saved[above:] == [["701", "pipit"], ["", ""], ["5", "'=raven()"], ["703", "pipit"]]
    page.click("#classify [name=curl]")
    expect(page.locator("#curl pre")).to_contain_text('["99","moor","295"]')
    page.keyboard.press("Escape")
    page.evaluate(TRANSFER, ["paste", "10,moor,210\n90,290\n"])
    expect(page.locator("#classify .error")).to_contain_text("row 2 has 2 cells")


def test_every_dropped_picture_is_used(visit, server):
    Image.new("RGB", (64, 64), "teal").save(plain := io.BytesIO(), "PNG")
    files = {"cat.jpg": (SAMPLES / "cat.jpg").read_bytes(), "broken.png": b"\x89PNG\r\n\x1a\n"}
    files["海.png"] = plain.getvalue()
    page = visit(server.url, "classify")
    page.select_option("[name=model]", "resnet-50")
    page.evaluate(DROP_SEVERAL, [[name, list(content)] for name, content in files.items()])
    expect(page.locator("#classify .summary")).to_contain_text("3 pictures · 1 without a result")
    expect(page.locator(".thumbnail")).to_have_count(2)
    alone = server.http.post("/classify", content=files["海.png"]).json()["results"][0]["label"]
    expected = [["cat.jpg", "Egyptian cat"], ["broken.png", ""], ["海.png", alone]]
    assert [row[:2] for row in download(page)] == [["file", "label"], *expected]
    page.click("#classify [name=curl]")
    expect(page.locator("#curl pre")).to_have_text(re.compile("@cat.*@broken.*@海", re.DOTALL))


def test_it_works_under_a_proxys_path_without_the_final_slash(visit, birds):
    def strip_prefix(route):
        found = re.fullmatch(f"{birds.url}/pipit/?(.*)", route.request.url)
        if not found:
            return route.fulfill(status=404)
        reply = birds.http.get(f"/{found[1]}")
        return route.fulfill(headers=dict(reply.headers), body=reply.content)

    page = visit(birds.url, "classify")
    page.route("**/*", strip_prefix)
    page.goto(f"{birds.url}/pipit#/classify", wait_until="commit")
    expect(page).to_have_url(f"{birds.url}/pipit/#/classify")
    expect(page.locator(".cells input")).to_have_count(3)


@pytest.mark.parametrize(
    ("line", "left_out"),
    [
        ('pipit,10,"coast, rocky",210', "pipit"),
        ("10\tcoast, rocky\t210\tpipit\n", "pipit"),
        ("812;10;coast, rocky;pipit;210", "812, pipit"),
        ("wing\thome\tsize\tnote\n210\tcoast, rocky\t10\t7\n", "7"),
        ('WING,Home,SIZE,NOTE\n210,"coast, rocky",10,7\n', "7"),
    ],
)
def test_a_pasted_line_may_include_the_label(visit, birds, line, left_out):
    page = visit(birds.url, "classify")
    expect(page.locator(".cells input")).to_have_count(3)
    page.evaluate(TRANSFER, ["paste", line])
    values = page.locator(".cells input").evaluate_all("cells => cells.map(cell => cell.value)")
    assert values == ["10", "coast, rocky", "210"]
    expect(page.locator("#classify .summary")).to_have_text(re.compile(f": {left_out}$"))


def test_empty_or_changed_input_has_no_answer(visit, birds, encoders):
    page = visit(birds.url, "classify")
    error, bars = page.locator("#classify .error"), page.locator("#classify .bar")
    for model, advice in (("birds", "Fill in a row"), ("digits", "Draw a digit")):
        page.select_option("[name=model]", model)
        page.click("#classify [name=run]")
        expect(error).to_contain_text(advice)
    draw(page, (130, 40), (130, 200))
    expect(bars).to_have_count(5)
    page.locator(".cells input").first.fill("9")
    expect(bars).to_have_count(0)

    page = visit(encoders.url, "classify")
    error, bars = page.locator("#classify .error"), page.locator("#classify .bar")
    page.click("#classify [name=run]")
    expect(bars).to_have_count(2)
    page.fill("#classify [name=text]", "Something else")
    expect(bars).to_have_count(0)
    page.click("#classify [name=clear]")
    expect(page.locator("#classify [name=text]")).to_have_value("")
    page.click("#classify [name=run]")
    expect(error).to_contain_text("Enter a text")


def test_a_file_of_the_wrong_kind_gets_plain_advice(visit, server, encoders):
    pictures, texts = visit(server.url, "classify"), visit(encoders.url, "classify")
    for page, model, name, kind, advice in [
        (pictures, "resnet-50", "a.svg", "image/svg+xml", "cannot read a.svg. Choose a picture"),
        (pictures, "resnet-50", "a.json", "application/json", "Choose a picture"),
        (pictures, "digits", "a.json", "application/json", "cannot read a.json. Choose a table"),
        (pictures, "digits", "a.png", "image/png", "Choose a table"),
        (texts, "sst", "a.png", "image/png", "sst reads text, not files"),
    ]:
        page.select_option("[name=model]", model)
        page.evaluate(TRANSFER, ["drop", "{}", name, kind])
        expect(page.locator("#classify .error")).to_contain_text(advice)
    texts.click("#tab-generate")
    expect(texts.locator("#generate")).to_be_visible()
    texts.evaluate(TRANSFER, ["drop", "{}", "a.png", "image/png"])
    expect(texts.locator("#generate .error")).to_contain_text("go in Classify")


def test_a_file_that_cannot_be_used_is_explained_once_and_in_plain_words(
    visit, birds, server, tmp_path
):
    with zipfile.ZipFile(archive := io.BytesIO(), "w") as zipped:
        zipped.writestr("birds.csv", "10,moor,210")
    rows, pictures = visit(birds.url, "classify"), visit(server.url, "classify")
    expect(rows.get_by_label("size")).to_have_attribute("placeholder", re.compile(r"such as \d+$"))
    expect(pictures.locator(".drop")).to_contain_text("picture")
    for page, content, words in [
        (rows, b"town,price\n" + b"Oslo,7\n" * 60, "None of the 61 rows fits this model"),
        (rows, "size,home,wing\n10,Tromsø,210".encode("cp1252"), "save it as “CSV UTF-8”"),
        (rows, archive.getvalue(), "it holds something else, or is damaged"),
        (rows, b"1" * (33 << 20), "has 33.0 MiB, which is more than the limit of 32.0 MiB"),
        (pictures, b"hello this is no picture\n", "begins 'hello this is no picture'"),
    ]:
        file = tmp_path / f"{len(content)}.{'csv' if page is rows else 'png'}"
        file.write_bytes(content)
        page.set_input_files("[name=file]", file)
        said = page.locator("#classify :is(.error, .notice):visible")
        expect(said).to_contain_text([words])
        expect(said).to_have_count(1)
        assert not re.search(r"\bb'|--|`|\[|bytes", said.text_content())


def test_a_file_that_has_changed_or_a_folder_is_not_blamed_on_the_server(visit, birds, tmp_path):
    page, file = visit(birds.url, "classify"), tmp_path / "oiseaux.csv"
    file.write_text("10,moor,210\n")
    expect(page.locator(".cells input")).to_have_count(3)
    page.set_input_files("[name=file]", file)
    expect(page.locator(".scores .winner .label")).to_have_text("pipit")
    file.write_text("90,moor,290\n" * 2)
    os.utime(file, (0, file.stat().st_mtime + 60))
    page.click("#classify [name=run]")
    expect(page.locator("#classify .error")).to_contain_text("oiseaux.csv cannot be read. If it")
    page.set_input_files("[name=file]", file)
    expect(page.locator(".totals .bar")).to_have_text(["=raven()2"])

    devtools = page.context.new_cdp_session(page)
    dragged = {"items": [], "files": [str(tmp_path)], "dragOperationsMask": 1}
    for step in ("dragEnter", "dragOver", "drop"):
        devtools.send("Input.dispatchDragEvent", {"type": step, "x": 99, "y": 99, "data": dragged})
    expect(page.locator("#classify .error")).to_contain_text(f"{tmp_path.name} cannot be read")
    expect(page.locator("#classify .error")).to_contain_text("If it is a folder")


def test_a_phone_shows_the_answer_without_scrolling(visit, birds):
    page = visit(birds.url, "classify", viewport={"width": 360, "height": 640})
    page.select_option("[name=model]", "digits")
    draw(page, (70, 50), (190, 50), (120, 210))
    expect(page.locator(".pad output")).to_contain_text("7 · ")
    expect(page.locator(".pad output")).to_be_in_viewport()
    page.set_input_files("[name=file]", SAMPLES / "digit.csv")
    expect(page.locator(".scores .winner")).to_be_in_viewport()
    expect(page.locator(".pad output")).to_be_hidden()


def test_rank_says_that_it_is_working_and_its_example_has_a_clear_winner(visit, encoders):
    page, held = visit(encoders.url, "rank"), []
    page.select_option("[name=model]", "marco")
    page.route("**/rerank", lambda route: held.append(route), times=1)
    page.click("#rank [name=run]")
    expect(page.locator("#rank .summary")).to_have_text("Ranking…")
    while not held:
        page.wait_for_timeout(10)
    held[0].continue_()
    expect(page.locator("#rank .winner")).to_have_text(re.compile(r"insects.*0\.9\d\d$"))
    page.fill("[name=query]", "When is the ferry?")
    expect(page.locator("#rank .bar")).to_have_count(0)
