"""The limits on connections and bodies. Those on fields are tested with the fields."""

import contextlib
import json
import threading
import time

import grpc
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pipit_server.errors import InvalidRequest
from pipit_server.piecewise.nesting import MAX_NESTING, check_nesting
from pipit_server.rest.http_call import MAX_UPLOAD_BYTES
from tests.operations.support import ALICE, BOB, as_caller, bearer, connect, post_head, read_refusal
from tests.support.servers import Refused, as_refusal, wait_until


@pytest.mark.slow
def test_slow_clients_are_told_the_limit_and_an_idle_one_is_kept(keyed):
    never, health = threading.Event(), b"GET /health HTTP/1.1\r\n\r\n"
    with contextlib.ExitStack() as stack:
        stack.callback(never.set)
        idle, silent, head, body, refused = (stack.enter_context(connect(keyed)) for _ in range(5))
        idle.sendall(health)
        again_at = time.monotonic() + 6  # uvicorn's default would close it after 5 s
        head.sendall(b"POST /generate HTTP/1.1\r\nHost")
        body.sendall(post_head("/generate", 100) + b"{")
        refused.sendall(post_head("/generate", 1 << 40))
        assert read_refusal(refused)[0] == 413
        refused.sendall(b"more")
        rpc = keyed.channel.stream_unary("/pipit.v1.Inference/Generate")
        with pytest.raises(Refused, match=r"too_slow.*limit of 2 s"), as_refusal():
            rpc(iter(never.wait, True), metadata=list(bearer(ALICE).items()))
        for link, cause in ((head, "headers did not arrive"), (body, "stopped at 1 bytes")):
            status, error = read_refusal(link)
            assert (status, error["type"]) == (408, "too_slow")
            assert cause in error["message"] and "2 s" in error["message"]
        assert silent.recv(1) == refused.recv(1) == head.recv(1) == b""
        assert idle.recv(1000).startswith(b"HTTP/1.1 200")
        time.sleep(max(again_at - time.monotonic(), 0))
        idle.sendall(health)
        assert idle.recv(1000).startswith(b"HTTP/1.1 200")


@pytest.mark.parametrize("end", [b"", b"\r\n\r\n"])
def test_long_headers(keyed, end):
    with connect(keyed) as link:
        link.sendall(b"GET /health HTTP/1.1\r\nCookie: ")
        assert keyed.http.get("/health", headers={"cookie": "a" * 60_000}).status_code == 200
        link.sendall(b"a" * 66_000 + end)
        status, error = read_refusal(link)
    assert (status, "65,536 bytes" in error["message"]) == (413, True)


def test_what_is_not_http(keyed):
    with connect(keyed) as link:
        link.sendall(b"\x16\x03\x01 hello\r\n\r\n")
        assert read_refusal(link)[0] == 400


@pytest.mark.slow
def test_open_bodies_are_bounded_together(keyed):
    nearly_all = b" " * (MAX_UPLOAD_BYTES - 1)
    row, before = {"features": [0] * 64}, keyed.metric("requests_total", outcome="overloaded")
    with contextlib.ExitStack() as stack:
        for _ in range(13):  # four fifths of 512 MiB is 12.8 of these
            link = stack.enter_context(connect(keyed))
            link.sendall(post_head("/classify", MAX_UPLOAD_BYTES) + nearly_all)
        wait_until(lambda: keyed.metric("requests_total", outcome="overloaded") == before + 1)
        assert keyed.post("/classify", row)["results"]
        assert (
            len(as_caller(keyed, BOB).post("/classify", {"features": [[0] * 64] * 500})["results"])
            == 500
        )
    padded = b" " * 50 + json.dumps(row).encode() + b" " * (30 << 20)
    wait_until(lambda: keyed.http.post("/classify", content=padded).status_code == 200)


@pytest.mark.parametrize("transport", ["rest", "grpc"])
def test_nesting(keyed, transport):
    schema = {}
    for _ in range(MAX_NESTING):
        schema = {"items": schema}
    with pytest.raises(Refused, match="the limit is 128 levels") as raised:
        keyed.generate(transport, prompt="a", json_schema=schema)
    assert raised.value.status in (400, grpc.StatusCode.INVALID_ARGUMENT)


@given(st.text('[]{}"\\a'), st.integers(MAX_NESTING - 1, MAX_NESTING + 2))
def test_brackets_inside_strings_are_not_nesting(text, depth):
    value = text * 200
    for _ in range(depth):
        value = {text: value}
    with pytest.raises(InvalidRequest) if depth > MAX_NESTING else contextlib.nullcontext():
        check_nesting(json.dumps(value).encode(), "it")
