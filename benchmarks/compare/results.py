"""The results file: JSON, one record on each line, so that a run can stop at any point."""

import json
from pathlib import Path
from typing import Any, Literal

from pipit_server.bench.errors import BenchError

Record = dict[str, Any]
Kind = Literal["machine", "workload", "process", "failure"]

_BY_PROMPT = ("long", "deep")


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
    if record["workload"] == "deep" and "first_token_ms" in record:
        return float(1000 * record["prompt_tokens"] / record["first_token_ms"]["max"])
    tokens = record["prompt_tokens" if record["workload"] in _BY_PROMPT else "output_tokens"]
    return float(tokens / record["seconds"])


def unit_of(workload: str) -> str:
    if workload in _BY_PROMPT:
        return "prompt tok/s"
    return "p99 ms between tokens" if workload == "stall" else "output tok/s"


def lower_is_better(workload: str) -> bool:
    return workload == "stall"
