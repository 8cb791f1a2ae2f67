"""The table of speeds."""

from benchmarks.gpu_check.subjects import Subject, Workload

Rates = dict[str, dict[Workload, float]]  # tokens per second, by contender

DEFAULT, FIXED, CUBLAS = "Pipit", "Pipit, fixed order", "Pipit, cuBLAS products"
TORCH = "Pipit on torch's operations"


def speed_table(
    subject: Subject, rates: Rates, token_bytes: dict[Workload, float], bandwidth: float | None
) -> str:
    """A dash stands for what failed or was not run."""
    loads = [*subject.workloads, subject.long_workload]
    rows = {name: {w: f"{rate:,.0f}" for w, rate in own.items()} for name, own in rates.items()}
    default, fixed = rates.get(DEFAULT, {}), rates.get(FIXED, {})
    if bandwidth and token_bytes:
        rows["share of bandwidth, Pipit"] = {
            w: f"{rate * token_bytes[w] / bandwidth:.0%}" for w, rate in default.items()
        }
    for label, other in [("the default", default), ("cuBLAS", rates.get(CUBLAS, {}))]:
        rows[f"cost of fixed order against {label}"] = {
            w: f"{1 - fixed[w] / rate:+.0%}" for w, rate in other.items() if w in fixed
        }
    heading = {w: f"{w.streams} x ({w.prompt_tokens}+{w.new_tokens})" for w in loads}
    table = {f"{subject.name}, {subject.dtype}, tokens/s": heading, **rows}
    return "\n".join(
        f"{name:<42}" + "".join(f"{cells.get(load, '-'):>17}" for load in loads)
        for name, cells in table.items()
    )
