"""A CPU runner that measures its own steps."""

import time
from collections.abc import Callable

from pipit_model.decoders.decoder import Decoder
from pipit_model.kernels.cpu.packing import PackedMatrix
from pipit_server.engine.decoder.engine import Drawn
from pipit_server.engine.decoder.scheduler import Plan
from pipit_server.engine.drafting.estimates import StepCost
from pipit_server.engine.limits import EngineLimits
from pipit_server.engine.runners.replay import ReplayRunner


class TimedRunner(ReplayRunner):
    def __init__(self, decoder: Decoder[PackedMatrix], limits: EngineLimits, drawable: int) -> None:
        super().__init__(decoder, limits, drawable)
        self.cost = StepCost()

    def launch(self, plan: Plan) -> Callable[[], Drawn]:
        recorded, start = len(self._recordings), time.perf_counter()
        result = super().launch(plan)
        if len(self._recordings) == recorded:  # a step that is being recorded is slow only once
            tokens = sum(chunk.end - chunk.start for chunk in plan.chunks)
            self.cost.record(tokens, time.perf_counter() - start)
        return result
