"""The playground's tabs for encoders, in headless Chromium."""

import pytest
from playwright.sync_api import expect

from tests.clients import test_playground

pytestmark = pytest.mark.slow

browser, visit = test_playground.browser, test_playground.visit

LONG = "bird " * 600


def test_a_long_text_is_refused_until_the_box_is_ticked(visit, encoders):
    page = visit(encoders.url, "rank")
    page.fill("#rank [name=texts]", f"It rained.\n\n{LONG}")
    for model, limit in (("minilm", 256), ("marco", 512)):
        page.select_option("[name=model]", model)
        page.click("#rank [name=run]")
        expect(page.locator("#rank .error")).to_contain_text("Line 3: it has 6")
        expect(page.locator("#rank .error")).to_contain_text(f"{limit} tokens: shorten it, or tick")
        page.check("#rank [name=truncate]")
        page.click("#rank [name=run]")
        expect(page.locator("#rank .summary")).to_contain_text("1 cut to fit")
    expect(page.locator("#rank .label", has_text="(cut to fit)")).to_contain_text("bird")

    page.click("#tab-classify")
    page.fill("#classify [name=text]", LONG)
    page.click("#classify [name=run]")
    expect(page.locator("#classify .error")).to_contain_text("602 tokens, over the limit of 512")
    page.check("#classify [name=truncate]")
    page.click("#classify [name=run]")
    expect(page.locator("#classify .output")).to_contain_text("The text was cut")


def test_an_encoders_tokens(visit, encoders):
    page = visit(encoders.url, "tokenize")
    page.select_option("[name=model]", "minilm")
    page.fill("#tokenize [name=text]", "A pipit")
    expect(page.locator(".piece span")).to_have_text(["[CLS]", "a", "pip", "##it", "[SEP]"])
    expect(page.locator("#tokenize .summary")).to_contain_text("5 of 256 tokens")
