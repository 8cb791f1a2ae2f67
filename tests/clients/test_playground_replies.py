"""The playground's streamed replies, its keys, and its recovery, in headless Chromium."""

import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx
import pytest
from playwright.sync_api import expect

from tests.clients import test_playground
from tests.clients.test_playground import fill, generate
from tests.support.tool_models import THOUGHT

pytestmark = pytest.mark.slow

browser, visit = test_playground.browser, test_playground.visit

# Replies then grow only when a test calls `send`.
HOLD_REPLIES = """() => {
    const realFetch = fetch;
    window.fetch = async (route, request) => {
        if (route !== "generate") return realFetch(route, request);
        return new Response(new ReadableStream({ start(stream) {
            request.signal.onabort = () => stream.error(request.signal.reason);
            window.hangUp = () => stream.close();
            window.send = (event) =>
                stream.enqueue(new TextEncoder().encode(`data: ${JSON.stringify(event)}\\n\\n`));
        }}));
    };
}"""
FROM_END = "box => box.scrollHeight - box.scrollTop - box.clientHeight"


def send_event(page, text, pieces, **fields):
    tokens = [{"id": 1, "text": piece, "logprob": -1.0} for piece in pieces]
    logprobs = [token | {"top": [token]} for token in tokens]
    page.evaluate("event => send(event)", {"text": text, "logprobs": logprobs, **fields})


def send(page, text):
    send_event(page, text, [text])
    expect(page.locator(".reply").last).to_contain_text(text.strip())


def finish(page):
    timing, usage = {"total_ms": 900, "first_token_ms": 100}, {"completion_tokens": 100}
    facts = {"model": "HuggingFaceTB/SmolLM2-135M-Instruct", "seed": 2**32 - 1}
    send_event(page, "", [], finish_reason="stop", timing=timing, usage=usage, **facts)
    expect(page.locator(".reply").last).to_have_attribute("aria-busy", "false")


def say(page, message):
    fill(page, message=message)
    page.keyboard.press("Enter")


def copied_body(page, form):
    page.click(f"#{form} [name=curl]")
    body = json.loads(page.locator("#curl pre").text_content().split("-d '")[1][:-1])
    page.keyboard.press("Escape")
    return body


@pytest.fixture
def held_chat(visit, server):
    page = visit(server.url, "chat")
    page.evaluate(HOLD_REPLIES)
    return page


def test_curl_during_a_reply_gives_that_replys_request(held_chat):
    page = held_chat
    say(page, "One")
    send(page, "First.")
    page.click("#chat [name=stop]")
    say(page, "Two")
    send(page, "Second.")
    body = copied_body(page, "chat")
    assert [message["content"] for message in body["messages"]] == ["One", "First.", "Two"]
    assert "seed" in body


def test_a_message_that_got_no_reply_is_kept_beside_the_next(held_chat):
    say(held_chat, "One")
    fill(held_chat, message="Two")
    held_chat.click("#chat [name=stop]")
    expect(held_chat.locator("[name=message]")).to_have_value("One\nTwo")


def test_a_reply_is_followed_until_its_reader_scrolls_up(held_chat):
    page, turns = held_chat, held_chat.locator(".turns")
    say(page, "Count")
    send(page, "a\n" * 40)
    page.click("#tab-tokenize")
    expect(turns).to_be_hidden()
    page.keyboard.press("Escape")  # which is not meant for the chat
    send(page, "b\n" * 40)
    page.click("#tab-chat")
    expect(turns).to_be_visible()
    send(page, "c\n" * 40)
    assert turns.evaluate(FROM_END) < 2
    turns.evaluate("box => new Promise(done => requestAnimationFrame(done))")
    turns.evaluate("box => new Promise(done => { box.onscroll = done; box.scrollTop = 9 })")
    send(page, "d\n" * 40)
    assert turns.evaluate("box => box.scrollTop") == 9


def test_keys_are_the_dialogs_alone_but_a_popup_does_not_keep_escape(visit, server):
    page = visit(server.url)
    page.evaluate(HOLD_REPLIES)
    stop = page.locator("#generate [name=stop]")
    page.click("#generate [name=curl]")
    expect(page.locator("#curl .hint")).to_be_hidden()
    page.locator("#curl pre").press("Control+Enter")
    page.keyboard.press("Escape")
    assert stop.is_disabled()

    page.click("#generate [name=run]")
    send(page, "Sang")
    page.locator(".token").hover()
    expect(page.locator("#rivals")).to_be_visible()
    page.keyboard.press("Escape")
    expect(page.locator("#rivals")).to_be_hidden()
    expect(page.locator("#generate .summary")).to_have_text("gpt2 · Stopped")


@pytest.mark.parametrize("tab", ["chat", "generate"])
def test_on_a_phone_stop_stays_put_until_the_reply_has_ended(visit, server, tab):
    page = visit(server.url, tab, viewport={"width": 360, "height": 640})
    page.evaluate(HOLD_REPLIES)
    stop = page.locator(f"#{tab} [name=stop]")
    page.fill(f"#{tab} textarea", "Count")
    page.click(f"#{tab} [name=run]")
    place = stop.bounding_box()
    send(page, "a\n" * 60)
    expect(stop).to_be_in_viewport(ratio=1)
    assert stop.bounding_box() == place
    page.evaluate("scrollTo(0, 400)")  # so that the button with the focus is out of view
    before = page.locator(f"#{tab} .output").bounding_box()
    finish(page)
    assert page.locator(f"#{tab} .output").bounding_box() == before


@pytest.mark.parametrize("crash", ["hangUp()", "send({error: {message: 'it crashed'}})"])
def test_a_reply_that_was_cut_is_marked_and_can_be_asked_for_again(held_chat, crash):
    page = held_chat
    say(page, "Où es-tu ?")
    send(page, "Je suis")
    page.evaluate(crash)
    expect(page.locator(".reply")).to_have_text("Je suisAn error cut this reply short.")
    expect(page.locator("[name=message]")).to_have_value("Où es-tu ?")
    page.click("#chat [name=run]")
    send(page, "Ici.")
    expect(page.locator(".reply")).to_have_text(["Ici."])
    assert copied_body(page, "chat")["messages"] == [{"role": "user", "content": "Où es-tu ?"}]


def test_an_empty_reply_says_so(held_chat):
    page = held_chat
    say(page, "Hush")
    finish(page)
    expect(page.locator(".said")).to_have_text("Hush")
    expect(page.locator("#chat .reply")).to_have_text("The model's reply is empty.")
    page.evaluate("location.hash = '#/generate'; location.reload()")
    assert generate(page, "scripted", prompt="a" + " a" * 11) == []
    expect(page.locator("#generate .notice")).to_have_text("The model's reply is empty.")


def test_alternatives_stay_with_their_tokens_after_a_special_one(held_chat):
    page = held_chat
    say(page, "Hello")
    send_event(page, "Hi", ["<|im_start|>", " Hi"])  # a turn's first space is dropped
    send_event(page, "", ["<|im_start|>"])
    send_event(page, " there, you", [" there", "<|pad|>", ",", " you"])
    expect(page.locator(".token")).to_have_text(["Hi", " there", ",", " you"])
    for at, label in enumerate(["·Hi", "·there", ",", "·you"]):
        page.locator(".token").nth(at).hover()
        expect(page.locator("#rivals .winner .label")).to_have_text(label)


def test_code_in_a_chat_stands_in_blocks(held_chat):
    page = held_chat
    pieces = ["So:\n`", "``", "python", "\nif", " a:\n ", " b\n``", "`\n\n", "Or ```c```\n"]
    pieces += ["````md\n", "```\n<b>\n```\n", "````"]
    say(page, "Code")
    for piece in pieces:
        send_event(page, piece, [piece])
    finish(page)
    assert page.locator(".reply pre").all_text_contents() == ["if a:\n  b\n", "```\n<b>\n```\n"]
    assert page.locator(".reply > .token").all_text_contents() == ["So:\n", "\n", "Or ```c```\n"]
    page.locator("pre .token").first.hover()
    expect(page.locator("#rivals .winner .label")).to_have_text("↵if")
    say(page, "Thanks")
    assert copied_body(page, "chat")["messages"][1]["content"] == "".join(pieces)


def test_a_long_prompt_leaves_its_reply_in_view(visit, server):
    page = visit(server.url, viewport={"width": 360, "height": 700})
    generate(page, "tiny", prompt="A line.\n" * 150, max_tokens=3)
    expect(page.locator(".token").last).to_be_in_viewport()


def test_parts_of_characters_and_invisible_ones_can_be_told_apart(visit, server):
    page = visit(server.url)
    generate(page, "gpt2", prompt="你好，你", max_tokens=4)  # noqa: RUF001
    page.locator(".token").first.hover()
    labels = page.locator("#rivals .label").all_text_contents()
    assert len(set(labels)) == len(labels) >= 5
    assert "\ufffd" not in "".join(labels) and "bytes #" in "".join(labels)

    page.click("#tab-tokenize")
    page.fill("#tokenize [name=text]", "a\u200bb\u00a0c\x07")
    shown = ["a", "U+200B", "b", "U+00A0", "c", "U+0007"]
    expect(page.locator(".piece span")).to_contain_text(shown)


def test_a_models_thoughts_stand_apart_from_its_answer(visit, agents):
    page = visit(agents.url, "chat")
    page.fill("#key", "key")
    fill(page, temperature=0)
    say(page, "Is it raining?")
    expect(page.locator(".reply[aria-busy=false] .thoughts")).to_have_text(f"Thoughts{THOUGHT}")
    expect(page.locator(".token")).to_have_text(["<tool_call>"])
    page.locator(".token").hover()
    expect(page.locator("#rivals .winner .label")).to_have_text("<tool_call>")

    fill(page, max_tokens=2)
    with page.expect_request("**/generate") as sent:
        say(page, "And now?")
    assert sent.value.post_data_json["messages"][1]["reasoning"] == THOUGHT
    expect(page.locator(".reply[aria-busy=false] .thoughts")).to_contain_text([THOUGHT] * 2)

    page.select_option("[name=thinking]", "off")
    say(page, "Quickly!")
    expect(page.locator(".reply").nth(2)).to_contain_text("Let me see.")
    expect(page.locator(".thoughts")).to_have_count(2)


def test_tokens_come_back_with_the_right_key(visit, agents):
    page = visit(agents.url, "tokenize")
    page.fill("#key", "key")
    expect(page.locator(".piece").first).to_be_visible()
    page.fill("#key", "wrong")
    page.fill("#tokenize [name=text]", "Hello")
    expect(page.locator("#tokenize .error")).to_contain_text("refused this API key")
    page.fill("#key", "key")
    expect(page.locator(".piece")).to_have_text(["Hello15496"])
    expect(page.locator("#tokenize .error")).to_be_hidden()
    page.click("#tokenize [name=curl]")
    expect(page.locator("#curl .hint")).to_be_visible()
    expect(page.locator("#curl .hint")).to_contain_text("export PIPIT_API_KEY=")


def test_news_of_an_outage_goes_when_the_server_is_back(visit, server):
    page = visit(server.url)
    expect(page.locator("#generate")).to_be_visible()
    page.context.set_offline(True)
    page.click("#generate [name=run]")
    expect(page.locator("#generate .error")).to_have_text("The server cannot be reached.")
    page.context.set_offline(False)
    expect(page.locator("#generate .error")).to_be_hidden()
    expect(page.locator("#generate .summary")).to_contain_text("Try again")
    expect(page.locator("#notice")).to_be_hidden()


@pytest.fixture
def proxy(server):
    """Serves the server under /team/pipit/, and nothing else."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            if not self.path.startswith("/team/pipit/"):
                self.send_error(404)
                return
            body = self.rfile.read(int(self.headers.get("content-length", 0)))
            url = server.url + self.path.removeprefix("/team/pipit")
            headers = dict(self.headers) | {"Accept-Encoding": "identity"}
            reply = httpx.request(
                self.command, url, content=body, headers=headers, trust_env=False, timeout=60
            )
            self.send_response(reply.status_code)
            for name in reply.headers.keys() - {"transfer-encoding", "content-length"}:
                self.send_header(name, reply.headers[name])
            self.end_headers()
            self.wfile.write(reply.content)

        do_POST = do_GET

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as listener:
        threading.Thread(target=listener.serve_forever).start()
        yield f"http://127.0.0.1:{listener.server_port}/team/pipit"
        listener.shutdown()


def test_everything_works_under_a_proxys_path_prefix(visit, proxy):
    page = visit(proxy)
    assert generate(page, "scripted", prompt="a", max_tokens=2) == ["ab", "cd"]
    expect(page.locator("#running")).to_have_text(re.compile(r"^\d"))
    page.click("#generate [name=curl]")
    expect(page.locator("#curl pre")).to_contain_text(f"'{proxy}/generate'")
    page.keyboard.press("Escape")

    with page.expect_popup() as popup:
        page.get_by_text("API docs").click()
    docs = popup.value
    docs.locator('[data-path="/tokenize"]').click()
    with docs.expect_response("**/tokenize") as answered:
        docs.get_by_role("button", name="Execute").click()
    assert (answered.value.url, answered.value.status) == (f"{proxy}/tokenize", 200)
