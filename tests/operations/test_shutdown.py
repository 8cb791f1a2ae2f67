"""SIGTERM and Ctrl-C."""

import signal

import psutil
import pytest

from tests.operations.support import LONG, has_ended, wait_for_requests
from tests.support.servers import TRANSPORTS, Refused, serving, wait_until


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
