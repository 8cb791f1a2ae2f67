"""A worker that is killed, hangs, raises or cannot start."""

import shutil

import psutil
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from tests.operations.faulty_worker.sitecustomize import IS_REFUSED, IS_SLOW, RAISES, SPINS
from tests.operations.soak.clients import essence
from tests.operations.support import LONG, has_ended, wait_for_requests
from tests.support.servers import TRANSPORTS, Refused, serving, wait_until

HANG_SECONDS = 1
SHORT = {"prompt": "Hello", "max_tokens": 12, "ignore_eos": True}
ROW = {"model": "digits", "features": [3] * 64}


@pytest.fixture(scope="module")
def spare_folder(tmp_path_factory):
    from pipit_model.bundled import digits_folder

    return shutil.copytree(digits_folder(), tmp_path_factory.mktemp("spare") / "spare")


@pytest.fixture(scope="module")
def fragile(tiny_folder, spare_folder, with_faults):
    arguments = ("--threads", 1, "--max-running", 4, "--hang-seconds", HANG_SECONDS)
    with serving(tiny_folder, "digits", spare_folder, *arguments, environment=with_faults) as own:
        yield own


@pytest.fixture
def restarts(fragile):
    """How many there have been in this test."""
    before = fragile.metric("engine_restarts_total")
    yield lambda: fragile.metric("engine_restarts_total") - before
    fragile.wait_until_idle()
    wait_until(lambda: readiness(fragile) == (200, "SERVING"))


def readiness(server):
    reply = health_pb2_grpc.HealthStub(server.channel).Check(health_pb2.HealthCheckRequest())
    return server.http.get("/ready").status_code, reply.ServingStatus.Name(reply.status)


def test_replies_go_on_unbroken_after_a_kill(fragile, restarts, brake, pool):
    long = LONG | {"max_tokens": 150}
    requests = [
        long | {"seed": 1, "logprobs": 2},
        long | {"seed": 2, "frequency_penalty": 1.0, "repetition_penalty": 1.2},
        long | {"seed": 3, "regex": "[a-z]{2000}", "ignore_eos": False},
        long | {"seed": 4, "stop": "never said"},
        long | {"seed": 5},  # this one is still waiting
    ]
    alone = [fragile.generate(**request) for request in requests]
    tokens = fragile.metric("generated_tokens_total")
    with brake():
        calls = [
            pool.submit(fragile.generate, TRANSPORTS[(n + 1) % 4], **request)
            for n, request in enumerate(requests)
        ]
        wait_for_requests(fragile, len(calls))
        wait_until(lambda: fragile.metric("generated_tokens_total") > tokens + 16)
        fragile.worker.kill()
        wait_until(lambda: readiness(fragile) == (503, "NOT_SERVING"))
        assert not any(call.done() for call in calls)
    assert fragile.http.get("/health").status_code == 200
    with pytest.raises(Refused, match="deadline_exceeded"):
        fragile.generate(**SHORT, timeout=0.01)
    row = fragile.post("/classify", ROW)  # it waits for the engine
    assert [essence(call.result()) for call in calls] == [essence(reply) for reply in alone]
    assert row == fragile.post("/classify", ROW)
    assert (restarts(), fragile.metric("generated_tokens_total")) == (1, tokens + 5 * 150)


@pytest.mark.slow
def test_only_a_request_that_crashes_it_alone_fails(fragile, restarts, brake, pool):
    long = LONG | {"max_tokens": 100}
    alone = [fragile.generate(**long, seed=seed)["token_ids"] for seed in (1, 2)]
    with brake():
        before = pool.submit(fragile.generate, "sse", **long, seed=1)
        wait_for_requests(fragile, 1)
        culprit = pool.submit(fragile.generate, **long, seed=RAISES)
        after = pool.submit(fragile.generate, "grpc-stream", **long, seed=2)
        wait_until(lambda: restarts() == 2)
    with pytest.raises(Refused, match=r"500 internal.*even when it runs alone"):
        culprit.result()
    assert [call.result()["token_ids"] for call in (before, after)] == alone
    wait_until(lambda: restarts() == 3)


def test_a_request_that_the_engine_refuses_costs_no_restart(fragile, restarts):
    with pytest.raises(Refused, match="500 internal"):
        fragile.generate(prompt=[31337, 31338], seed=IS_REFUSED)
    assert restarts() == 0
    assert "ValueError" in fragile.log
    assert "31337, 31338" not in fragile.log


@pytest.mark.slow
def test_a_slow_step_is_not_a_hang(fragile, restarts, switches):
    (switches / "slow-seconds").write_text(str(1.5 * HANG_SECONDS))
    assert len(fragile.generate(**SHORT, seed=IS_SLOW)["token_ids"]) == 12
    assert (restarts(), readiness(fragile)) == (0, (200, "SERVING"))


@pytest.mark.slow
def test_a_step_that_computes_for_ever(fragile, restarts):
    resumed = fragile.generate("sse", **SHORT, seed=SPINS)
    assert "one step took more than 4 s" in fragile.log
    assert essence(resumed) == essence(fragile.generate(**SHORT, seed=SPINS))
    assert restarts() == 1


@pytest.mark.slow
def test_a_stopped_worker_and_a_model_whose_files_have_gone(fragile, restarts, spare_folder):
    alone, stopped = fragile.generate(**SHORT, seed=1), fragile.worker
    moved = spare_folder.rename(spare_folder.with_name("moved"))
    stopped.suspend()
    assert essence(fragile.generate("grpc", **SHORT, seed=1)) == essence(alone)
    assert "it did nothing for 1 s" in fragile.log
    assert has_ended(stopped)
    with pytest.raises(Refused, match="503 unavailable: spare did not come back"):
        fragile.post("/classify", ROW | {"model": "spare"})
    assert readiness(fragile) == (503, "NOT_SERVING")
    moved.rename(spare_folder)
    wait_until(lambda: readiness(fragile) == (200, "SERVING"))
    assert fragile.post("/classify", ROW | {"model": "spare"})["model"] == "spare"
    assert restarts() == 1


@pytest.mark.slow
def test_nobody_waits_for_an_engine_that_cannot_start(with_faults, tmp_path):
    with serving("digits", environment=with_faults | {"FAULT_SWITCHES": str(tmp_path)}) as server:
        (tmp_path / "cannot-start").touch()
        server.worker.kill()
        for _ in ("one that waited", "a new one"):
            with pytest.raises(Refused, match=r"503.*cannot start.*status 3"):
                server.post("/classify", ROW)
        pauses = [line.split()[-2] for line in server.log.splitlines() if "restarts in" in line]
        assert pauses[:3] == ["0.1", "0.2", "0.4"]
        (tmp_path / "cannot-start").unlink()
        wait_until(lambda: readiness(server) == (200, "SERVING"))
        assert server.post("/classify", ROW)["model"] == "digits"

        if psutil.LINUX:  # even a worker that can run no code dies with its front end
            worker = server.worker
            worker.suspend()
            server.process.kill()
            wait_until(lambda: has_ended(worker))
