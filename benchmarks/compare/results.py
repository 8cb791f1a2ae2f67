"""The results file: JSON, one record on each line, so that a run can stop at any point."""

import json
from pathlib import Path
from typing import Any, Literal

from pipit_server.bench.errors import BenchError

Record = dict[str, Any]
Kind = Literal["machine", "workload", "process", "failure"]


def append_record(path: Path, kind: Kind, record: Record) -> None:
    with path.open("a") as file:
        print(json.dumps({"kind": kind, **record}), file=file)


def read_records(path: Path, kind: Kind) -> list[Record]:
    try:
        records = [json.loads(line) for line in path.read_text().splitlines()]
        return [record for record in records if record["kind"] == kind]
    except OSError as error:
        raise BenchError(f"cannot read {path}: {error.strerror}") from None
    except (ValueError, KeyError, TypeError):
        raise BenchError(f"{path} is not a file of results from the run step") from None


def score(record: Record) -> float:
    """The one figure by which a workload is judged. `unit_of` names it."""
    if record["workload"] == "stall":
        return float(record["between_tokens_ms"]["p99"])
    tokens = record["prompt_tokens" if record["workload"] == "long" else "output_tokens"]
    return float(tokens / record["seconds"])


def unit_of(workload: str) -> str:
    return {"long": "prompt tok/s", "stall": "p99 ms between tokens"}.get(workload, "output tok/s")


def lower_is_better(workload: str) -> bool:
    return workload == "stall"
