"""A request that offers to upgrade to HTTP/2 is answered in HTTP/1.1, with its body read."""

import json
import re
import socket
from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.programs import require

BODY, TOKENS = '{"model": "tiny", "prompt": "Hello world"}', [15496, 995]
LONG_BODY = " " * 600_000 + BODY  # which takes several reads


def exchange(server, *pieces):
    """All that the server says until it closes the connection."""
    with socket.create_connection(("127.0.0.1", server.http.base_url.port), timeout=60) as link:
        link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        for piece in pieces:
            link.sendall(piece.encode())
            server.http.get("/health")  # so that the next piece comes in a read of its own
        with link.makefile() as replies:
            return replies.read()


def offer(is_chunked, connection="Upgrade", version="1.1"):
    head = f"POST /tokenize HTTP/{version}\r\nConnection: {connection}\r\nUpgrade: h2c\r\n"
    if is_chunked:
        return f"{head}Transfer-Encoding: chunked\r\n\r\n{len(BODY):x}\r\n{BODY}\r\n0\r\n\r\n"
    return f"{head}Content-Length: {len(BODY)}\r\n\r\n{BODY}"


@pytest.mark.slow
def test_javas_default_client(run, server):
    require("javac")
    done = run("java", "tests/clients/Post.java", f"{server.url}/tokenize", stdin=LONG_BODY)
    replies = [line.split(" ", 1) for line in done.stdout.splitlines()]
    assert [status for status, _ in replies] == ["200"] * 4, done.stderr
    assert [json.loads(text)["tokens"] for _, text in replies] == [TOKENS] * 4
    assert "upgrade" not in server.log.lower()


@pytest.mark.parametrize("body", [BODY, LONG_BODY], ids=["short", "long"])
@pytest.mark.parametrize(
    "header", ["Expect:", "Expect: 100-continue", "Transfer-Encoding: chunked"]
)
def test_curl_twice_on_one_connection(run, server, header, body):
    done = run(
        *(require("curl"), "--http2", "--header", header, "--data-binary", "@-"),
        *("--expect100-timeout", 600, "--write-out", r"\n%{http_code} %{num_connects}\n"),
        *[f"{server.url}/tokenize"] * 2,
        stdin=body,
    )
    lines = done.stdout.splitlines()
    assert lines[1::2] == ["200 1", "200 0"]
    assert [json.loads(line)["tokens"] for line in lines[::2]] == [TOKENS] * 2


def test_offers_may_be_pipelined_and_cut_anywhere(server):
    @settings(max_examples=40)
    @given(st.lists(st.booleans(), max_size=3), st.sets(st.integers(1, 500), max_size=6))
    def check(framings, cuts):
        sent = "".join(map(offer, framings)) + offer(False, "Upgrade, close")
        edges = [0, *sorted(cut for cut in cuts if cut < len(sent)), len(sent)]
        said = exchange(server, *(sent[a:b] for a, b in pairwise(edges)))
        assert said.count('"tokens":[15496,995]') == len(framings) + 1

    check()


@pytest.mark.parametrize(
    ("sent", "status"),
    [
        (offer(False, version="1.0"), 200),
        ("GET /health HTTP/1.1\r\nConnection: Upgrade, close\r\nUpgrade: websocket\r\n\r\n", 200),
        ("CONNECT /health HTTP/1.1\r\nConnection: Upgrade, close\r\nUpgrade: h2c\r\n\r\n", 405),
        (offer(True).replace("\r\n0\r\n", "\r\nno size\r\n"), 400),
        (offer(False, "Upgrade, close").replace(f": {len(BODY)}", f": {1 << 40}"), 413),
    ],
    ids=["HTTP/1.0", "websocket", "CONNECT", "bad chunk", "too large"],
)
def test_an_offer_changes_no_verdict(server, sent, status):
    assert re.findall(r"HTTP/1.1 (\d+) ", exchange(server, sent)) == [str(status)]


def test_trailers_have_the_limit_of_headers(server):
    start = offer(True).removesuffix("\r\n")
    assert "65,536 bytes" in exchange(server, start, "Checksum: " + "a" * 66_000)
