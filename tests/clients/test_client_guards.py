"""Keys, TLS and retries."""

import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from types import SimpleNamespace

import pytest

import pipit_client
from pipit_client import Client
from tests.support.servers import wait_until


def test_keys_and_mutual_tls(connect, guarded):
    client = connect(guarded, api_key="user", **guarded.tls)
    assert client.stream("Hello", max_tokens=2).result().usage.completion_tokens == 2
    assert client.classify({"<i>a</i>": 0, "b": "2"})[0].label == "<b>bold</b>"
    for key in (None, "wrong"):
        with pytest.raises(pipit_client.Unauthenticated):
            connect(guarded, api_key=key, **guarded.tls).tokenize("Hello")
    for lacking in ({"tls_ca": None}, {"tls_cert": None, "tls_key": None}):
        with pytest.raises(pipit_client.ConnectionFailed):
            connect(guarded, api_key="user", retries=0, **guarded.tls | lacking).models()


def test_loading_a_model_needs_the_admin_key(connect, guarded):
    admin = connect(guarded, api_key="admin", **guarded.tls)
    with pytest.raises(pipit_client.Forbidden):
        connect(guarded, api_key="user", **guarded.tls).load_model("extra", "digits")
    assert admin.load_model("extra", "digits") == admin.models()[-1]
    admin.unload_model("extra")
    assert [model.name for model in admin.models()] == ["tiny", "markup"]


@pytest.mark.slow
def test_a_full_queue_is_retried_after_the_wait_that_it_asks_for(connect, guarded, monkeypatch):
    """The one place in the queue is held by a request that a frozen engine cannot finish."""
    settings, pauses = {"api_key": "user", **guarded.tls}, []

    def pause(seconds):
        pauses.append(seconds)
        guarded.worker.resume()
        holder.join()

    async def pause_async(seconds):
        pause(seconds)

    monkeypatch.setattr("pipit_client.client.time", SimpleNamespace(sleep=pause))
    monkeypatch.setattr("pipit_client.client.asyncio", SimpleNamespace(sleep=pause_async))
    with Client(guarded.url, retries=0, **settings) as other:
        holder = threading.Thread(target=lambda: other.generate("Hello", max_tokens=1))
        guarded.worker.suspend()
        try:
            holder.start()
            wait_until(lambda: 'waiting{model="tiny"} 1' in guarded.metrics())
            with pytest.raises(pipit_client.Overloaded) as raised:
                connect(guarded, retries=0, **settings).generate("Hello")
            assert raised.value.retry_after == 1
            assert connect(guarded, **settings).stream("Hello", max_tokens=2).result().token_ids
        finally:
            guarded.worker.resume()
            holder.join()
    assert len(pauses) == 1
    assert 1 <= pauses[0] <= 1.25


@pytest.fixture
def proxy():
    """Gives the scripted `answers`, as something between us and a server might."""
    answers, bodies = [], []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            bodies.append(self.rfile.read(int(self.headers["content-length"])))
            self.wfile.write(b"HTTP/1.0 " + answers.pop(0))

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        url = f"http://127.0.0.1:{server.server_port}"
        yield SimpleNamespace(url=url, answers=answers, bodies=bodies)
        server.shutdown()


def test_retries_back_off_and_run_out(proxy, monkeypatch):
    pauses = []
    monkeypatch.setattr("pipit_client.client.time", SimpleNamespace(sleep=pauses.append))
    proxy.answers += [b"502 Bad Gateway\r\n\r\n<html>"] * 2
    proxy.answers += [b"503 Busy\r\nRetry-After: 40\r\n\r\n"] * 2 + [b"never asked for"]
    with Client(proxy.url, retries=3) as client, pytest.raises(pipit_client.Unavailable):
        client.tokenize("Hello")
    assert pauses[0] < pauses[1] < 1 < 40 <= pauses[2]
    assert len(proxy.answers) == 1


def test_no_retry_waits_past_the_timeout(proxy):
    proxy.answers += [b"429 Busy\r\nRetry-After: Fri, 01 Jan 2100 00:00:00 GMT\r\n\r\n"] * 2
    with Client(proxy.url) as client, pytest.raises(pipit_client.Overloaded):
        client.tokenize("Hello")
    assert len(proxy.answers) == 1


@pytest.mark.parametrize("flavour", ["http", "http-async"])
@pytest.mark.parametrize("tail", [b"", b'data: {"te'])
def test_a_stream_that_breaks_off_fails_and_is_not_repeated(connect, proxy, tail):
    proxy.answers += [b'200 OK\r\n\r\ndata: {"text": "a", "token_ids": [64]}\n\n' + tail] * 2
    stream = connect(proxy).stream("Hello")
    assert next(stream).text == "a"
    with pytest.raises(pipit_client.ConnectionFailed):
        next(stream)
    assert len(proxy.answers) == 1


@pytest.mark.parametrize("flavour", ["http", "http-async"])
def test_a_stream_tells_the_server_how_long_it_has(connect, proxy):
    """Or one that stalled near its deadline would wait a whole timeout more."""
    proxy.answers += [b'200 OK\r\n\r\ndata: {"text": "a", "token_ids": [64]}\n\n']
    stream = connect(proxy).stream("Hello", timeout=300)
    next(stream)
    stream.close()
    assert 0 < json.loads(proxy.bodies[0])["timeout"] <= 300


def test_another_kind_of_server_is_not_mistaken_for_pipit(proxy):
    proxy.answers += [b"200 OK\r\n\r\n<html>", b"404 Not Found\r\n\r\n{}"]
    with Client(proxy.url) as client:
        for words in ("did not answer as a Pipit server does", "answered 404"):
            with pytest.raises(pipit_client.PipitError, match=words):
                client.tokenize("Hello")
