"""Python runs this at start-up if its folder is on PYTHONPATH. It gives a real worker faults.

A request's seed picks its fault. Files in the folder named by FAULT_SWITCHES turn on the rest.
"""

import os
import sys
import time
from pathlib import Path

RAISES, SPINS, IS_SLOW, IS_REFUSED = 601, 602, 603, 604


def _compute_for(seconds):
    until = time.monotonic() + seconds
    while time.monotonic() < until:
        pass


def _install(switches):
    if (switches / "cannot-start").exists():
        os._exit(3)
    from pipit_server.engine.decoder.engine import Engine

    add, step = Engine.add, Engine.step

    def faulty_add(self, request, constraint=None):
        if request.sampling.seed == IS_REFUSED:
            raise ValueError(f"cannot take {request.prompt_ids}")
        add(self, request, constraint)

    def faulty_step(self):
        if (switches / "brake").exists():
            time.sleep(0.05)
        for sequence in self.scheduler.running:
            if len(sequence.tokens) - sequence.prompt_length < 3:
                continue
            seed = sequence.request.sampling.seed
            if seed == RAISES:
                raise RuntimeError("a fault in a step")
            if seed == SPINS and not (switches / "has-spun").exists():
                (switches / "has-spun").touch()
                _compute_for(600)
            if seed == IS_SLOW and (slow := switches / "slow-seconds").exists():
                _compute_for(float(slow.read_text()))
                slow.unlink()
        return step(self)

    Engine.add, Engine.step = faulty_add, faulty_step


if "pipit_server.worker.main" in sys.orig_argv:
    _install(Path(os.environ["FAULT_SWITCHES"]))
