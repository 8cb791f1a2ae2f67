"""Decides who runs what, in which order."""

from dataclasses import dataclass
from fnmatch import fnmatchcase

from benchmarks.compare.contenders import Contender
from pipit_server.bench.errors import BenchError


@dataclass(frozen=True)
class Turn:
    """One start of one contender."""

    repeat: int
    contender: Contender
    flags: str
    workloads: list[str]


def plan_turns(
    contenders: list[Contender], workloads: list[str], repeats: int, exceptions: list[str]
) -> list[Turn]:
    """An exception is CONTENDER[:WORKLOAD]=REPEATS, with wildcards. The last to match holds."""
    counts = {
        (contender.name, workload): repeats
        for contender in contenders
        for workload in workloads
        if _can_run(contender, workload)
    }
    for exception in exceptions:
        _apply(exception, counts)
    if not any(counts.values()):
        raise BenchError("none of these contenders is to run any of these workloads")
    turns = []
    for repeat in range(max(counts.values())):
        # Every other repeat runs backwards, so that a drift in the machine's speed cancels.
        for contender in contenders[:: -1 if repeat % 2 else 1]:
            by_flags: dict[str, list[str]] = {}
            for workload in workloads:
                if repeat < counts.get((contender.name, workload), 0):
                    by_flags.setdefault(contender.flags_for(workload), []).append(workload)
            turns += [Turn(repeat, contender, flags, names) for flags, names in by_flags.items()]
    return turns


def _can_run(contender: Contender, workload: str) -> bool:
    if workload == "deep" and contender.model == "gpt2":  # its context is 1,024 tokens
        return False
    # The libraries are not made to stream or to chat here.
    return contender.is_server or workload not in ("stall", "task")


def _apply(exception: str, counts: dict[tuple[str, str], int]) -> None:
    target, _, count = exception.rpartition("=")
    if not target or not count.isdecimal():
        raise BenchError(f"--repeats-of takes CONTENDER[:WORKLOAD]=N, got {exception!r}")
    who, _, what = target.partition(":")
    matches = [
        key for key in counts if fnmatchcase(key[0], who) and fnmatchcase(key[1], what or "*")
    ]
    if not matches:
        raise BenchError(f"--repeats-of {exception} matches nothing in this run")
    counts.update(dict.fromkeys(matches, int(count)))
