"""Drives an engine in process."""

from dataclasses import dataclass, field
from types import SimpleNamespace

from pipit_model.decoders.checkpoint import DecoderCheckpoint
from pipit_server.engine.limits import EngineOptions
from pipit_server.engine.loading import load_engine
from tests.support.audits import audit


@dataclass
class Output:
    token_ids: list = field(default_factory=list)
    logprobs: list = field(default_factory=list)
    prompt_logprobs: list = field(default_factory=list)
    finish: str | None = None
    cached_tokens: int = field(default=0, compare=False)


class Outputs(dict):
    """Each request's output by id, put together from the reports of the steps."""

    preemptions = 0
    steps = 0
    guessed = 0

    def __missing__(self, request_id):
        self[request_id] = Output()
        return self[request_id]

    def record(self, report):
        self.preemptions += len(report.preempted)
        self.steps += 1
        for started in report.started:
            if not self[started.request_id].token_ids:  # it starts again after a preemption
                self[started.request_id].cached_tokens = started.cached_tokens
        for update in report.updates:
            output = self[update.request_id]
            assert output.finish is None, "an update came after the end"
            output.token_ids += update.token_ids
            output.logprobs += update.logprobs
            output.prompt_logprobs += update.prompt_logprobs
            output.finish = update.finish
            self.guessed += update.guessed


def open_engine(folder, draft=None, **options):
    checkpoint = DecoderCheckpoint.open(folder)
    options = EngineOptions(**{"device": "cpu"} | options)
    engine, _ = load_engine(checkpoint, options, draft=draft and DecoderCheckpoint.open(draft))
    if checkpoint.pairs:
        engine.runner.decoder.add_adapter(0, checkpoint.pairs)
    return engine


def drafter_of(guess):
    """An engine's drafter, from a function of one sequence and the most that it may guess."""
    return SimpleNamespace(
        guess=lambda rooms: {sequence: guess(sequence, room) for sequence, room in rooms.items()},
        remember=lambda sequence: None,
    )


def fix_cost(runner, fixed, per_token):
    """In seconds a step, so that no decision depends on this machine's speed."""
    runner.cost.of = lambda tokens: fixed + per_token * tokens
    runner.cost.per_prompt_token = per_token
    runner.cost.record = lambda *_: None


def run(engine, *requests):
    """Add the requests and step until the engine is idle, and has given all its pages back."""
    for request in requests:
        engine.add(request)
    outputs = Outputs()
    while engine.has_work:
        outputs.record(engine.step())
    audit(engine.scheduler.pool)
    return outputs
