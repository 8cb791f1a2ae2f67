"""The playground's tabs for encoders, in headless Chromium."""

import re

import pytest
from playwright.sync_api import expect

from tests.clients import test_playground
from tests.support.encoder_cases import ENTITY_LABELS
from tests.support.servers import serving
from tests.support.tiny_encoders import save_tiny_encoder

pytestmark = pytest.mark.slow

browser, visit = test_playground.browser, test_playground.visit

LONG = "bird " * 600
TOO_LONG = "{} is over the model's limit of {} tokens. Shorten it, or tick Truncate."


def test_a_long_text_is_refused_until_the_box_is_ticked(visit, encoders):
    page = visit(encoders.url, "rank")
    page.fill("#rank [name=texts]", f"It rained.\n\n{LONG}")
    cases = ("minilm", "Line 3", 256), ("marco", "Line 3 with the query", 512)
    for model, place, limit in cases:
        page.select_option("[name=model]", model)
        page.click("#rank [name=run]")
        expect(page.locator("#rank .error")).to_have_text(TOO_LONG.format(place, limit))
        page.check("#rank [name=truncate]")
        page.click("#rank [name=run]")
        expect(page.locator("#rank .summary")).to_contain_text("1 cut to fit")
    expect(page.locator("#rank .label", has_text="(cut to fit)")).to_contain_text("bird")

    page.click("#tab-classify")
    page.fill("#classify [name=text]", LONG)
    page.click("#classify [name=run]")
    expect(page.locator("#classify .error")).to_have_text(TOO_LONG.format("The text", 512))
    page.check("#classify [name=truncate]")
    page.click("#classify [name=run]")
    expect(page.locator("#classify .output")).to_contain_text("The text was cut")


def test_an_encoders_tokens(visit, encoders):
    page = visit(encoders.url, "tokenize")
    page.select_option("[name=model]", "minilm")
    page.fill("#tokenize [name=text]", "A pipit")
    expect(page.locator(".piece span")).to_have_text(["[CLS]", "a", "pip", "##it", "[SEP]"])
    expect(page.locator("#tokenize .summary")).to_contain_text("5 of 256 tokens")


def test_entities_are_marked_in_their_text(visit, tmp_path):
    save_tiny_encoder(tmp_path, "bert", "AutoModelForTokenClassification", id2label=ENTITY_LABELS)
    text = "\N{BIRD} Ada <b>Lovelace</b> met Charles Babbage in London."
    with serving(tmp_path, "--threads", 1) as server:
        [result] = server.post("/classify", {"texts": [text]})["results"]
        page = visit(server.url, "classify")
        page.fill("#classify [name=text]", text)
        page.click("#classify [name=run]")
        marks = [entity["text"] + entity["label"] for entity in result["entities"]]
        assert marks
        expect(page.locator(".entities mark")).to_have_text(marks)
        page.locator(".entities small").evaluate_all("labels => labels.forEach(x => x.remove())")
        assert page.locator(".entities").text_content() == text


def test_escape_stops_classifying_and_ranking(visit, encoders):
    page = visit(encoders.url, "classify")
    page.route(re.compile("/(classify|embed)$"), lambda route: None)  # answers that never come
    for tab in ("classify", "rank"):
        page.click(f"#tab-{tab}")
        page.click(f"#{tab} [name=run]")
        expect(page.locator(f"#{tab} .summary")).to_contain_text("ing…")
        with page.expect_event("requestfailed"):
            page.keyboard.press("Escape")
        expect(page.locator(f"#{tab} .summary")).to_have_text("Stopped")
