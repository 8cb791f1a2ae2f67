"""The results as bars: a row of panels for each class, a panel for each workload."""

from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from benchmarks.compare.results import lower_is_better, unit_of
from benchmarks.compare.standings import Standings
from pipit_server.bench.workloads import WORKLOADS

_PIPIT, _BEST_PEER, _PEER = "#d9730d", "#4a5568", "#b4bcc8"


def draw_chart(classes: list[Standings], target: Path) -> None:
    names = [name for name in WORKLOADS if any(name in each.workloads for each in classes)]
    heights = [len(standings.rows) for standings in classes]
    size = (1.8 + 2.3 * len(names), 0.27 * sum(heights) + 0.5 * len(classes) + 0.3)
    figure = Figure(figsize=size, layout="constrained")
    grid = figure.subplots(
        len(classes), len(names), sharex="col", squeeze=False, height_ratios=heights
    )
    for standings, panels in zip(classes, grid, strict=True):
        for name, panel in zip(names, panels, strict=True):
            _draw_panel(panel, standings, name)
        labels = [row.contender for row in standings.rows]
        panels[0].set_yticks(range(len(labels)), labels, fontsize=9)
        panels[0].annotate(
            standings.title,
            (0, 1),
            xycoords="axes fraction",
            xytext=(-4, 6),
            textcoords="offset points",
            ha="right",
            fontweight="bold",
        )
    key = "Medians, with lines from lowest to highest. In brackets: the ratio to the best peer."
    figure.supxlabel(key, fontsize=8)
    figure.savefig(target, dpi=130, metadata={"Date": None})


def _draw_panel(panel: Axes, standings: Standings, workload: str) -> None:
    panel.set(xticks=[], yticks=[], ylim=(len(standings.rows) - 0.5, -0.5), xmargin=0.55)
    panel.tick_params(length=0)
    panel.spines[["top", "right", "bottom"]].set_visible(False)
    if workload not in standings.workloads:
        panel.spines["left"].set_visible(False)
        return
    hint = "\n(lower is better)" if lower_is_better(workload) else ""
    panel.set_title(f"{workload}: {unit_of(workload)}{hint}", fontsize=9, loc="left")
    for place, row in enumerate(standings.rows):
        scores, label = row.scores.get(workload, []), "not run"
        if scores:
            is_best = row is standings.best_peer(workload)
            colour = _PIPIT if row.is_pipit else _BEST_PEER if is_best else _PEER
            panel.barh(place, row.median(workload), height=0.7, color=colour)
            panel.hlines(place, min(scores), max(scores), color="black", linewidth=1)
            ratio = standings.ratio(row, workload) if row.is_pipit else None
            label = f"{row.median(workload):.0f}" + (f" ({ratio:.2f})" if ratio else "")
        end = (max(scores, default=0), place)
        panel.annotate(label, end, (3, 0), textcoords="offset points", va="center", fontsize=8)
