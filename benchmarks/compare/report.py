"""The results as Markdown."""

import statistics
from collections.abc import Iterable
from pathlib import Path

from benchmarks.compare.results import Record, read_records, unit_of
from benchmarks.compare.standings import Row, Standings, rank
from pipit_server.bench.errors import BenchError

_KEY = (
    "Each figure is the median, then the lowest and highest, and the number of repeats. "
    "The best peer is in bold. A ratio above 1 is in Pipit's favour."
)


def markdown(results: Path) -> str:
    sections = [_machine(read_records(results, "machine")), _KEY]
    for standings in rank(read_records(results, "workload")):
        sections += [f"### {standings.title}", _scores(standings)]
    sections += ["### Start-up and memory", _processes(read_records(results, "process"))]
    if failures := read_records(results, "failure"):
        lines = (f"- {failure['contender']}: {failure['error']}" for failure in failures)
        sections += ["### Failures", "\n".join(lines)]
    return "\n\n".join(section for section in sections if section)


def _machine(records: list[Record]) -> str:
    if not records:
        return ""
    machines = {
        f"{each['processor']}, {each['cores']} cores ({', '.join(each['features'])})"
        for each in records
    }
    if len(machines) > 1:
        raise BenchError(f"the results mix machines: {' and '.join(sorted(machines))}")
    gflops = max(each["fp32_gflops"] for each in records)
    read_rate = max(each["read_gb_per_second"] for each in records)
    return f"{machines.pop()}. Ceilings: {gflops} GFLOP/s of fp32, {read_rate} GB/s read."


def _scores(standings: Standings) -> str:
    names = standings.workloads
    lines = [
        [row.contender, *(_cell(standings, row, name) for name in names)] for row in standings.rows
    ]
    for row in standings.rows:
        ratios = [standings.ratio(row, name) for name in names]
        if row.is_pipit and any(ratios):
            cells = (f"{ratio:.2f}" if ratio else "-" for ratio in ratios)
            lines.append([f"{row.contender} to the best peer", *cells])
    return _table(["", *(f"{name}, {unit_of(name)}" for name in names)], lines)


def _cell(standings: Standings, row: Row, workload: str) -> str:
    scores = row.scores.get(workload)
    if not scores:
        return "not run"
    median = _figure(row.median(workload))
    if row is standings.best_peer(workload):
        median = f"**{median}**"
    spread = f"{_figure(min(scores))}-{_figure(max(scores))}, " if len(scores) > 1 else ""
    return f"{median} ({spread}n={len(scores)})"


def _figure(value: float) -> str:
    return f"{value:.1f}" if value < 100 else f"{value:.0f}"


def _processes(records: list[Record]) -> str:
    lines = []
    for name in sorted({record["contender"] for record in records}):
        runs = [record for record in records if record["contender"] == name]
        ready = statistics.median(record["ready_seconds"] for record in runs)
        peak = max(record["peak_memory_bytes"] for record in runs)
        lines.append([name, runs[-1]["version"], f"{ready:.1f}", f"{peak / 1e6:.0f}", _flags(runs)])
    return _table(["", "version", "ready, s (median)", "peak memory, MB (highest)", "flags"], lines)


def _flags(records: list[Record]) -> str:
    workloads: dict[str, dict[str, None]] = {}
    for record in records:
        flags = f"`{record['flags']}`" if record["flags"] else "defaults"
        workloads.setdefault(flags, {}).update(dict.fromkeys(record["workloads"]))
    if len(workloads) == 1:
        return next(iter(workloads))
    return "; ".join(f"{', '.join(names)}: {flags}" for flags, names in workloads.items())


def _table(header: list[str], lines: Iterable[list[str]]) -> str:
    rows = [header, ["---"] * len(header), *lines]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in rows)
