"""What the tests of operation share."""

import copy
import functools
import json
import socket
import types

import httpx
import psutil

from pipit_proto.v1 import inference_pb2_grpc
from tests.support.servers import wait_until

ALICE, BOB, ADMIN = "alice-secret", "bob-secret", "admin-secret"
SLOW_SECONDS = 2
LONG = {"prompt": "Once upon", "max_tokens": 300, "ignore_eos": True}


def bearer(key):
    return {"authorization": f"Bearer {key}"}


def use_key(server, key):
    server.http.headers.update(bearer(key))
    calls = vars(inference_pb2_grpc.InferenceStub(server.channel))
    metadata = list(bearer(key).items())
    server.stub = types.SimpleNamespace(
        **{name: functools.partial(call, metadata=metadata) for name, call in calls.items()}
    )


def as_caller(server, key):
    """The same server, called with another key."""
    other = copy.copy(server)
    # It speaks plain HTTP, and loading the authorities would take longer than the test.
    other.http = httpx.Client(base_url=server.url, timeout=120, trust_env=False, verify=False)
    use_key(other, key)
    return other


def connect(server):
    return socket.create_connection(("127.0.0.1", server.http.base_url.port), timeout=60)


def post_head(path, length):
    head = f"POST {path} HTTP/1.1\r\nAuthorization: Bearer {ALICE}\r\nContent-Length: {length}"
    return f"{head}\r\n\r\n".encode()


def read_refusal(link):
    """The status and the error of the next reply."""
    with link.makefile("rb") as stream:
        status = int(stream.readline().split()[1])
        headers = dict(line.strip().split(b": ", 1) for line in iter(stream.readline, b"\r\n"))
        return status, json.loads(stream.read(int(headers[b"content-length"])))["error"]


def wait_for_requests(server, count):
    """Until so many are admitted, and some are running."""

    def have_arrived():
        values = {"pipit_requests_running": 0, "pipit_requests_waiting": 0}
        for sample in server.samples():
            if sample.name in values:
                values[sample.name] += sample.value
        return values["pipit_requests_running"] and sum(values.values()) == count

    wait_until(have_arrived)


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True
