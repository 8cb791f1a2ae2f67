"""The playground, in headless Chromium."""

import json
import re
import signal
from pathlib import Path

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.support.programs import require
from tests.support.servers import wait_until

pytestmark = pytest.mark.slow

SAMPLES = Path(__file__).parents[2] / "docs/samples"

expect.set_options(timeout=60_000)


@pytest.fixture(scope="module")
def browser():
    chromium = require("chromium")
    with sync_playwright() as playwright:
        flags = ["--disable-gpu", "--disable-quic"]
        yield playwright.chromium.launch(executable_path=chromium, args=flags)


@pytest.fixture
def visit(browser):
    """No page may raise, break its security policy, or ask another origin for anything."""
    contexts, faults = [], []

    def open_page(url, tab="generate", **settings):
        contexts.append(browser.new_context(**settings))
        page = contexts[-1].new_page()
        page.set_default_timeout(60_000)
        page.on("pageerror", lambda error: faults.append(error))
        page.on("console", lambda line: "Policy" in line.text and faults.append(line.text))
        page.on("request", lambda request: url in request.url or faults.append(request.url))
        page.goto(f"{url}/#/{tab}")
        return page

    yield open_page
    for context in contexts:
        context.close()
    assert not faults


def fill(page, **fields):
    for name, value in fields.items():
        page.fill(f"[name={name}]", str(value))


def generate(page, model, **fields):
    page.select_option("[name=model]", model)
    fill(page, **{"temperature": 0} | fields)
    page.click("#generate [name=run]")
    expect(page.locator("#generate [name=run]")).to_be_enabled()
    return page.locator(".token").all_text_contents()


def draw(page, *points):
    for at, (x, y) in enumerate(points):
        page.locator("canvas").hover(position={"x": x, "y": y})
        if not at:
            page.mouse.down()
    page.mouse.up()


def test_generating_by_keyboard_with_alternatives_and_curl(visit, server, run):
    page = visit(server.url, permissions=["clipboard-read", "clipboard-write"])
    fill(page, temperature=0, max_tokens=8, prompt="Hello, my name is")
    page.keyboard.press("Control+Enter")
    expect(page.locator("#generate .summary")).to_contain_text("8 tokens")
    expect(page.locator(".reply")).to_have_text("Hello, my name is John. I'm a writer, and")

    expected = server.generate(prompt="Hello, my name is", max_tokens=8, temperature=0, logprobs=5)
    shades = page.locator(".token").evaluate_all(
        "spans => spans.map(span => parseFloat(span.style.getPropertyValue('--shade')))"
    )
    by_logprob = sorted(
        zip((token["logprob"] for token in expected["logprobs"]), shades, strict=True)
    )
    assert [shade for _, shade in by_logprob] == sorted(shades, reverse=True)
    assert max(shades) > min(shades)

    for key in ("Tab", "Tab", "Tab", "ArrowRight"):
        page.keyboard.press(key)
    rivals = [rival["text"].replace(" ", "·") for rival in expected["logprobs"][0]["top"]]
    expect(page.locator("#rivals .label")).to_have_text(rivals)
    page.locator(".token", has_text="writer").hover()
    expect(page.locator("#rivals .winner")).to_contain_text("writer")
    token, popup = (page.locator(part).bounding_box() for part in (".chosen", "#rivals"))
    assert popup["x"] < token["x"] < popup["x"] + popup["width"]
    assert 0 <= popup["y"] - token["y"] - token["height"] < 20

    require("curl")
    shown = "".join(generate(page, "tiny", prompt="It's $HOME and `date`", temperature=1))
    page.click("#generate [name=curl]")
    expect(page.locator("#curl")).to_contain_text("Copied")
    reply = run("sh", "-c", page.evaluate("navigator.clipboard.readText()")).stdout
    assert json.loads(reply)["text"] == shown != ""
    assert len(reply) < 1000


def test_the_controls_show_the_models_defaults_and_send_only_what_was_set(visit, server):
    page = visit(server.url)

    def sent(form):
        page.click(f"#{form} [name=curl]")
        body = json.loads(page.locator("#curl pre").text_content().split("-d '")[1][:-1])
        page.keyboard.press("Escape")
        return {key: body[key] for key in body.keys() - {"model", "prompt", "messages"}}

    expect(page.locator("[name=temperature]")).to_have_value("1")
    assert sent("generate") == {}
    page.click("#tab-chat")
    expect(page.locator(".slider span")).to_have_text(["0.70", "0.80", "1.00"])
    expect(page.locator("#sampling [name=top_k]")).to_have_attribute("placeholder", "20")
    assert sent("chat") == {}
    fill(page, temperature=0.2, top_p=0.5)
    assert sent("chat") == {"temperature": 0.2, "top_p": 0.5, "top_k": 20}
    fill(page, seed=7)
    page.get_by_role("button", name="Reset").click()
    expect(page.locator(".slider span")).to_have_text(["0.70", "0.80", "1.00"])
    assert sent("chat") == {}


def test_stop_cancels_and_the_gauges_follow(visit, server):
    before = server.metric("requests_total", outcome="cancelled")
    page = visit(server.url)
    fill(page, temperature=0, max_tokens=1000, prompt="a a a a a a a a")
    expect(page.locator("#running")).to_have_text("0")  # a rate needs a reading before it
    page.click("#generate [name=run]")
    page.locator(".token").first.wait_for()
    server.worker.suspend()  # or the reply could end before the gauges are next read
    try:
        page.locator("#throughput", has_text=re.compile("^[1-9]")).wait_for()
        expect(page.locator("#running")).to_have_text("1")
        expect(page.locator("#kv")).not_to_have_text("0%")
        page.click("#generate [name=stop]")
    finally:
        server.worker.resume()
    expect(page.locator("#generate .summary")).to_have_text("gpt2 · Stopped")
    assert page.locator(".token").count() > 0
    wait_until(lambda: server.metric("requests_total", outcome="cancelled") == before + 1)


def test_split_characters_stop_strings_and_errors(visit, server):
    page = visit(server.url)
    assert generate(page, "scripted", prompt="a a a a a", max_tokens=3) == ["\U0001f600", "!"]
    fill(page, prompt="a", max_tokens=4)
    page.fill("input[name=stop]", "de")
    assert generate(page, "scripted") == ["ab", "c"]
    page.fill("input[name=stop]", "")
    assert generate(page, "scripted", prompt="a" + " a" * 13, max_tokens=8)[:2] == ["ab", "cd"]
    expect(page.locator("#generate .error")).to_contain_text("not finite")
    generate(page, "scripted", max_tokens=500)
    advice = "context of 32 tokens. Shorten the prompt, or lower Max tokens."
    expect(page.locator("#generate .error")).to_contain_text(advice)


def test_a_chat_keeps_its_history_and_shows_markup_as_text(visit, server):
    page = visit(server.url, "chat")
    fill(page, temperature=0, max_tokens=2)
    for turn, said in enumerate(["<b>Hi</b>", "And you?"], 1):
        with page.expect_request("**/generate") as sent:
            fill(page, message=said)
            page.keyboard.press("Enter")
        expect(page.locator("#chat .reply[aria-busy=false]")).to_have_count(turn)
    first_reply = page.locator("#chat .reply").first.text_content()
    contents = [message["content"] for message in sent.value.post_data_json["messages"]]
    assert contents == ["<b>Hi</b>", first_reply, "And you?"]
    expect(page.locator(".said").first).to_have_text("<b>Hi</b>")

    page.click("#tab-generate")
    markup = "".join(generate(page, "gpt2", prompt="<b>x</b> " * 5 + "<b>x", max_tokens=6))
    assert "</b>" in markup
    assert page.locator("main b").count() == 0


def test_a_dark_phone_tokenizes_and_classifies(visit, server):
    phone = {"viewport": {"width": 360, "height": 700}, "is_mobile": True, "has_touch": True}
    page = visit(server.url, "tokenize", color_scheme="dark", **phone)
    fill(page, text="Hello world")
    expect(page.locator(".piece")).to_have_text(["Hello15496", "·world995"])
    fill(page, text="a你好")
    expect(page.locator(".piece")).to_have_count(5)
    expect(page.locator(".piece.part span")).to_have_text(["你", "你", "好", "好"])
    background = page.evaluate("getComputedStyle(document.body).backgroundColor")
    assert max(map(int, re.findall(r"\d+", background))) < 50

    page.press("#tab-tokenize", "ArrowRight")
    expect(page.locator(".drop")).to_contain_text("picture")
    dropped = page.evaluate_handle(
        """bytes => {
            const transfer = new DataTransfer();
            transfer.items.add(new File([new Uint8Array(bytes)], "cat.jpg"));
            return transfer;
        }""",
        list((SAMPLES / "cat.jpg").read_bytes()),
    )
    page.dispatch_event(".drop", "drop", {"dataTransfer": dropped})
    expect(page.locator(".scores .winner")).to_contain_text("Egyptian cat")
    expect(page.locator(".drop img")).to_be_visible()

    held = []
    page.route("**/classify*", lambda route: held.append(route), times=1)
    page.set_input_files("[name=file]", {"name": "a", "mimeType": "image/png", "buffer": b"a,b"})
    expect(page.locator("#classify .summary")).to_have_text("Classifying…")
    assert page.locator(".scores .bar").count() == 0
    held[0].continue_()
    expect(page.locator("#classify .error")).to_contain_text("not an image")
    expect(page.locator("#classify .error")).to_be_in_viewport()

    page.select_option("[name=model]", "digits")
    page.set_input_files("[name=file]", SAMPLES / "digit.csv")
    expect(page.locator(".scores .winner .label")).to_have_text("3")
    draw(page, (70, 50), (190, 50), (120, 210))
    expect(page.locator(".scores .winner .label")).to_have_text("7")

    for tab in ("classify", "generate", "chat", "tokenize"):
        page.tap(f"#tab-{tab}")
        expect(page.locator(f"#{tab}")).to_be_visible()
        assert page.evaluate("document.documentElement.scrollWidth") == 360


def test_a_key_unlocks_it_and_labels_stay_text(visit, guarded):
    files = {"certPath": guarded.tls["tls_cert"], "keyPath": guarded.tls["tls_key"]}
    identity = [{"origin": guarded.url, **files}]
    page = visit(guarded.url, "classify", ignore_https_errors=True, client_certificates=identity)
    expect(page.locator("#notice")).to_contain_text("needs its API key")
    page.fill("#key", "wrong")
    page.keyboard.press("Enter")
    expect(page.locator("#notice")).to_have_text("The server refused this API key.")
    page.fill("#key", "user")
    page.keyboard.press("Enter")
    expect(page.locator("#notice")).to_be_hidden()
    page.get_by_label("<i>a</i>").fill("2")
    page.keyboard.press("Enter")
    expect(page.locator("#classify .error")).to_contain_text("column 'b'")
    page.get_by_label("b", exact=True).fill("0")
    page.keyboard.press("Enter")
    expect(page.locator(".scores .bar")).to_have_text(["<img src=x>88.1%", "<b>bold</b>11.9%"])
    page.click("#classify [name=curl]")
    expect(page.locator("#curl pre")).to_contain_text("Bearer $PIPIT_API_KEY")
    page.keyboard.press("Escape")
    page.click("#tab-chat")
    expect(page.locator("#notice")).to_contain_text("No model here has a chat template")


def test_escape_closes_the_dialog_however_slow_the_clipboard_is(visit, server):
    page = visit(server.url)
    page.evaluate(
        "() => { navigator.clipboard.writeText = () => new Promise(end => window.copied = end) }"
    )
    page.click("#generate [name=curl]")
    page.keyboard.press("Escape")
    page.evaluate("copied()")
    expect(page.locator("#curl-title")).to_have_text("Copied to the clipboard")
    assert page.locator("#curl").is_hidden()


def test_escape_stops_the_run_only_outside_the_dialog(visit, server):
    page = visit(server.url)
    page.route("**/generate", lambda route: None)  # a reply that never comes
    page.click("#generate [name=run]")
    page.click("#generate [name=curl]")
    expect(page.locator("#curl")).to_be_visible()
    for _ in range(2):  # the second is the repeat of a key that is held
        page.keyboard.down("Escape")
    page.keyboard.up("Escape")
    expect(page.locator("#curl")).to_be_hidden()
    assert page.locator("#generate [name=stop]").is_enabled()
    page.keyboard.press("Escape")
    expect(page.locator("#generate .summary")).to_have_text("gpt2 · Stopped")


def test_only_its_own_files_are_served(server):
    assert server.http.get("/static/app.js").headers["content-type"].startswith("text/javascript")
    for name in ("absent.js", "..%2Fplayground.py"):
        assert server.http.get(f"/static/{name}").status_code == 404


def test_classifying_a_text_and_ranking_some(visit, encoders):
    page = visit(encoders.url, "classify")
    expect(page.locator("[name=model] option")).to_have_text(["sst", "digits"])
    page.fill("#classify [name=text]", "A dull, dreadful film.")
    page.click("#classify [name=run]")
    expect(page.locator("#classify .winner .label")).to_have_text("NEGATIVE")

    page.click("#tab-rank")
    answer = "<b>Pipits</b> eat insects."
    fill(page, texts=f"It rained.\n\n{answer}")
    for model, measure in (("minilm", "cosine"), ("marco", "relevance")):
        page.select_option("[name=model]", model)
        page.click("#rank [name=run]")
        expect(page.locator("#rank .summary")).to_contain_text(measure)
        expect(page.locator("#rank .label")).to_have_text([answer, "It rained."])
    for tab in ("tokenize", "rank"):
        page.click(f"#tab-{tab}")
        expect(page.locator(f"#{tab}")).to_be_visible()
    expect(page.locator("#rank .label")).to_have_text([answer, "It rained."])


@pytest.mark.parametrize(("top", "bottom"), [(132, 124), (140, 110), (60, 75), (200, 192)])
def test_a_one_may_lean_and_stand_aside(visit, server, top, bottom):
    page = visit(server.url, "classify")
    page.select_option("[name=model]", "digits")
    draw(page, (top, 40), (bottom, 200))
    expect(page.locator(".scores .winner .label")).to_have_text("1")


def test_each_tab_keeps_its_model_and_cells_through_an_outage(visit, server):
    page = visit(server.url)
    generate(page, "tiny", max_tokens=1)
    expect(page.locator("#generate .summary")).to_contain_text("tiny · ")
    page.click("#tab-classify")
    page.select_option("[name=model]", "digits")
    header, row = (SAMPLES / "digit.csv").read_text().splitlines()
    rows = "\n".join([header, *[row] * 60]).encode()
    page.set_input_files("[name=file]", {"name": "a.csv", "mimeType": "text/csv", "buffer": rows})
    expect(page.locator("#classify .summary")).to_contain_text("60 rows")
    page.locator(".cells input").first.fill("7")
    page.click("#tab-chat")
    expect(page.locator("[name=model]")).to_have_value("smol")

    server.process.send_signal(signal.SIGSTOP)
    try:
        expect(page.locator("#notice")).to_contain_text("not answering")
    finally:
        server.process.send_signal(signal.SIGCONT)
    expect(page.locator("#notice")).to_be_hidden()
    page.click("#tab-generate")
    expect(page.locator("[name=model]")).to_have_value("tiny")
    page.click("#tab-classify")
    expect(page.locator(".cells input").first).to_have_value("7")


def test_the_api_docs_open_beside_the_page_and_need_no_other_host(visit, server):
    page, asked = visit(server.url), []
    page.context.on("request", lambda request: asked.append(request.url))
    with page.expect_popup() as popup:
        page.get_by_text("API docs").click()
    for route in ("/generate", "/classify", "/v1/chat/completions"):
        expect(popup.value.locator(f'[data-path="{route}"]')).to_be_visible()
    assert {url.startswith(server.url) for url in asked} == {True}
    assert page.locator("#generate").is_visible()
