"""Runs the checks side by side, and then the timings one at a time."""

import argparse
import os
import sys
import tempfile
import textwrap
import time
from collections import defaultdict
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from benchmarks.gpu_check import report
from benchmarks.gpu_check.lanes import Job, Lane
from benchmarks.gpu_check.subjects import Subject, Workload, subjects

_SECONDS = 540  # which leaves time to clear up within ten minutes
# The shares of that time by which the weights are written and the checks are over.
_WEIGHTS_BY, _CHECKS_BY = 0.25, 0.7
_MOST_LANES = 16
_KERNELS = (
    *("embed", "norm", "rotate_and_store", "linear"),
    *("attention", "self_attention", "adapters", "delta_rule", "experts"),
)
_FAMILIES = (
    *("gemma", "phi-4-mini", "granite", "smollm3", "pythia", "mistral"),
    *("qwen2", "qwen3", "qwen3.5", "gemma 4", "gemma 4 with wide heads", "granite 4"),
)
_ONE_PASS = (
    *("resnet", "bert embedding", "mlp", "cnn", "vit", "bert reranker", "distilbert classifier"),
    *("roberta classifier", "xlm-roberta embedding", "mpnet embedding", "modernbert classifier"),
    *("llama classifier", "nomic_bert embedding", "gemma3_text embedding", "bert entities"),
)
_PIPIT_RUNS = {
    report.DEFAULT: ("default", False),
    report.CUBLAS: ("cuBLAS", False),
    report.TORCH: ("torch", False),
    "Pipit, top-k and top-p": ("default", True),
}
_ENGINE_CHECKS = (
    "graphs_against_eager",
    "launches_never_wait",
    "overlap_against_synchronous",
    "invariance",
    "capture_while_serving",
)
_SERVER_CHECKS = (
    "replies_equal_the_engines",
    "the_other_calls",
    "metrics_add_up",
    "a_worker_killed_in_mid_stream",
    "locust",
)


class Session:
    def __init__(self, device: str, seconds: float, only: str) -> None:
        self.device, self.failed, self.not_run = device, list[str](), list[str]()
        self.has_matched = False  # whether `only` has let any job through
        self._start, self._seconds, self._only = time.monotonic(), seconds, only
        self._lanes: dict[object, Lane] = defaultdict(Lane)

    def run(self, lane: object, job: Job, by: float = 1, *, always: bool = False) -> Any:
        """The job's result, or None if it failed or was not asked for."""
        if not always and self._only not in job.title:
            return None
        self.has_matched |= not always
        outcome = self._lanes[lane if self.device == "cuda" else None].run(
            job, self._start + by * self._seconds
        )
        verdict = {True: "ok", False: "FAIL", None: "not run"}[outcome.passed]
        line = f"{time.monotonic() - self._start:4.0f}s  {verdict:7}"
        if outcome.passed is None:
            self.not_run.append(job.title)
            print(f"{line}  {job.title}: {outcome.value}", flush=True)
            return None
        if not outcome.passed:
            self.failed.append(job.title)
            print(f"{line}  {job.title}\n{textwrap.indent(outcome.value, ' ' * 16)}", flush=True)
            return None
        detail = f": {outcome.value}" if isinstance(outcome.value, str) else ""
        print(f"{line}  {job.title}{detail}", flush=True)
        return outcome.value

    def run_side_by_side(
        self,
        jobs: dict[object, list[Job]],
        by: float,
        *,
        keep: Sequence[object] = (),
        always: bool = False,
    ) -> dict[object, list[Any]]:
        """A lane needs a core, so with few of them the last lanes wait for the first."""

        def run_lane(lane: object) -> list[Any]:
            results = [self.run(lane, job, by, always=always) for job in jobs[lane]]
            if lane in self._lanes and lane not in keep:
                self._lanes[lane].close()
            return results

        at_once = min(os.cpu_count() or 1, _MOST_LANES) if self.device == "cuda" else 1
        with ThreadPoolExecutor(at_once) as pool:
            return dict(zip(jobs, pool.map(run_lane, jobs), strict=True))

    def close(self, keep: list[object]) -> None:
        for name, lane in self._lanes.items():
            if name not in keep:
                lane.close()


def _kernel_jobs(device: str) -> dict[object, list[Job]]:
    jobs: dict[object, list[Job]] = {}
    for dtype in ("float16", "bfloat16", "float32", "int8") if device == "cuda" else ("float16",):
        jobs[dtype] = [
            Job(f"self-check, {dtype}", ".kernel_checks.check_start_up", (device, dtype)),
            *(
                Job(f"kernel {name}, {dtype}", ".kernel_checks.check_kernel", (name, device, dtype))
                for name in _KERNELS
            ),
        ]
    jobs["sampler"] = [
        Job("kernel sample", ".kernel_checks.check_sampler", (device,)),
        Job("self-check, cuBLAS products", ".kernel_checks.check_yardstick", (device,)),
    ]
    return jobs


def _kind_jobs(device: str, root: Path) -> dict[object, list[Job]]:
    def job(title: str, check: str, *arguments: str) -> Job:
        return Job(title, f".kind_checks.check_{check}", (*arguments, device, root))

    half = "int16"  # which a GPU serves as 16-bit floats
    one_pass = [job(f"{name}, {half}", "one_pass", name, half) for name in _ONE_PASS]
    families = [job(f"family {name}", "family", name, "float16") for name in _FAMILIES]
    formats = [
        job(f"{name}, {dtype}", check, name, dtype)
        for dtype in ("float32", "bfloat16", "int8")
        for name, check in (
            ("resnet", "one_pass"),
            ("bert embedding", "one_pass"),
            ("llama", "family"),
        )
    ]
    return {
        "worker": [
            job("requests through the worker", "worker"),
            job("a shared adapter", "adapter"),
            job("recurrent state", "recurrent_state"),
            job("Granite's experts", "experts", "granite with experts"),
            job("Qwen3's experts", "experts", "qwen3 with experts"),
            job("int4", "four_bits"),
        ],
        **{("one pass", at): one_pass[at::2] for at in range(2)},
        **{("families", at): families[at::2] for at in range(2)},
        "formats": formats,
    }


def _model_jobs(subject: Subject) -> dict[object, list[Job]]:
    name, compare = subject.name, ".engine_checks.against_transformers"
    dtypes = [subject.dtype, "float32", "int8"] if subject.family == "gpt2" else [subject.dtype]
    usual, *others = (
        Job(f"{name} against transformers, {d}", compare, (subject, d)) for d in dtypes
    )
    fallback = [
        Job(
            f"self-check on torch, {subject.dtype}",
            ".kernel_checks.check_fallback",
            (subject.device, subject.dtype),
        ),
        Job(f"{name} on torch", ".engine_checks.fallback_against_transformers", (subject,)),
    ]
    return {
        (name, "transformers"): [usual, *fallback, *others],
        (name, "engines"): [
            Job(f"{name}: {check.replace('_', ' ')}", f".engine_checks.{check}", (subject,))
            for check in _ENGINE_CHECKS
        ],
        (name, "formats"): [
            Job(f"{name}: invariance, {dtype}", ".engine_checks.invariance", (subject, dtype))
            for dtype in dtypes[1:]
        ],
    }


def _server_lane(subject: Subject) -> object:
    return subject.name, "server"


def _on_server(title: str, function: str, *arguments: object) -> Job:
    return Job(title, ".server_checks.on_server", (function, *arguments))


def _server_jobs(subject: Subject) -> dict[object, list[Job]]:
    checks = _SERVER_CHECKS if subject.family == "gpt2" else _SERVER_CHECKS[:1]
    titles = {check: f"the server of {subject.name}: {check.replace('_', ' ')}" for check in checks}
    jobs = [
        _on_server(title, f".server_checks.{check}", subject) for check, title in titles.items()
    ]
    return {_server_lane(subject): jobs}


def _trained_jobs(device: str, root: Path) -> dict[object, list[Job]]:
    comparisons = (
        Job(f"a trained GPT, {dtype}", ".trained_checks.against_torch", (dtype, device, root))
        for dtype in ("float16", "int8", "bfloat16", "float32")
    )
    training = Job("a trained GPT: training", ".trained_checks.train", (device, root))
    return {"trained": [training, *comparisons]}


def _baseline_jobs(subject: Subject) -> dict[object, list[Job]]:
    function = ".timing.compile_transformers"
    return {
        (subject.name, load): [
            Job(_baseline_title(subject, load, "compiling"), function, (subject, load))
        ]
        for load in subject.workloads
    }


def _baseline_title(subject: Subject, load: Workload, what: str) -> str:
    return f"timing {subject.name} in transformers, {load.streams} streams, {what}"


def _time(
    session: Session, models: list[Subject], compiled: list[object]
) -> dict[Subject, report.Rates]:
    """The figures that matter most come first, in case time runs out."""
    rates: dict[Subject, report.Rates] = {subject: defaultdict(dict) for subject in models}

    def time_engine(name: str) -> None:
        for subject in models:
            arguments = subject, *_PIPIT_RUNS[name]
            job = Job(f"timing {subject.name} in {name}", ".timing.time_pipit", arguments)
            rates[subject][name] = session.run("timing", job) or {}

    def time_transformers(static: bool) -> None:
        name = report.PEERS[static]
        for subject in models:
            for load in subject.workloads:
                has_lane = (subject.name, load) in compiled
                if has_lane or not static:
                    title = _baseline_title(subject, load, name.partition(", ")[2])
                    job = Job(title, ".timing.time_transformers", (subject, load, static))
                    lane = (subject.name, load) if has_lane else "timing"
                    rates[subject][name] |= session.run(lane, job) or {}

    time_engine(report.DEFAULT)
    for transport, name in report.STREAMS.items():
        for subject in models:
            title = f"timing {subject.name} in {name}"
            job = _on_server(title, ".server_timing.time_streams", subject, transport)
            rates[subject][name] = session.run(_server_lane(subject), job) or {}
    time_transformers(static=True)
    title = "timing an encoder beside sentence-transformers"
    session.run(
        _server_lane(models[0]), _on_server(title, ".server_timing.time_encoder", models[0])
    )
    for name in list(_PIPIT_RUNS)[1:]:
        time_engine(name)
    time_transformers(static=False)
    return rates


def _check_and_time(session: Session, root: Path) -> None:
    device, models = session.device, subjects(root, session.device)
    machine = Job("machine", ".timing.describe_machine", (device,))
    if not session.run("timing", machine, _WEIGHTS_BY, always=True):
        return
    first: dict[object, list[Job]] = {
        (s.name, "weights"): [
            Job(f"random weights for {s.name}", ".models.save_random_model", (s,))
        ]
        for s in models
    }
    encoder = Job("random weights for an encoder", ".models.save_random_encoder", (models[0],))
    session.run_side_by_side(first | {"encoder": [encoder]}, _WEIGHTS_BY, always=True)
    session.close(keep=[None, "timing"])

    # What a user meets first comes first.
    jobs: dict[object, list[Job]] = {}
    for group in (
        *map(_server_jobs, models),
        *map(_model_jobs, models),
        _trained_jobs(device, root),
        _kind_jobs(device, root),
        _kernel_jobs(device),
        *map(_baseline_jobs, models),
    ):
        jobs |= group
    # Servers and compiled baselines are kept for the timings, which could not wait for them.
    baselines = [(s.name, load) for s in models for load in s.workloads]
    servers = list(map(_server_lane, models))
    results = session.run_side_by_side(jobs, _CHECKS_BY, keep=[*servers, *baselines])
    compiled: list[object] = [lane for lane in baselines if results[lane][0]]
    session.close(keep=[None, "timing", *servers, *compiled])

    job = Job("timing a copy", ".timing.copy_bandwidth", (device,))
    bandwidth = session.run("timing", job, always=True)
    token_bytes = {
        s: session.run(
            "timing", Job(f"sizing {s.name}", ".timing.bytes_per_token", (s,)), always=True
        )
        for s in models
    }
    for subject, rates in _time(session, models, compiled).items():
        print("\n" + report.speed_table(subject, rates, token_bytes[subject], bandwidth))
    print("\nA column is streams x (prompt + new tokens).")
    if bandwidth:
        print(f"A copy moves {bandwidth / 1e9:,.0f} GB/s here.")


def main() -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.gpu_check", description=__doc__)
    parser.add_argument("--cpu", action="store_true", help="try the check itself, without a GPU")
    parser.add_argument("--only", default="", help="run the jobs whose titles contain this")
    parser.add_argument("--seconds", type=float, default=_SECONDS, help="the time limit")
    arguments = parser.parse_args()
    os.environ["HF_HUB_OFFLINE"] = "1"
    os.environ["TRITON_INTERPRET"] = "1" if arguments.cpu else "0"
    os.environ["OMP_NUM_THREADS"] = "1" if arguments.cpu else "2"  # the lanes share the cores

    session = Session("cpu" if arguments.cpu else "cuda", arguments.seconds, arguments.only)
    with tempfile.TemporaryDirectory(prefix="pipit-gpu-check-") as root:
        try:
            _check_and_time(session, Path(root))
        finally:
            session.close(keep=[])
    if not (session.has_matched or session.failed or session.not_run):
        parser.error(f"no job's title contains {arguments.only!r}")
    if arguments.cpu:
        print("This was the CPU mode. Its figures say nothing about a GPU.")
    if session.not_run:
        print(f"NOT RUN ({len(session.not_run)}; try --only): {'; '.join(session.not_run)}")
    if session.failed:
        print(f"FAILED: {'; '.join(session.failed)}")
    elif session.has_matched:
        print(f"All jobs {'that ran ' * bool(session.not_run)}passed.")
    return 1 if session.failed else 0 if session.has_matched else 2


if __name__ == "__main__":
    sys.exit(main())
