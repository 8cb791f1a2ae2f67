"""Fair shares, deadlines, and callers that leave or stall."""

import json
import socket

import grpc
import numpy as np
import pytest

from pipit_model.bundled import digits_folder
from pipit_model.classifiers.checkpoint import ClassifierCheckpoint
from pipit_proto.v1 import inference_pb2 as pb
from pipit_server.engine.batch.loading import load_classifier_engine
from pipit_server.engine.batch.messages import BatchRecipe, BatchRequest
from tests.operations.support import (
    ADMIN,
    ALICE,
    BOB,
    LONG,
    as_caller,
    bearer,
    connect,
    post_head,
    wait_for_requests,
)
from tests.support.servers import TRANSPORTS, Refused, wait_until

VERBOSE = LONG | {"max_tokens": 1000, "logprobs": 20}


def test_a_flood_leaves_another_key_a_place_and_a_turn(keyed, brake, pool):
    request = LONG | {"max_tokens": 100, "seed": 1}
    with brake():
        flood = [pool.submit(keyed.generate, TRANSPORTS[n % 4], **request) for n in range(24)]
        wait_until(lambda: sum(call.done() for call in flood) == 8)  # 16 of the 20 places
        wait_until(lambda: keyed.metric("requests_running") == 2)  # or Bob may get a free row
        bobs = pool.submit(as_caller(keyed, BOB).generate, **request)
        wait_for_requests(keyed, 17)
        bobs.result()  # at full speed, a stream's last write can come after the next reply's end
    refusals = [error for call in flood if (error := call.exception())]
    assert [(error.type, "its share" in error.message) for error in refusals] == [
        ("overloaded", True)
    ] * 8
    assert len(bobs.result()["token_ids"]) == 100
    ended = [line for line in keyed.log.splitlines() if 'outcome="ok"' in line][-17:]
    # Two run at a time, and Bob, who came last, is in the second pair.
    assert ['caller="key-2"' in line for line in ended].index(True) in (2, 3)


@pytest.mark.slow
@pytest.mark.parametrize("method", ["Generate", "GenerateStream"])
def test_a_grpc_deadline_ends_the_work_and_is_counted_as_one(keyed, brake, method):
    before = keyed.metric("requests_total", outcome="deadline_exceeded")
    with brake():
        with pytest.raises(grpc.RpcError) as raised:
            request = getattr(pb, f"{method}Request")(**LONG)
            list(getattr(keyed.stub, method)(request, timeout=0.3))
        keyed.wait_until_idle()
    assert raised.value.code() == grpc.StatusCode.DEADLINE_EXCEEDED
    assert keyed.metric("requests_total", outcome="deadline_exceeded") == before + 1


@pytest.mark.parametrize("padding", [0, 100_000])  # uvicorn stops reading after a large body
def test_a_caller_that_leaves_the_queue_is_never_run(keyed, brake, pool, padding):
    started = keyed.metric("queue_duration_seconds_count")
    body = json.dumps(LONG).encode() + b" " * padding
    with brake():
        running = pool.submit(keyed.generate, **LONG | {"prompt": None, "prompts": ["a", "b"]})
        wait_for_requests(keyed, 2)
        stream = keyed.stub.GenerateStream(pb.GenerateStreamRequest(**LONG))
        with connect(keyed) as link:
            link.sendall(post_head("/generate", len(body)))
            keyed.http.get("/health")  # so that the route is waiting when the body comes
            link.sendall(body)
            wait_for_requests(keyed, 4)
        stream.cancel()
        wait_for_requests(keyed, 2)
    running.result()
    assert keyed.metric("queue_duration_seconds_count") == started + 2


@pytest.fixture(scope="module")
def cramped(shared_keyed_server, tiny_folder):
    """The name of a model that holds 128 tokens, and feeds four in a step."""
    path, headers = "/admin/models/cramped", bearer(ADMIN)
    body = {"source": str(tiny_folder), "kv_cache_tokens": 128, "step_tokens": 4, "max_running": 4}
    shared_keyed_server.http.put(path, json=body, headers=headers).raise_for_status()
    yield "cramped"
    shared_keyed_server.http.delete(path, headers=headers).raise_for_status()


@pytest.mark.slow
def test_requests_that_do_not_fit_the_pool(keyed, cramped):
    request = LONG | {"model": cramped, "prompt": None, "max_tokens": 100, "seed": 1}
    with pytest.raises(Refused, match=r"400.*context of 128"):
        keyed.generate(**request | {"prompt": "a", "max_tokens": 128})
    replies = keyed.generate(**request | {"prompts": list("abcd")})["results"]
    assert [len(reply["token_ids"]) for reply in replies] == [100] * 4
    assert keyed.metric("preemptions_total", model=cramped) > 0


@pytest.mark.slow
def test_a_caller_that_leaves_in_prefill_is_gone_within_two_steps(keyed, cramped, brake):
    def steps():
        return keyed.metric("batch_size_count", model=cramped)

    cancelled, tokens = {"model": cramped, "outcome": "cancelled"}, "generated_tokens_total"
    request = pb.GenerateStreamRequest(model=cramped, prompt_token_ids=range(120), max_tokens=8)
    generated = keyed.metric(tokens)
    with brake():
        stream = keyed.stub.GenerateStream(request)
        wait_for_requests(keyed, 1)
        stream.cancel()
        wait_until(lambda: keyed.metric("requests_total", **cancelled))
        heard_at = steps()
        keyed.wait_until_idle()
    assert steps() <= heard_at + 2
    assert (keyed.metric("requests_total", **cancelled), keyed.metric(tokens)) == (1, generated)


@pytest.mark.slow
def test_a_client_that_reads_late_misses_no_token(keyed):
    stream = keyed.events("/generate", LONG | {"seed": 1, "stream": True})
    first = next(stream)
    keyed.wait_until_idle()
    ids = [token for event in (first, *stream) for token in event["token_ids"]]
    assert ids == keyed.generate(**LONG, seed=1)["token_ids"]


@pytest.mark.slow
def test_clients_that_never_read_hold_up_nothing_and_are_dropped(keyed):
    def dropped():
        return (
            keyed.metric("requests_total", transport="rest", outcome="cancelled"),
            keyed.metric("requests_total", transport="grpc", outcome="too_slow"),
        )

    expected = tuple(count + 1 for count in dropped())
    # More than the kernel will buffer.
    body = json.dumps(VERBOSE | {"prompt": None, "prompts": ["a"] * 4, "stream": True}).encode()
    options = [("grpc.http2.bdp_probe", 0), ("grpc.enable_http_proxy", 0)]
    with socket.socket() as link, grpc.insecure_channel(keyed.grpc_address, options) as channel:
        link.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        link.setsockopt(socket.IPPROTO_TCP, socket.TCP_MAXSEG, 536)
        link.connect(("127.0.0.1", keyed.http.base_url.port))
        link.sendall(post_head("/generate", len(body)) + body)
        stream = channel.unary_stream("/pipit.v1.Inference/GenerateStream")(
            pb.GenerateStreamRequest(**VERBOSE).SerializeToString(),
            metadata=list(bearer(ALICE).items()),
        )
        assert as_caller(keyed, BOB).generate(prompt="a", max_tokens=1)["token_ids"]
        wait_until(lambda: dropped() == expected)
        with pytest.raises(grpc.RpcError, match="not read within the limit"):
            list(stream)


@pytest.mark.slow
def test_callers_take_turns_in_a_classifiers_batches():
    recipe = BatchRecipe(ClassifierCheckpoint.open(digits_folder()), "cpu", "float32", 2, 1)
    engine, _ = load_classifier_engine(recipe)
    for number, caller in enumerate("aaaaab"):
        engine.add(BatchRequest(number, np.zeros((1, 64), np.float32), caller))
    engine.abort(1)
    started = []
    while engine.has_work:
        started += reports[0].started if (reports := engine.step()) else []
    assert started == [0, 5, 2, 3, 4]
