"""A batch's two files. While the output is unfinished, a third says what it answers."""

import contextlib
import fcntl
import hashlib
import json
import os
import shlex
from collections.abc import Iterator
from itertools import count, islice
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from pipit_server.cli import CommandError
from pipit_server.rest.http_call import MAX_UPLOAD_BYTES


class Line(NamedTuple):
    number: int
    position: int  # among those that are not blank
    text: str


def read_lines(path: Path) -> Iterator[Line]:
    """The lines that are not blank. One that is too long is cut just past the limit."""
    positions = count(1)
    with path.open("rb") as start:
        encoding = json.detect_encoding(start.read(4))
    with path.open(encoding=encoding, errors="surrogateescape") as file:  # fails only its line
        lines = iter(lambda: file.readline(MAX_UPLOAD_BYTES + 1), "")
        for number, line in enumerate(lines, 1):
            rest = line
            while rest and not rest.endswith("\n"):
                rest = next(lines, "")
            if line := line.strip().removeprefix("\ufeff"):  # concatenated files repeat the BOM
                yield Line(number, next(positions), line)


def mark_of(out: Path) -> Path:
    return out.with_name(f"{out.name}.unfinished")


def check_paths(requests: Path, out: Path, overwrite: bool) -> None:
    """Refuses unusable paths early, before the model is loaded."""
    if not requests.is_file():
        cause = "is not a file, which a run that goes on must read again"
        raise CommandError(f"{requests} {cause if requests.exists() else 'does not exist'}")
    _require_json_lines(requests)
    if not out.exists():
        return
    if not out.is_file() or out.samefile(requests):
        raise CommandError(f"--out {out} must be a file, and not the input")
    if not (overwrite or mark_of(out).exists()) and out.stat().st_size:
        raise CommandError(f"{out} is there, and is no unfinished run: --overwrite replaces it")


def _require_json_lines(requests: Path) -> None:
    """One message for a file of ordinary JSON, in place of an error for each of its lines."""
    first, *others = [line.text for line in islice(read_lines(requests), 2)] or [""]
    if first.startswith("[") and not (others and first.endswith("]")):
        form, selector = "a JSON array", ".[]"
    elif first == "{":
        form, selector = "JSON that spreads an object over several lines", "."
    else:
        return
    raise CommandError(
        f"{requests} is {form}, and a batch needs one object on each line (JSON Lines). "
        f"`jq -c '{selector}' {shlex.quote(str(requests))}` converts it"
    )


@contextlib.contextmanager
def open_output(
    requests: Path, out: Path, run: dict[str, Any], overwrite: bool
) -> Iterator[tuple[BinaryIO, int]]:
    """The file, and how many lines it has already. `run` is all else that decides the replies."""
    with requests.open("rb") as source:
        run = run | {"input": hashlib.file_digest(source, "sha256").hexdigest()}
    with out.open("a+b") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise CommandError(f"another run is writing {out}") from None
        done, end = 0, 0
        if not overwrite and out.stat().st_size:
            _require_same(run, out)
            file.seek(0)
            for line in file:
                if not line.endswith(b"}\n"):  # the kill came in the middle of it
                    break
                done, end = done + 1, end + len(line)
        file.truncate(end)
        if not done:
            mark_of(out).write_text(json.dumps(run))
        yield file, done
        file.flush()
        os.fsync(file.fileno())
        mark_of(out).unlink()


def _require_same(run: dict[str, Any], out: Path) -> None:
    try:
        earlier = json.loads(mark_of(out).read_bytes())
        changed = [name for name in run if earlier.get(name) != run[name]]
    except (ValueError, AttributeError):
        raise CommandError(f"{mark_of(out)} is damaged: --overwrite starts afresh") from None
    if changed:
        raise CommandError(
            f"{out} was begun with another {' and '.join(changed)}: --overwrite starts afresh"
        )
