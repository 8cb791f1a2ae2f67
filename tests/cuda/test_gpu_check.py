"""The GPU check's own code, so that it does not fail on a typo when a GPU is at hand."""

import subprocess
import sys
import time
from pathlib import Path

import pytest

from benchmarks.gpu_check import report
from benchmarks.gpu_check.lanes import Job, Lane
from benchmarks.gpu_check.subjects import subjects

ROOT = Path(__file__).parents[2]


def gpu_check(*arguments):
    command = [sys.executable, "-m", "benchmarks.gpu_check", *arguments]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False)


@pytest.mark.slow
def test_the_cpu_mode_passes():
    pytest.importorskip("triton")
    result = gpu_check("--cpu")
    assert result.returncode == 0, result.stdout + result.stderr
    assert result.stdout.endswith("All jobs passed.\n")
    for expected in (
        "through the worker",
        "family gemma",
        "vit",
        "kernel attention",
        "tiny Llama: invariance",
        "share of bandwidth",
        "a worker killed in mid stream",
        "a trained GPT, int8",
        "streams through gRPC",
        "beside sentence-transformers",
    ):
        assert expected in result.stdout


@pytest.mark.slow
def test_what_does_not_fit_in_the_time_is_not_run_and_no_pass():
    result = gpu_check("--cpu", "--seconds", "0")
    assert (result.returncode, result.stdout.splitlines()[-1]) == (
        2,
        "NOT RUN (1; try --only): machine",
    )


@pytest.mark.slow
def test_a_bare_checkout_installs_nothing():
    command = ["make", "-n", "gpu-check", "VENV=absent", "PYTHON=python3", "ARGS="]
    lines = subprocess.check_output(command, cwd=ROOT, text=True).splitlines()
    assert [line.strip() for line in lines if not line.startswith("make")] == [
        "python3 -m benchmarks.gpu_check"
    ]


@pytest.mark.slow
def test_a_lane_outlives_an_error_a_crash_and_a_hang():
    lane, later = Lane(), time.monotonic() + 200
    healthy = Job("", "os.getpid", ())
    try:
        first = lane.run(healthy, later).value
        assert "ValueError" in lane.run(Job("", "builtins.int", ("x",)), later).value
        assert lane.run(Job("", "os._exit", (1,)), later) == (False, "its process died")
        hang = Job("", "signal.pause", ())
        assert lane.run(hang, time.monotonic() + 0.5) == (None, "it ran out of time")
        passed, last = lane.run(healthy, later)
    finally:
        lane.close()
    assert passed
    assert last != first


def test_the_table_gives_the_shares_and_the_ratios():
    subject = subjects(Path(), "cuda")[0]
    solo = subject.workloads[0]
    rates = {report.DEFAULT: {solo: 2000}, report.CUBLAS: {solo: 1600}}
    rates |= {report.STREAMS["HTTP"]: {solo: 1700}}
    rates |= {report.PEERS[True]: {solo: 800}, report.PEERS[False]: {solo: 100}}
    table = report.speed_table(subject, rates, {solo: 250e6}, 2e12)
    cells = {line[:42].strip(): line[42:].split() for line in table.splitlines()}
    assert cells["share of bandwidth, Pipit"] == ["25%", "-", "-", "-"]
    assert cells["Pipit's ratio to cuBLAS products"][0] == "1.25"
    assert cells["HTTP's share of the engine (goal: 80%)"][0] == "85%"
    assert cells["Pipit's ratio to the best peer (goal: 2)"] == ["2.50", "-", "-", "-"]
