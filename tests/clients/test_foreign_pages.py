"""A keyless server refuses foreign web pages, and no program."""

import asyncio
import json
import re
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
from playwright.sync_api import expect, sync_playwright

from pipit_server.config.settings import load_settings
from pipit_server.rest.app import create_app
from pipit_server.service.service import Service
from tests.support.programs import require
from tests.support.servers import serving

ROW = json.dumps({"model": "digits", "features": [0] * 64})
FIREFOX = {
    "user-agent": "Mozilla/5.0 (X11; Linux x86_64; rv:140.0) Gecko/20100101 Firefox/140.0",
    "accept-language": "en-US,en;q=0.5",
}
POWERSHELL = {"user-agent": "Mozilla/5.0 (Windows NT 10.0; en-US) PowerShell/7.4.6"}
FETCH = """([url, options]) => fetch(url, options).then(
    async reply => [reply.status, await reply.text()], () => "blocked")"""


@pytest.fixture(scope="module")
def keyless():
    with serving("digits", "--cors-origin", "http://ours.example/") as server:
        yield server


@pytest.fixture(scope="module")
def page(keyless):
    """Every name and port leads to the server, as after DNS rebinding or through a proxy."""
    rule = f"MAP * {keyless.url.removeprefix('http://')}"
    flags = ["--disable-gpu", "--no-proxy-server", f"--host-resolver-rules={rule}"]
    chromium = require("chromium")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=flags).new_page()


def classified(server):
    return server.metric("requests_total", endpoint="classify")


@pytest.mark.slow
@pytest.mark.parametrize("origin", ["http://foreign.example", "http://localhost:3000"])
def test_a_foreign_page_cannot_post(page, keyless, origin):
    before = classified(keyless), keyless.metric("requests_total", outcome="forbidden")
    page.goto(f"{origin}/health")  # any document of that origin will do
    with page.expect_response("**/classify") as sent:
        blind = {"method": "POST", "body": ROW, "mode": "no-cors"}
        page.evaluate(FETCH, [f"{keyless.url}/classify", blind])
    assert sent.value.status == 403
    assert classified(keyless) == before[0]
    assert keyless.metric("requests_total", outcome="forbidden") > before[1]


@pytest.mark.slow
def test_a_page_under_a_foreign_name_is_told_the_flag(page):
    advice = "--cors-origin http://foreign.example:8000"
    assert page.goto("http://foreign.example:8000/").status == 403
    assert advice in page.content()
    page.goto("http://foreign.example:8000/health")
    for route, options in [
        ("/info", {"referrerPolicy": "no-referrer"}),
        ("/classify", {"method": "POST", "body": ROW}),
    ]:
        status, text = page.evaluate(FETCH, [route, options])
        assert status == 403
        assert advice in json.loads(text)["error"]["message"]


@pytest.mark.slow
@pytest.mark.parametrize(
    "host", ["localhost:81", "[::1]:8000", "192.0.2.1", "pipit.localhost", "ours.example"]
)
def test_the_playground_works_under_local_and_named_hosts(page, host):
    page.goto(f"http://{host}/#/classify")
    page.click("#classify canvas")  # which draws a dot
    page.click("#classify [name=run]")
    expect(page.locator(".scores .winner")).to_contain_text(re.compile(r"\d"), timeout=60_000)


@pytest.mark.slow
def test_a_named_origin_calls_through_any_host(page):
    page.goto("http://ours.example/health")
    options = {"method": "POST", "body": ROW, "headers": {"content-type": "application/json"}}
    assert page.evaluate(FETCH, ["http://api.example/classify", options])[0] == 200


@pytest.mark.parametrize(
    ("headers", "refused"),
    [
        ({"origin": "https://foreign.example"}, "https://foreign.example"),
        ({"origin": "null"}, "null"),
        ({"origin": "http://a$(b)"}, "'http://a$(b)'"),
        ({"host": "localhost.example", **FIREFOX}, "http://localhost.example"),
        ({"host": "proxy.example", "sec-fetch-site": "none"}, "http://proxy.example"),
        ({"host": "[", **FIREFOX}, "'http://['"),
        # A proxy that rewrites `Host`, reached by HTTP and by HTTPS.
        ({"origin": "http://proxy.example"}, "http://proxy.example"),
        ({"origin": "https://proxy.example", "sec-fetch-site": "same-origin"}, None),
        (FIREFOX, None),
        ({"host": "[2001:db8::1]:8000", "origin": "http://[2001:db8::1]:8000"}, None),
        ({"host": "192.0.2.1", "origin": "http://192.0.2.2"}, "http://192.0.2.2"),
        ({"host": "192.0.2.1.example", **FIREFOX}, "http://192.0.2.1.example"),
        ({"host": "proxy.example", "x-forwarded-for": "192.0.2.1"}, None),
        ({"host": "proxy.example", **POWERSHELL}, None),
    ],
)
def test_the_verdict_without_the_flag(server, headers, refused):
    for reply in (
        server.http.post("/classify", content=ROW, headers=headers),
        server.http.get("/info", headers=headers),
    ):
        assert reply.status_code == (403 if refused else 200)
        assert not refused or reply.json()["error"]["message"].endswith(f"--cors-origin {refused}")
    assert server.http.get("/ready", headers=headers).status_code == 200


@pytest.mark.slow
def test_what_node_and_curl_send_passes_under_a_proxys_name(run, keyless):
    # Node's fetch will not set `Host`, so a proxy of a few lines does.
    script = """
        import http from "node:http";
        const [url, body] = process.argv.slice(1);
        const proxy = http.createServer((asked, reply) => {
            const headers = { ...asked.headers, host: "proxy.example" };
            asked.pipe(http.request(url + asked.url, { method: asked.method, headers }, (got) =>
                got.pipe(reply.writeHead(got.statusCode, got.headers))));
        }).listen(0, "127.0.0.1", async () => {
            const front = `http://127.0.0.1:${proxy.address().port}`;
            const posted = await fetch(`${front}/classify`, { method: "POST", body });
            console.log(posted.status, (await fetch(`${front}/info`)).status);
            process.exit();
        });"""
    done = run(require("node"), "--input-type=module", "--eval", script, keyless.url, ROW)
    assert done.stdout == "200 200\n", done.stderr
    done = run(require("curl"), "-H", "Host: proxy.example", "-d", ROW, f"{keyless.url}/classify")
    assert json.loads(done.stdout)["results"]


@pytest.mark.parametrize(
    ("flags", "reached_at", "status"),
    [
        ({}, "127.0.0.1", 403),
        ({"admin_key": "key"}, "127.0.0.1", 403),
        ({"api_key": ["key"]}, "127.0.0.1", 200),
        ({"cors_origin": ["*"]}, "127.0.0.1", 200),
        ({"host": "0.0.0.0", "no_auth": True}, "192.0.2.1", 403),
        ({"host": "0.0.0.0", "tls_client_ca": "ca"}, "192.0.2.1", 403),  # browsers send these
        ({"host": "A.example", "no_auth": True}, "192.0.2.1", 200),
        ({}, "192.0.2.1", 403),  # through Ray's proxy
    ],
)
def test_which_servers_refuse(flags, reached_at, status):
    """Without a socket, since tests listen only on loopback."""
    app = create_app(Service(load_settings(["digits"], flags, {})))
    asked = httpx.Request("GET", f"http://{reached_at}/", headers={"host": "a.example", **FIREFOX})
    with ThreadPoolExecutor() as threads:  # Playwright has this thread's event loop
        reply = threads.submit(asyncio.run, httpx.ASGITransport(app).handle_async_request(asked))
    assert reply.result().status_code == status
