"""How the C kernels scale with threads: output tokens a second in the engine, without HTTP.

python -m benchmarks.threads MODEL [--dtype int8] [--threads 1 2 4 8 16]
"""

import argparse
import statistics
import time
from pathlib import Path

from pipit_model.decoders.checkpoint import DecoderCheckpoint
from pipit_model.kernels.sampling import SamplingParams
from pipit_server.bench.workloads import SAMPLING, WORKLOADS, rng_for
from pipit_server.engine import host
from pipit_server.engine.decoder.engine import Engine
from pipit_server.engine.decoder.messages import Request
from pipit_server.engine.limits import EngineOptions
from pipit_server.engine.loading import load_engine

_WORKLOADS = ("solo", "crowd", "long")


def tokens_per_second(engine: Engine, name: str, seed: int) -> float:
    """Each of the workload's clients sends one request."""
    workload = WORKLOADS[name]
    requests = workload.resized(None, workload.clients).draw(rng_for(name, seed))
    start = time.perf_counter()
    for number, request in enumerate(requests):
        sampling = SamplingParams(seed=request.seed, **SAMPLING)
        engine.add(Request(number, list(request.prompt), request.max_tokens, sampling))
    while engine.has_work:
        engine.step()
    return sum(request.max_tokens for request in requests) / (time.perf_counter() - start)


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.threads", description=__doc__)
    parser.add_argument("model", type=Path, help="a folder")
    parser.add_argument("--dtype", default="auto")
    parser.add_argument("--threads", type=int, nargs="+", default=[1, 2, 4, 8, 16])
    parser.add_argument("--runs", type=int, default=3)
    arguments = parser.parse_args()
    checkpoint = DecoderCheckpoint.open(arguments.model)
    host.collect_seldom()
    print(f"{'threads':>8}" + "".join(f"{name:>10}" for name in _WORKLOADS))
    for threads in arguments.threads:
        options = EngineOptions("cpu", arguments.dtype, threads, speculation=False)
        engine, facts = load_engine(checkpoint, options)
        rates = [
            statistics.median(tokens_per_second(engine, name, s) for s in range(arguments.runs))
            for name in _WORKLOADS
        ]
        cells = "".join(f"{rate:10.1f}" for rate in rates)
        print(f"{threads:8}{cells}  {facts.kernels}", flush=True)


if __name__ == "__main__":
    main()
