"""SIGTERM and Ctrl-C, and launchers that are frozen."""

import signal

import psutil
import pytest

from benchmarks.request_cost import uploads
from pipit_proto.v1 import inference_pb2 as pb
from tests.operations.support import (
    LONG,
    connect,
    has_ended,
    post_head,
    read_refusal,
    wait_for_requests,
)
from tests.support.servers import TRANSPORTS, Refused, as_refusal, serving, wait_until


def test_open_requests_finish_and_new_ones_are_refused(tiny_folder, with_faults, brake, pool):
    with serving(tiny_folder, "--threads", 1, environment=with_faults) as server:
        worker = server.worker
        with brake():
            calls = [pool.submit(server.generate, way, **LONG, seed=1) for way in TRANSPORTS]
            wait_for_requests(server, len(calls))
            server.process.terminate()
            worker.terminate()  # as a service manager does
            wait_until(lambda: server.http.get("/ready").status_code == 503)
            for transport in TRANSPORTS:
                with pytest.raises(Refused, match="unavailable: the server is shutting down"):
                    server.generate(transport, prompt="a")
        [tokens] = {tuple(call.result()["token_ids"]) for call in calls}
        assert len(tokens) == LONG["max_tokens"]
        assert server.process.wait() == 0
        assert has_ended(worker)
        assert "Traceback" not in server.log


def test_what_outlasts_the_grace_time_gets_an_error(tiny_folder, with_faults, brake, pool):
    arguments = ("--threads", 1, "--grace-seconds", 0.2)
    with serving(tiny_folder, *arguments, environment=with_faults) as server, brake():
        worker = server.worker
        calls = [pool.submit(server.generate, way, **LONG) for way in TRANSPORTS]
        wait_for_requests(server, len(calls))
        server.process.send_signal(signal.SIGINT)
        assert [call.exception().type for call in calls] == ["unavailable"] * 4
        assert server.process.wait() == 0
        assert has_ended(worker)


@pytest.mark.slow
def test_calls_that_have_not_reached_the_worker_get_the_same_error(pool):
    endless = uploads.empty_rows(5_000_000)
    with serving("digits", "--grace-seconds", 0.2) as server, connect(server) as link:
        link.sendall(post_head("/classify", 1000) + b"half a body")
        rest = pool.submit(server.http.post, "/classify", content=endless)
        rpc = server.stub.Classify.future(pb.ClassifyRequest(csv=endless))
        wait_until(lambda: server.metric("requests_waiting", model="digits") == 2)
        [launcher] = wait_until(lambda: server.children("table_reader"))
        readers = wait_until(launcher.children)
        launcher.suspend()
        server.process.terminate()
        error = {"message": "the server is shutting down", "type": "unavailable", "param": None}
        assert (rest.result().status_code, rest.result().json()["error"]) == (503, error)
        assert read_refusal(link) == (503, error)
        with pytest.raises(Refused, match="the server is shutting down"), as_refusal():
            rpc.result()
        assert server.process.wait(30) == 0
        wait_until(lambda: all(map(has_ended, [launcher, *readers])))
        assert "Traceback" not in server.log


@pytest.mark.slow
def test_frozen_launchers_are_replaced_and_do_not_outlive_the_server(tiny_folder):
    with serving(tiny_folder, "digits", "--threads", 1) as server:

        def use_both(word):
            reply = server.http.post("/classify", content=uploads.workbook(3))
            assert len(reply.json()["results"]) == 3
            assert server.generate(prompt="a", regex=word)["text"] == word
            return [*server.children("table_reader"), *server.worker.children()]

        tables, grammars = use_both("b")
        for reader in tables.children():  # or the next table would need no fork
            reader.kill()
        tables.suspend()
        grammars.suspend()
        replacements = use_both("c")
        assert has_ended(tables)
        assert has_ended(grammars)
        for launcher in replacements:
            launcher.suspend()
        wait_until(lambda: {x.status() for x in replacements} == {psutil.STATUS_STOPPED})
        server.process.kill()
        wait_until(lambda: all(map(has_ended, replacements)), 20)
        assert "Traceback" not in server.log


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_during_loading(number):
    with serving("digits", connect=False) as server:
        [worker] = wait_until(psutil.Process(server.process.pid).children)
        if number == signal.SIGTERM:
            wait_until(lambda: "Loading" in server.log)
            worker.suspend()  # so that loading never ends
        server.process.send_signal(number)
        assert server.process.wait() == 0
        assert has_ended(worker)
        assert "Traceback" not in server.log
