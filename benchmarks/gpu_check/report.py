"""The table of speeds."""

from benchmarks.gpu_check.subjects import Subject, Workload

Rates = dict[str, dict[Workload, float]]  # tokens per second, by contender

DEFAULT, CUBLAS = "Pipit", "Pipit, cuBLAS products"
TORCH = "Pipit on torch's operations"
STREAMS = {"HTTP": "Pipit, streams through HTTP", "gRPC": "Pipit, streams through gRPC"}
PEERS = {True: "transformers, static cache, compiled", False: "transformers, eager"}


def speed_table(
    subject: Subject, rates: Rates, token_bytes: dict[Workload, float], bandwidth: float | None
) -> str:
    """A dash stands for what failed or was not run."""
    loads = [*subject.workloads, subject.long_workload]
    rows = {name: {w: f"{rate:,.0f}" for w, rate in row.items()} for name, row in rates.items()}
    default = rates.get(DEFAULT, {})
    if bandwidth and token_bytes:
        rows["share of bandwidth, Pipit"] = {
            w: f"{rate * token_bytes[w] / bandwidth:.0%}" for w, rate in default.items()
        }
    rows["Pipit's ratio to cuBLAS products"] = {
        w: f"{default[w] / rate:.2f}" for w, rate in rates.get(CUBLAS, {}).items() if w in default
    }
    for transport, name in STREAMS.items():
        rows[f"{transport}'s share of the engine (goal: 80%)"] = {
            w: f"{rate / default[w]:.0%}" for w, rate in rates.get(name, {}).items() if w in default
        }
    peers = [rates.get(name, {}) for name in PEERS.values()]
    rows["Pipit's ratio to the best peer (goal: 2)"] = {
        w: f"{rate / best:.2f}"
        for w, rate in default.items()
        if (best := max(peer.get(w, 0) for peer in peers))
    }
    heading = {w: f"{w.streams} x ({w.prompt_tokens}+{w.new_tokens})" for w in loads}
    table = {f"{subject.name}, {subject.dtype}, tokens/s": heading, **rows}
    return "\n".join(
        f"{name:<42}" + "".join(f"{cells.get(load, '-'):>17}" for load in loads)
        for name, cells in table.items()
    )
