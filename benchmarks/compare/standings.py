"""Medians, spreads and ratios to the best peer, for each model and class of precision."""

import statistics
from dataclasses import dataclass, field

from benchmarks.compare.results import Record, lower_is_better, score
from pipit_server.bench.workloads import WORKLOADS


@dataclass
class Row:
    contender: str
    is_pipit: bool
    scores: dict[str, list[float]] = field(default_factory=dict)  # by workload

    def median(self, workload: str) -> float:
        return statistics.median(self.scores[workload])


@dataclass
class Standings:
    title: str
    rows: list[Row]

    @property
    def workloads(self) -> list[str]:
        return [name for name in WORKLOADS if any(name in row.scores for row in self.rows)]

    def best_peer(self, workload: str) -> Row | None:
        peers = [row for row in self.rows if not row.is_pipit and workload in row.scores]
        choose = min if lower_is_better(workload) else max
        return choose(peers, key=lambda row: row.median(workload), default=None)

    def ratio(self, row: Row, workload: str) -> float | None:
        """Above 1 where `row` beats the best peer."""
        peer = self.best_peer(workload)
        if peer is None or workload not in row.scores:
            return None
        ratio = row.median(workload) / peer.median(workload)
        return 1 / ratio if lower_is_better(workload) else ratio


def rank(records: list[Record]) -> list[Standings]:
    classes: dict[str, dict[str, Row]] = {}
    for record in records:
        rows = classes.setdefault(f"{record['model']}, {record['precision']}", {})
        name = record["contender"]
        row = rows.setdefault(name, Row(name, record["engine"] == "pipit"))
        row.scores.setdefault(record["workload"], []).append(score(record))
    return [
        Standings(title, sorted(rows.values(), key=lambda row: (not row.is_pipit, row.contender)))
        for title, rows in sorted(classes.items())
    ]
