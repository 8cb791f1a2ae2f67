"""Goes through what `pipit classify` was given, and shows or writes each result."""

import argparse
import contextlib
import json
import shutil
import sys
import tempfile
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from dataclasses import asdict, replace
from pathlib import Path

from tqdm import tqdm

from pipit_client import Classification, InvalidRequest, TooLarge
from pipit_model.classifiers.tables import FAR_OUTSIDE
from pipit_model.inputs.binary_sheets import is_binary, parquet_parts
from pipit_model.inputs.errors import InputError
from pipit_model.inputs.pictures import SUFFIXES, find_pictures, is_picture, left_out_note
from pipit_model.inputs.sheets import Source
from pipit_server.cli import CommandError, remote
from pipit_server.cli.classify import chunks
from pipit_server.cli.classify.chunks import Item, ItemBatch
from pipit_server.cli.classify.models import Target, open_targets
from pipit_server.cli.classify.predictions import predictions_file, warnings_of

_EXAMPLES = 3  # of each kind of error or warning
_FAR = "have a value far outside the range of training"
_DOUBTFUL = "have a result that may be unreliable"
_SNIFFED_BYTES = 1 << 20

Write = Callable[[list[str], Classification], None]


class _BadItemError(Exception):
    """The message begins with the item's place."""


def classify_all(args: argparse.Namespace) -> int:
    with contextlib.ExitStack() as stack:
        paths = {name: _spooled(stack) if name == "-" else Path(name) for name in args.files}
        header, write = _header(args, paths) if args.out else [], None
        targets = stack.enter_context(open_targets(args))
        if args.out:
            for_texts = [x for x in targets if x.takes_texts and (args.text or args.column)]
            has_entities = bool(for_texts) and for_texts[0].finds_entities
            file = predictions_file(
                args.out, header, args.overwrite, has_entities=has_entities, top_k=args.top_k
            )
            write = stack.enter_context(file)
        job = _Job(args, targets, write)
        stack.callback(job.bar.close)
        if args.text:
            job.run("--text", chunks.text_chunks(args.text, job.targets))
        for name in args.files:
            job.run(name, job.chunks_of(name, paths[name]))
    job.summarise()
    return int(job.has_failed)


def _spooled(stack: contextlib.ExitStack) -> Path:
    """A table is read more than once."""
    file = stack.enter_context(tempfile.NamedTemporaryFile())  # noqa: SIM115
    shutil.copyfileobj(sys.stdin.buffer, file)
    file.flush()
    return Path(file.name)


def _holds_pictures(path: Path) -> bool:
    if path.is_dir():
        return bool(find_pictures(path)[0]) or not parquet_parts(path)
    if path.suffix.lower() in SUFFIXES and path.exists():
        return True
    return is_picture(Source(path).start(_SNIFFED_BYTES))


def _header(args: argparse.Namespace, paths: dict[str, Path]) -> list[str]:
    """The columns that go before the results."""
    try:
        kinds = {"file" if _holds_pictures(path) else "" for path in paths.values()}
        if args.out.exists() and any(map(args.out.samefile, paths.values())):
            raise CommandError(f"--out {args.out} is also an input")
    except OSError as error:
        raise CommandError(f"{error.filename}: {error.strerror}") from None
    kind, *others = kinds | ({"text"} if args.text else set())
    if others:
        raise CommandError("--out takes tables, pictures or texts, but not a mix of them")
    if kind and args.keep:
        raise CommandError("--keep is for the columns of a table")
    return [kind] if kind else list(args.keep)


class _Job:
    def __init__(
        self, args: argparse.Namespace, targets: list[Target], write: Write | None
    ) -> None:
        self._args, self.targets, self._write = args, targets, write
        self.bar = tqdm(
            unit=" items", unit_scale=True, delay=1, disable=args.no_progress or not write or None
        )
        self.has_failed, self._done, self._rows_written = False, 0, 0
        self._notes: list[str] = []
        self._counts = Counter[str]()  # of the items, by what is the matter with them
        self._examples = defaultdict[str, list[str]](list)

    def chunks_of(self, name: str, path: Path) -> Iterator[ItemBatch]:
        if not _holds_pictures(path):
            if self._write and len(self._args.files) == 1 and path.is_file():
                self.bar.total = _count_lines(path)
            yield from chunks.table_chunks(name, path, self.targets, self._args, self._notes)
            return
        pictures = [(name, path)]
        if path.is_dir():
            found, others = find_pictures(path)
            if not (pictures := [(str(picture), picture) for picture in found]):
                raise InputError("the folder holds neither pictures nor Parquet files")
            self._notes += left_out_note(others)
        if len(self._args.files) == 1:
            self.bar.total = len(pictures)
        yield from chunks.picture_chunks(pictures, self.targets)

    def run(self, name: str, batches: Iterator[ItemBatch]) -> None:
        """Without --out, a file that is refused is reported, and the others still go."""
        try:
            for target, items in batches:
                self._classify(target, items)
            return
        except _BadItemError as error:
            message = str(error)
        except (InputError, InvalidRequest, TooLarge) as error:
            message = f"{name}: {error}"
        except (FileNotFoundError, IsADirectoryError, PermissionError) as error:
            message = f"{error.filename or name}: {error.strerror}"
        if self._write:
            raise CommandError(remote.one_line(message))
        print(remote.one_line(f"pipit: {message}"), file=sys.stderr)
        self.has_failed = True

    def _classify(self, target: Target, items: list[Item]) -> None:
        values, model = [item.value for item in items if not item.fault], target.model
        results = iter(target.classify(values) if values else ())
        unsent = Classification("", -1, 0, [], [], model.name, model.version)
        for item in items:
            result = replace(unsent, error=item.fault) if item.fault else next(results)
            if result.error and self._args.on_error == "fail":
                advice = " (--on-error skip goes on past it)" * (len(items) > 1)
                raise _BadItemError(f"{item.place}: {result.error}{advice}")
            if result.error:
                self._count("were skipped", f"{item.place}: {result.error}")
            elif warnings := warnings_of(result) if self._write else result.warnings:
                far = [warning for warning in warnings if FAR_OUTSIDE in warning]
                self._count(_FAR if far else _DOUBTFUL, f"{item.place}: {(far or warnings)[0]}")
            if self._write:
                self._write(item.kept, result)
                self._rows_written += len(result.entities) or 1
            else:
                self._show(result, item, target)
        self._done += len(items)
        self.bar.update(len(items))

    def _count(self, matter: str, example: str) -> None:
        self._counts[matter] += 1
        if self._counts[matter] <= _EXAMPLES:
            self._examples[matter].append(f"  {remote.one_line(example)}")

    def _show(self, result: Classification, item: Item, target: Target) -> None:
        if self._args.json:
            print(json.dumps(item.source | asdict(result)))
            return
        scores = " | ".join(f"{guess.label} {guess.score:.1%}" for guess in result.top or [result])
        if target.finds_entities:
            found = (f"{x.text} ({x.label} {x.score:.1%})" for x in result.entities)
            scores = " | ".join(found) or "no entities"
        warnings = f" ({'; '.join(result.warnings)})" if result.warnings else ""
        outcome = f"error: {result.error}" if result.error else scores + warnings
        print(remote.one_line(f"{item.title}{' (cut to fit)' * result.truncated}: {outcome}"))

    def summarise(self) -> None:
        remote.print_notes(self._notes)
        for matter, count in self._counts.items():
            heading = f"warning: {count:,} of {self._done:,} items {matter}, such as"
            print(heading, *self._examples[matter], sep="\n", file=sys.stderr)
        if self._write:
            print(f"Wrote {self._rows_written:,} rows to {self._args.out}", file=sys.stderr)


def _count_lines(path: Path) -> int | None:
    """The number of its rows, if it is text and no cell has a line break."""
    with path.open("rb") as file:
        if is_binary(file.read(8)):
            return None
        file.seek(0)
        blocks = iter(lambda: file.read(_SNIFFED_BYTES), b"")
        return max(sum(block.count(b"\n") for block in blocks) - 1, 0) or None
