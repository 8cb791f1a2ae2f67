"""How soon the worker's loop drops a request whose caller has left, counted in steps."""

import pytest

from pipit_server.engine.engine import Engine
from pipit_server.engine.messages import Abort, Add, Load, Loaded, Ping, Stepped
from pipit_server.engine.requests import Request
from pipit_server.engine.worker import Worker
from tests.cuda.simulated_queue import SimulatedRunner
from tests.support.engines import Outputs, open_engine, run
from tests.support.tiny_models import save_tiny_model

MODEL = 7
LEAVER = Request(0, list(range(40)), 50)
NEIGHBOUR = Request(1, [3], 30)


class _IdleError(Exception):
    pass


class LeftWorker(Worker):
    """The real loop and engine, with this thread in place of the front end and its socket.

    The abort comes at the worst moment: behind other messages, as a step has just begun.
    """

    def __init__(self, engine, requests, leaves_in_step):
        super().__init__(link=None)
        self._engine, self._requests, self.reports = engine, requests, []
        step = engine.step

        def interrupted_step():
            if len(self.reports) == leaves_in_step:
                for message in (Ping(), Ping(), Ping(), Abort(MODEL, LEAVER.id)):
                    self._inbox.put(message)
            return step()

        engine.step = interrupted_step

    def _read(self):
        self._inbox.put(Load(MODEL, recipe=None))

    def _build(self, model, recipe):
        return self._engine, None

    def _send(self, event):
        if isinstance(event, Loaded):
            for request in self._requests:
                self._inbox.put(Add(MODEL, request))
        elif isinstance(event, Stepped):
            self.reports.append(event.report)
            if not self._engine.has_work:
                raise _IdleError


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    save_tiny_model(folder, "gpt2")
    return folder


def reports_of(folder, requests, leaves_in_step, overlap, **options):
    engine = open_engine(folder, step_tokens=8, **options)
    if overlap:  # as on a GPU
        runner = SimulatedRunner(engine.runner.decoder, engine.limits)
        engine = Engine(runner, engine.limits, overlap=True)
    worker = LeftWorker(engine, requests, leaves_in_step)
    with pytest.raises(_IdleError):
        worker.run()
    engine.scheduler.pool.audit(running=[])
    return worker.reports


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
