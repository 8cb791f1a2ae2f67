"""Writes a CSV file of predictions, whole or not at all."""

import contextlib
import csv
import os
import re
import secrets
import sys
from collections.abc import Callable, Iterator
from pathlib import Path

from pipit_client import Classification
from pipit_model.classifiers.export.destination import on_termination
from pipit_server.cli import CommandError

_FORMULA = re.compile(r"\s*[=+\-@\uff1d\uff0b\uff0d\uff20].|[\t\r]", re.DOTALL)
_NUMBER = re.compile(r"[+-]\d[\d.,]*(e[+-]?\d+)?%?", re.IGNORECASE)
_RESULT_COLUMNS = ("label", "score", "error", "warnings")
_ENTITY_COLUMNS = ("label", "score", "entity", "start", "end", "error", "warnings")


@contextlib.contextmanager
def predictions_file(
    path: Path, kept: list[str], overwrite: bool, *, has_entities: bool = False, top_k: int = 1
) -> Iterator[Callable[[list[str], Classification], None]]:
    """Gives a function that writes one result. The file appears if the block ends well."""
    if path.suffix.lower() in (".xlsx", ".xls", ".parquet", ".json", ".jsonl"):
        raise CommandError(f"--out writes CSV, so {path} would be misnamed")
    if path.exists() and not path.is_file():
        raise CommandError(f"--out {path} is not a file")
    _check_free(path, overwrite)
    target = path.resolve()
    partial = target.with_name(f".{target.name}.{secrets.token_hex(4)}.partial")
    try:
        with (
            on_termination(lambda number: sys.exit(128 + number)),
            partial.open("x", encoding="utf-8", errors="backslashreplace", newline="") as file,
        ):
            writer = csv.writer(file, delimiter="\t" if path.suffix.lower() == ".tsv" else ",")
            columns: tuple[str, ...] = _ENTITY_COLUMNS if has_entities else _RESULT_COLUMNS
            ranks = range(2, 0 if has_entities else top_k + 1)
            columns += tuple(f"{word}_{rank}" for rank in ranks for word in ("label", "score"))
            names = (f"input_{name}" if name.lower() in columns else name for name in kept)
            writer.writerow([*map(_as_text, names), *columns])

            def write(cells: list[str], result: Classification) -> None:
                score = "" if result.error else f"{result.score:.6f}"
                remarks = result.error or "", "; ".join(warnings_of(result))
                others = [cell for x in result.top[1:] for cell in (x.label, f"{x.score:.6f}")]
                others += [""] * (2 * len(ranks) - len(others))
                for row in _entity_rows(result) if has_entities else [[result.label, score]]:
                    writer.writerow(map(_as_text, [*cells, *row, *remarks, *others]))

            yield write
            file.flush()
            os.fsync(file.fileno())
        _check_free(path, overwrite)  # another run may have written it meanwhile
        partial.replace(target)
    except OSError as error:
        raise CommandError(f"cannot write {path}: {error.strerror}") from None
    finally:
        partial.unlink(missing_ok=True)


def _entity_rows(result: Classification) -> list[list[str]]:
    """A text without entities still gets a row, so that none goes missing."""
    rows = [[x.label, f"{x.score:.6f}", x.text, str(x.start), str(x.end)] for x in result.entities]
    return rows or [[""] * 5]


def warnings_of(result: Classification) -> list[str]:
    return [*result.warnings, *["the text was cut to fit"] * result.truncated]


def _check_free(path: Path, overwrite: bool) -> None:
    """An empty file, such as mktemp makes, holds nothing to lose."""
    if not overwrite and path.exists() and path.stat().st_size:
        raise CommandError(f"{path} is there already: --overwrite replaces it")


def _as_text(cell: str) -> str:
    """A spreadsheet runs a cell that begins like a formula, unless an apostrophe comes first."""
    return f"'{cell}" if _FORMULA.match(cell) and not _NUMBER.fullmatch(cell) else cell
