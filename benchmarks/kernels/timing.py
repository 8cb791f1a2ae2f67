"""Runs a step on any build of the C extension, with a clock around each kernel."""

import importlib.util
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple
from unittest.mock import patch

from benchmarks.kernels.steps import Step
from pipit_model.kernels.cpu.backend import CpuKernels
from pipit_model.kernels.recording import Recording

PYTHON, WHOLE = "between kernels", "the whole step"
_NAP_SECONDS = 0.001  # after which the other build's threads have stopped spinning


class Call(NamedTuple):
    name: str
    arguments: tuple[Any, ...]  # without the variant and the threads
    seconds: float


def load_build(path: Path) -> ModuleType:
    """Its kernels must take the arguments that this tree's do."""
    spec = importlib.util.spec_from_file_location("_native", path)
    if not (spec and spec.loader):
        raise SystemExit(f"{path} is not a build of the extension")
    build = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(build)
    return build


def time_step(step: Step, build: ModuleType, keeps_arguments: bool) -> tuple[list[Call], float]:
    """The calls, and the seconds of the step. Kept outputs cannot be reused, which is slow."""
    calls: list[Call] = []
    clock, usual_run = time.perf_counter, CpuKernels._run

    def timed(kernel: Callable[..., None], arguments: tuple[Any, ...]) -> None:
        name = kernel.__name__
        function, start = getattr(build, name), clock()
        function(*arguments)
        calls.append(Call(name, arguments[2:] if keeps_arguments else (), clock() - start))

    def run(kernels: CpuKernels, kernel: Callable[..., None], *arguments: Any) -> None:
        if kernels._recording is None:
            timed(kernel, (*kernels._on, *arguments))
        else:
            usual_run(kernels, kernel, *arguments)

    def play(recording: Recording) -> None:
        for call in recording.calls:
            timed(call.func, call.args)

    with patch.object(CpuKernels, "_run", run), patch.object(Recording, "play", play):
        time.sleep(_NAP_SECONDS)
        start = clock()
        step()
        return calls, clock() - start


def seconds_by_label(step: Step, build: ModuleType, labels: list[str]) -> dict[str, float]:
    calls, whole = time_step(step, build, keeps_arguments=False)
    seconds: Any = Counter()
    for label, call in zip(labels, calls, strict=True):
        seconds[label] += call.seconds
    return {**seconds, PYTHON: whole - seconds.total(), WHOLE: whole}
