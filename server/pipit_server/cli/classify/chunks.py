"""Cuts files of any length into chunks that fit one request."""

import argparse
import textwrap
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Any

from pipit_model.inputs.cells import computed
from pipit_model.inputs.errors import InputError, located
from pipit_model.inputs.pictures import is_picture
from pipit_model.inputs.sheets import Source
from pipit_model.inputs.table_files import TableFile, TablePart
from pipit_server.cli.classify.models import Target

_ROWS, _TEXTS, _PICTURES = 5000, 256, 16
_PICTURE_BYTES = 8 << 20
_MOST_BYTES = 30 << 20  # of one picture, which must fit a request


@dataclass
class Chunk:
    target: Target
    items: list[Any]
    kept: list[list[str]]  # for each item, the cells that go before its result
    place: Callable[[int], str]  # an item's, for a message
    title: Callable[[int], tuple[str, dict[str, object]]]  # before its result: as text, as JSON
    faults: dict[int, str] = field(default_factory=dict)  # such items are not sent


def choose(targets: list[Target], suits: Callable[[Target], object], what: str) -> Target:
    if target := next(filter(suits, targets), None):
        return target
    raise _no_model_for(what, targets)


def _no_model_for(what: str, targets: list[Target]) -> InputError:
    if len(targets) == 1:
        return InputError(f"{targets[0].model.name} does not classify {what}")
    return InputError(f"none of the models classifies {what}")


def text_chunks(texts: list[str], targets: list[Target]) -> Iterator[Chunk]:
    def place(at: int) -> str:
        return textwrap.shorten(texts[at], 60, placeholder="...")

    target, kept = choose(targets, lambda own: own.takes_texts, "texts"), [[own] for own in texts]
    yield Chunk(target, texts, kept, place, lambda at: (place(at), {"text": texts[at]}))


def picture_chunks(pictures: list[tuple[str, Path]], targets: list[Target]) -> Iterator[Chunk]:
    """Each picture has the name that the user knows it by."""
    target, at = choose(targets, lambda own: own.model.image_shape, "pictures"), 0
    while at < len(pictures):
        names, files, faults, size = [], list[bytes](), {}, 0
        while at < len(pictures) and len(files) < _PICTURES:
            name, path = pictures[at]
            try:
                own_size = path.stat().st_size
                if files and size + own_size > _PICTURE_BYTES:
                    break
                data = _read_picture(path, own_size)
            except (OSError, InputError) as error:
                data, faults[len(files)] = b"", getattr(error, "strerror", None) or str(error)
            names.append(name)
            files.append(data)
            at, size = at + 1, size + len(data)
        yield _picture_chunk(target, names, files, faults)


def _read_picture(path: Path, size: int) -> bytes:
    if size > _MOST_BYTES:
        raise InputError(f"the file has {size:,} bytes; the limit is {_MOST_BYTES:,}")
    if not is_picture(data := path.read_bytes()):
        raise InputError(f"the file is not a picture: it starts with {data[:12]!r}")
    return data


def _picture_chunk(
    target: Target, names: list[str], files: list[bytes], faults: dict[int, str]
) -> Chunk:
    def title(at: int) -> tuple[str, dict[str, object]]:
        return names[at], {"file": names[at], "item": 1}

    return Chunk(target, files, [[name] for name in names], names.__getitem__, title, faults)


def table_chunks(
    name: str, path: Path, targets: list[Target], args: argparse.Namespace, notes: list[str]
) -> Iterator[Chunk]:
    target, file, types = _choose_for_table(Source(path, args.encoding), targets, args)
    positions = file.require(args.keep)
    is_one_row = len(list(islice(file, 2))) == 1

    def chunk(part: TablePart) -> Chunk:
        def title(at: int) -> tuple[str, dict[str, object]]:
            number = part.first + at + 1
            return name if is_one_row else f"{name}, row {number}", {"file": name, "item": number}

        by_column, faults = part.select(types)
        rows: list[Any] = by_column[0]
        if not target.takes_texts:
            rows = [dict(zip(types, row, strict=True)) for row in zip(*by_column, strict=True)]
        else:
            faults = {
                at: "the row has no text" for at, text in enumerate(rows) if not text
            } | faults
        kept = [computed([record.cells[at] for at in positions]) for record in part.records]
        return Chunk(target, rows, kept, lambda at: f"{name}: {part.place(at)}", title, faults)

    yield from map(chunk, file.parts(_TEXTS if target.takes_texts else _ROWS))
    notes += (f"{name}: {note}" for note in file.notes)


def _choose_for_table(
    source: Source, targets: list[Target], args: argparse.Namespace
) -> tuple[Target, TableFile, dict[str, str]]:
    """The first model whose columns the table has."""
    refusals = []
    for target in targets:
        if not (types := _columns_of(target, args.column)):
            continue
        file = TableFile(source, [*types, *args.keep])
        try:
            if file.header or target.takes_texts:
                file.require(list(types))
            elif len(faults := (part := next(file.parts(20))).select(types)[1]) == len(
                part.records
            ):
                raise InputError(located(part.place(0), faults[0]))
            return target, file, types
        except InputError as error:
            refusals.append(f"{target.model.name}: {error}")
    if refusals:
        raise InputError("; ".join(refusals))
    if any(own.takes_texts for own in targets):
        raise InputError("name the table's column of texts with --column")
    raise _no_model_for("texts" if args.column else "rows, and this is not a picture", targets)


def _columns_of(target: Target, text_column: str | None) -> dict[str, str]:
    """Their types, by name."""
    if target.takes_texts:
        return {name: "text" for name in [text_column or target.model.text_column] if name}
    return {} if text_column else {own.name: own.type for own in target.model.column_details}
