"""Pipit beside its peers: prepare their model files, run the comparison, report on it."""

import argparse
import random
import signal
import sys
from pathlib import Path

from benchmarks.compare.contenders import CONTENDERS, select_contenders
from benchmarks.compare.installation import Installation
from benchmarks.compare.machine import describe_machine
from benchmarks.compare.plan import plan_turns
from benchmarks.compare.report import markdown
from benchmarks.compare.results import append_record, read_records
from benchmarks.compare.run import Comparison
from benchmarks.compare.standings import rank
from pipit_server.bench.errors import BenchError
from pipit_server.bench.workloads import WORKLOADS

_WORKLOADS = ["solo", "few", "crowd", "long", "prefix", "deep"]


def _installation(args: argparse.Namespace) -> Installation:
    return Installation(args.models, args.peer_python, args.llama_server, args.ik_llama_server)


def _prepare(args: argparse.Namespace) -> None:
    installation = _installation(args)
    for contender in select_contenders(args.contenders):
        installation.prepare(contender)


def _run(args: argparse.Namespace) -> None:
    if args.requests is not None and args.requests < 1:
        raise BenchError(f"--requests must be at least 1, got {args.requests}")
    installation = _installation(args)
    contenders = select_contenders(args.contenders)
    turns = plan_turns(contenders, args.workloads, args.repeats, args.repeats_of)
    for turn in turns:  # what is missing is named now, not after minutes of measuring
        installation.command(turn.contender, turn.flags)
    append_record(args.results, "machine", describe_machine())
    seed = random.randrange(10**6) if args.seed is None else args.seed
    Comparison(installation, args.results, seed, args.requests).run(turns)


def _report(args: argparse.Namespace) -> None:
    classes = rank(read_records(args.results, "workload"))
    if not classes:
        raise BenchError(f"{args.results} holds no measurements")
    if args.chart and args.chart.suffix not in (".svg", ".png"):
        raise BenchError(f"--chart must end in .svg or .png, got {args.chart}")
    print(markdown(args.results))
    if args.chart:
        from benchmarks.compare.chart import draw_chart  # only this needs matplotlib

        draw_chart(classes, args.chart)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.compare", description=__doc__)
    steps = parser.add_subparsers(required=True)
    prepare = steps.add_parser("prepare", help="convert the checkpoints for the peers")
    run = steps.add_parser("run", help="measure, and append to the results")
    report = steps.add_parser("report", help="print the tables, and draw the chart")
    for step, action in ((prepare, _prepare), (run, _run), (report, _report)):
        step.set_defaults(action=action)

    for step in (prepare, run):
        add = step.add_argument
        add("--models", type=Path, default=Path("build/peer-models"), help="the peers' files")
        add("--peer-python", help="the Python that has requirements-peers.txt installed")
        add("--llama-server", help="llama.cpp's server, compiled for this processor")
        add("--ik-llama-server", help="ik_llama.cpp's server, likewise")
        add(
            "--contenders",
            nargs="+",
            default=["*"],
            metavar="NAME",
            help="wildcards match, and 'NAME FLAGS' tries more flags; default: "
            + ", ".join(contender.name for contender in CONTENDERS),
        )
    for step in (run, report):
        step.add_argument("results", type=Path, help="a file of JSON lines")

    add = run.add_argument
    add("--workloads", nargs="+", choices=WORKLOADS, default=_WORKLOADS)
    add("--repeats", type=int, default=3)
    add(
        "--repeats-of",
        nargs="+",
        default=[],
        metavar="CONTENDER[:WORKLOAD]=N",
        help="exceptions to --repeats; wildcards match, the last match holds, and 0 skips",
    )
    add("--requests", type=int, help="shorten each workload to so many, to try settings")
    add("--seed", type=int, help="of the first repeat; default: a new one")
    report.add_argument("--chart", type=Path, help="an .svg or .png file to write")
    return parser


if __name__ == "__main__":
    arguments = _parser().parse_args()
    # As an exception, so that the running contender is stopped too.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        arguments.action(arguments)
    except (BenchError, OSError) as error:
        sys.exit(f"error: {error}")
