"""A caller that leaves, a deadline, and a full queue.

The front end needs no step to notice that a caller has left. engine/test_aborts.py counts the
steps that the worker then takes.
"""

import json
import socket
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest

from pipit_proto.v1 import inference_pb2 as pb
from tests.support.servers import TRANSPORTS, Refused, serving, wait_until

LONG = {"model": "gpt2", "prompt": "Once", "max_tokens": 1000, "ignore_eos": True}


def begin(server, transport, **fields):
    """Start a request, and return the function that abandons it."""
    if transport == "grpc":
        return server.stub.Generate.future(pb.GenerateRequest(**fields)).cancel
    if transport == "grpc-stream":
        return server.stub.GenerateStream(pb.GenerateStreamRequest(**fields)).cancel
    body = json.dumps(fields | {"stream": transport == "sse"}).encode()
    link = socket.create_connection(("127.0.0.1", server.http.base_url.port))
    link.sendall(b"POST /generate HTTP/1.1\r\nHost: x\r\nContent-Length: %d\r\n\r\n" % len(body))
    link.sendall(body)
    return link.close


@pytest.mark.parametrize("transport", TRANSPORTS)
def test_a_caller_that_leaves_is_cancelled_and_counted_once(server, transport):
    cancelled = server.metric("requests_total", outcome="cancelled")
    calls, tokens = server.metric("requests_total"), server.metric("generated_tokens_total")
    steps = server.metric("batch_size_count")
    leave = begin(server, transport, **LONG)
    wait_until(lambda: server.metric("generated_tokens_total") > tokens)
    server.worker.suspend()
    try:
        leave()
        wait_until(lambda: server.metric("requests_total", outcome="cancelled") > cancelled)
    finally:
        server.worker.resume()
    server.wait_until_idle()
    assert server.metric("generated_tokens_total") - tokens < 1000
    # Tokens are not counted once their caller has left, but steps are.
    assert server.metric("batch_size_count") - steps < 900
    assert server.metric("requests_total", outcome="cancelled") == cancelled + 1
    assert server.metric("requests_total") == calls + 1


@pytest.mark.parametrize("transport", TRANSPORTS)
def test_timeout(server, transport):
    with pytest.raises(Refused, match=r"deadline_exceeded.*0\.1 s") as raised:
        server.generate(transport, **LONG, timeout=0.1)
    assert raised.value.status in (504, 200, grpc.StatusCode.DEADLINE_EXCEEDED)


def test_one_bounded_queue_covers_both_transports(tiny_folder):
    how = {"prompt": "a", "max_tokens": 4, "ignore_eos": True}
    with (
        serving(tiny_folder, "--max-running", 2, "--max-waiting", 4) as server,
        ThreadPoolExecutor(20) as pool,
    ):
        server.worker.suspend()  # so that nothing finishes before all have arrived
        try:
            calls = [pool.submit(server.generate, TRANSPORTS[n % 4], **how) for n in range(20)]
            wait_until(lambda: sum(call.done() for call in calls) == 14)
            response = server.http.post("/generate", json=how | {"stream": True})
        finally:
            server.worker.resume()
        assert (response.status_code, response.headers["retry-after"]) == (429, "1")
        errors = [error for call in calls if (error := call.exception())]
        assert [error.type for error in errors] == ["overloaded"] * 14
        assert {error.status for error in errors} <= {429, grpc.StatusCode.RESOURCE_EXHAUSTED}
        with pytest.raises(Refused, match=r"413.*7 replies"):
            server.generate(prompts=["a"] * 7)
        server.wait_until_idle()
