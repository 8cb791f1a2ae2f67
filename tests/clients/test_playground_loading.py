"""The playground while a server restarts or a model loads, in headless Chromium."""

import json

import pytest
from playwright.sync_api import expect

from tests.clients import test_playground
from tests.clients.test_playground import fill
from tests.support.servers import serving, wait_until

pytestmark = pytest.mark.slow

browser, visit = test_playground.browser, test_playground.visit

ASK_UNSEEN = """void fetch("generate", {method: "POST", body: '{"prompt": "a"}'}).catch(() => {})"""


def test_typing_goes_on_through_a_restart_and_its_news_goes_after_it(visit, tiny_folder):
    flags = f"tiny={tiny_folder}", "--threads", 1, "--grace-seconds", 200
    with serving(*flags) as old:
        page = visit(old.url)
        error, notice = page.locator("#generate .error"), page.locator("#notice")
        fill(page, prompt="Grüß", max_tokens=2)
        worker = old.worker
        worker.suspend()  # so that a request stays open, and the shutdown waits for it
        try:
            page.evaluate(ASK_UNSEEN)
            wait_until(lambda: old.metric("requests_running") + old.metric("requests_waiting"))
            old.process.terminate()
            expect(notice).to_have_text("Not ready: the server is shutting down.")
            page.click("#generate [name=run]")
            expect(error).to_have_text("the server is shutting down")
        finally:
            worker.resume()
    page.locator("[name=prompt]").press("End")
    with serving(*flags, "--port", old.url.rpartition(":")[2], connect=False) as new:
        [worker] = wait_until(lambda: new.children("pipit_server.worker.main"))
        worker.suspend()
        try:
            expect(notice).to_have_text("Not ready: the models are still loading.")
            page.keyboard.type(" dich")
            expect(error).to_be_visible()
        finally:
            worker.resume()
        expect(notice).to_be_hidden()
        expect(error).to_be_hidden()
        page.keyboard.type("!")
        expect(page.locator("[name=prompt]")).to_have_value("Grüß dich!")
        page.keyboard.press("Control+Enter")
        expect(page.locator("#generate .summary")).to_contain_text("2 tokens")


def test_models_on_demand_are_offered_and_their_loads_are_shown(visit, tiny_folder, tmp_path):
    config = tmp_path / "pipit.toml"
    sources = {"first": str(tiny_folder), "second": str(tiny_folder), "digits": "digits"}
    tables = (f"[models.{name}]\nsource = {json.dumps(at)}\n" for name, at in sources.items())
    config.write_text("".join(tables))
    flags = "--on-demand", "--config", config, "--threads", 1
    with serving(*flags, environment={"HF_HUB_CACHE": str(tmp_path)}) as server:
        page = visit(server.url, "tokenize")
        offered = ["first (on demand)", "second (on demand)"]
        expect(page.locator("[name=model] option")).to_have_text(offered)
        page.click("#tab-generate")
        expect(page.locator("#generate")).to_be_visible()
        page.select_option("[name=model]", "second")
        fill(page, max_tokens=2)
        for tab, name, answer in (("generate", "second", ".token"), ("classify", "digits", ".bar")):
            page.click(f"#tab-{tab}")
            expect(page.locator("[name=model]")).to_have_value(name)
            expect(page.locator("#about")).to_contain_text("not loaded yet")
            if tab == "classify":
                page.locator(".cells input").nth(4).fill("16")
            server.worker.suspend()
            try:
                page.click(f"#{tab} [name=run]")
                expect(page.locator(f"#{tab} .summary")).to_have_text(f"Loading {name}…")
            finally:
                server.worker.resume()
            expect(page.locator("#about")).not_to_contain_text("not loaded yet")
            expect(page.locator(f"#{tab} .summary")).to_contain_text(name)
            expect(page.locator(f"#{tab} {answer}").first).to_be_visible()
        models = server.http.get("/info").json()["models"]
        assert {model["name"] for model in models if model["loaded"]} == {"second", "digits"}
