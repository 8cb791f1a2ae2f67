"""Sends each costly field to a real server at a usual size, ten times it, its limit, and beyond.

Linux only. Exits with 1 if any request misses a target.
"""

import argparse
import fnmatch
import sys
import tempfile
from pathlib import Path

from benchmarks.request_cost.cases import CASES, Case
from benchmarks.request_cost.models import save_models
from benchmarks.request_cost.subject import Cost, Subject

MOST_DELAY_SECONDS = 0.25
MOST_ADDED_MB = 200


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.request_cost", description=__doc__)
    parser.add_argument("names", nargs="*", default=["*"], help="patterns, such as 'grpc-*'")
    parser.add_argument("--list", action="store_true", help="name the cases, and run none")
    args = parser.parse_args()
    cases = [case for case in CASES if any(fnmatch.fnmatch(case.name, n) for n in args.names)]
    if not cases:
        parser.error("no case has such a name; see --list")
    if args.list:
        print(*(case.name for case in cases), sep="\n")
        return 0
    print(
        f"{'case':<26}{'size':>11}  {'status':<18}{'time':>8}{'/health':>9}{'added':>9}{'reply':>9}"
    )
    with tempfile.TemporaryDirectory() as folder, Subject(save_models(Path(folder))) as subject:
        misses = sum(_run(subject, case, size) for case in cases for size in case.sizes)
    print(f"{misses} missed the targets of {MOST_DELAY_SECONDS} s and {MOST_ADDED_MB} MB")
    return int(misses > 0)


def _run(subject: Subject, case: Case, size: int) -> bool:
    """Prints one line. True if it is a miss."""
    request = case.make(size)
    cost = subject.measure(request)
    if "memory" in _misses(case, size, cost):
        subject.restart()  # some of that may be the allocator's, from earlier requests
        cost = subject.measure(request)
    misses = _misses(case, size, cost)
    print(
        f"{case.name:<26}{size:>11,}  {cost.status:<18}{cost.seconds:>6.2f} s{cost.delay:>7.3f} s"
        f"{max(cost.peak_mb - cost.kept_mb, 0):>6.0f} MB{cost.reply_mb:>6.1f} MB",
        *(["MISS:", *misses] if misses else []),
        flush=True,
    )
    return bool(misses)


def _misses(case: Case, size: int, cost: Cost) -> list[str]:
    allowed_mb = MOST_ADDED_MB + cost.reply_mb + case.picture_mb(size)
    faults = {
        "status": cost.verdict not in case.verdicts(size),
        "delay": cost.delay > MOST_DELAY_SECONDS,
        "memory": cost.peak_mb > allowed_mb,
    }
    return [name for name, is_missed in faults.items() if is_missed]


if __name__ == "__main__":
    sys.exit(main())
