"""How soon the worker's loop drops a request whose caller has left, counted in steps."""

import pytest

from pipit_model.decoders.checkpoint import DecoderCheckpoint
from pipit_server.engine.decoder.engine import Engine
from pipit_server.engine.decoder.messages import Request
from pipit_server.kinds import Kind
from pipit_server.worker.loop import Worker
from pipit_server.worker.messages import Abort, AddRequest, Load, Ping, Stepped
from tests.cuda.simulated_queue import SimulatedRunner, watched_decoder
from tests.support.audits import audit
from tests.support.cpu_on_torch import CpuOnTorch
from tests.support.engines import Outputs, open_engine, run
from tests.support.tiny_models import save_tiny_model

MODEL = 7
LEAVER = Request(0, list(range(40)), 50)
NEIGHBOUR = Request(1, [3], 30)


def given(engine, wake):
    """Stands for a kind's loader."""
    return engine, None


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    save_tiny_model(folder, "gpt2")
    return folder


def reports_of(folder, requests, leaves_in_step, overlap, **options):
    engine = open_engine(folder, step_tokens=8, **options)
    if overlap:  # as on a GPU
        kernels = CpuOnTorch(engine.runner.kernels.weights, 1)
        decoder = watched_decoder(DecoderCheckpoint.open(folder), kernels)
        runner = SimulatedRunner(decoder, engine.limits)
        engine = Engine(runner, engine.limits, overlap=True)
    worker, reports, step = Worker(), [], engine.step

    def interrupted_step():
        """The abort comes at the worst moment: behind other messages, as a step has just begun."""
        if len(reports) == leaves_in_step:
            for message in (Ping(), Ping(), Ping(), Abort(MODEL, LEAVER.id)):
                worker.send(message)
        return {MODEL: step()}

    engine.step, engine.join, engine.shared_as = interrupted_step, lambda *_: None, None
    worker.load(Load(MODEL, Kind("", "", f"{__name__}:given"), engine))
    for request in requests:
        worker.send(AddRequest(MODEL, request))
    while not reports or engine.has_work:
        reports += (event.report for event in worker.turn(0) if isinstance(event, Stepped))
    audit(engine.scheduler.pool)
    return reports


def outputs_of(reports):
    outputs = Outputs()
    for report in reports:
        outputs.record(report)
    return outputs


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize(("phase", "step"), [("prefill", 1), ("decode", 10)])
def test_the_second_step_reports_its_row_and_pages_free(folder, phase, step, overlap):
    reports = reports_of(folder, [LEAVER], step, overlap)
    assert bool(outputs_of(reports)[LEAVER.id].token_ids) == (phase == "decode")
    first, second = reports[step:]
    assert (first.batch_size, first.running, first.kv_usage > 0) == (1, 1, True)
    assert (second.batch_size, second.running, second.kv_usage, second.updates) == (0, 0, 0, [])


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize("step", [1, 10], ids=["prefill", "decode"])
def test_a_waiting_request_has_its_row_in_the_second_step(folder, step, overlap):
    reports = reports_of(folder, [LEAVER, NEIGHBOUR], step, overlap, max_running=1)
    assert [started.request_id for started in reports[step + 1].started] == [NEIGHBOUR.id]
    assert outputs_of(reports[step + 1 :]) == run(open_engine(folder), NEIGHBOUR)


@pytest.mark.parametrize("overlap", [False, True])
def test_one_that_leaves_the_queue_never_starts(folder, overlap):
    last_step = NEIGHBOUR.max_tokens - 1  # after which the row would be the leaver's
    reports = reports_of(folder, [NEIGHBOUR, LEAVER], last_step, overlap, max_running=1)
    assert outputs_of(reports) == run(open_engine(folder), NEIGHBOUR)
    assert len(reports) == last_step + 2
