"""Carries out the turns, and records each figure as it comes."""

import time
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

from benchmarks.compare.installation import Installation
from benchmarks.compare.plan import Turn
from benchmarks.compare.processes import Library, Running, Server
from benchmarks.compare.results import append_record, score, unit_of
from pipit_server.bench.errors import BenchError
from pipit_server.bench.workloads import WORKLOADS


@dataclass(frozen=True)
class Comparison:
    installation: Installation
    results: Path
    seed: int
    requests: int | None  # fewer than a workload's own, for a short trial

    def run(self, turns: list[Turn]) -> None:
        """One contender's failure does not cost the others their turns, but fails the run."""
        failed = set()
        for turn in turns:
            name = turn.contender.name
            try:
                self._take(turn)
            except BenchError as error:
                print(f"{name} FAILED: {error}", flush=True)
                append_record(self.results, "failure", {"contender": name, "error": str(error)})
                failed.add(name)
        if failed:
            raise BenchError(f"these contenders failed: {', '.join(sorted(failed))}")

    def _take(self, turn: Turn) -> None:
        contender = turn.contender
        # Within a repeat everyone gets the same requests, and no cache has seen them.
        seed = self.seed + turn.repeat
        identity = {
            "contender": contender.name,
            "engine": contender.engine,
            "model": contender.model,
            "precision": contender.precision,
            "flags": turn.flags,
            "seed": seed,
        }
        with closing(self._start(turn)) as running:
            running.wait_until_ready()
            ready_seconds = time.perf_counter() - running.started_at
            for name in turn.workloads:
                workload = WORKLOADS[name].resized(None, self.requests)
                record = identity | {"workload": name} | running.measure(name, workload, seed)
                append_record(self.results, "workload", record)
                figure = f"{score(record):.1f} {unit_of(name)} in {record['seconds']:.1f} s"
                print(f"repeat {turn.repeat + 1}, {contender.name}, {name}: {figure}", flush=True)
            process = {
                "workloads": turn.workloads,
                "version": running.version(),
                "ready_seconds": ready_seconds,
                "peak_memory_bytes": running.peak_memory_bytes(),
                "seconds": time.perf_counter() - running.started_at,
            }
            append_record(self.results, "process", identity | process)

    def _start(self, turn: Turn) -> Running:
        command = self.installation.command(turn.contender, turn.flags)
        if turn.contender.is_server:
            return Server(command, turn.contender.engine)
        return Library(command)
