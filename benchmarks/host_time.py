"""The host's time for one decoding step on a GPU, with launches that do nothing.

    python -m benchmarks.host_time

It needs no GPU. While this is shorter than the device's own time, overlap hides it.
"""

import statistics
import time
from types import SimpleNamespace
from typing import Any

import torch

from pipit_model.kernels.definitions import CPU
from pipit_model.kernels.torch_arrays import TorchArrays
from pipit_server.engine.decoder.engine import Engine
from pipit_server.engine.decoder.messages import Request
from pipit_server.engine.host import collect_seldom
from pipit_server.engine.limits import EngineLimits
from pipit_server.engine.runners.graphs import GraphRunner
from pipit_server.engine.shared import SharedEngine
from pipit_server.worker.messages import Stepped, frame

PROMPT_TOKENS, NEW_TOKENS, VOCAB, REPEATS = 16, 128, 50257, 9


class IdleRunner(GraphRunner):
    def _run_layout(self, layout: Any) -> None:
        self._results.zero_()

    def _launch_kernels(self, step: Any, *_: Any, **__: Any) -> Any:
        return self._transfers.fetch(self._results[: len(step.draw_rows)])


def step_seconds(streams: int, in_worker: bool) -> float:
    """`in_worker` adds sorting the report by model, and framing it for the front end."""
    limits = EngineLimits(256, 4096, 256 * 10, 1024)
    kernels = TorchArrays(CPU)
    decoder: Any = SimpleNamespace(kernels=kernels, adapters=set(), new_cache=lambda *sizes: [])
    queue: Any = SimpleNamespace(
        host_buffer=lambda words: torch.zeros(words, dtype=torch.int32),
        copy=torch.Tensor.copy_,
        mark=lambda: lambda: None,
        capture=lambda work: lambda: None,
    )
    plain = Engine(IdleRunner(decoder, limits, VOCAB, queue), limits, overlap=True)
    engine = SharedEngine(plain, decoder, lambda: None) if in_worker else plain
    for number in range(streams):
        engine.add(Request(number, [number] * (PROMPT_TOKENS - number % 16), NEW_TOKENS))
    engine.step()
    start = time.perf_counter()
    for _ in range(NEW_TOKENS - 2):
        report: Any = engine.step()
        for model, stepped in report.items() if in_worker else ():
            frame(Stepped(model, stepped))
    return (time.perf_counter() - start) / (NEW_TOKENS - 2)


def main() -> None:
    torch.set_num_threads(1)
    collect_seldom()  # as the worker does
    for streams in (1, 32, 256):
        engine, worker = (
            1000 * statistics.median(step_seconds(streams, in_worker) for _ in range(REPEATS))
            for in_worker in (False, True)
        )
        print(f"{streams:3} streams: {engine:.3f} ms in the engine, {worker:.3f} ms in the worker")


if __name__ == "__main__":
    main()
