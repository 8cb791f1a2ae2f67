"""Cuts files of any length into chunks that fit one request."""

import argparse
import textwrap
from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from pipit_model.inputs.cells import computed
from pipit_model.inputs.errors import InputError
from pipit_model.inputs.pictures import is_picture
from pipit_model.inputs.sheets import Source
from pipit_model.inputs.table_files import TableFile
from pipit_server.cli.classify.models import Target

_ROWS, _TEXTS, _PICTURES = 5000, 256, 16
_PICTURE_BYTES = 8 << 20
_MOST_BYTES = 30 << 20  # of one picture, which must fit a request


class Item(NamedTuple):
    value: Any  # what the model is sent
    kept: list[str]  # the cells that go before its result in --out
    title: str  # what is printed before its result
    source: dict[str, object]  # the same, for --json
    place: str  # what an error or a warning calls it
    fault: str | None = None  # why it cannot be sent


ItemBatch = tuple[Target, list[Item]]


def _suitable(targets: list[Target], suits: Callable[[Target], object], what: str) -> list[Target]:
    if suitable := list(filter(suits, targets)):
        return suitable
    if len(targets) == 1:
        raise InputError(f"{targets[0].model.name} does not classify {what}")
    raise InputError(f"none of the models classifies {what}")


def text_chunks(texts: list[str], targets: list[Target]) -> Iterator[ItemBatch]:
    def item(text: str) -> Item:
        title = textwrap.shorten(text, 60, placeholder="...")
        return Item(text, [text], title, {"text": text}, title)

    yield _suitable(targets, lambda target: target.takes_texts, "texts")[0], list(map(item, texts))


def picture_chunks(pictures: list[tuple[str, Path]], targets: list[Target]) -> Iterator[ItemBatch]:
    """Each picture comes with the name that the user knows it by."""
    target, items = _suitable(targets, lambda x: x.model.image_shape, "pictures")[0], list[Item]()
    for name, path in pictures:
        try:
            data, fault = _read_picture(path), None
        except (OSError, InputError) as error:
            data, fault = b"", getattr(error, "strerror", None) or str(error)
        size = len(data) + sum(len(item.value) for item in items)
        if len(items) == _PICTURES or (items and size > _PICTURE_BYTES):
            yield target, items
            items = []
        items.append(Item(data, [name], name, {"file": name, "item": 1}, name, fault))
    yield target, items


def _read_picture(path: Path) -> bytes:
    if (size := path.stat().st_size) > _MOST_BYTES:
        raise InputError(f"the file has {size:,} bytes; the limit is {_MOST_BYTES:,}")
    if not is_picture(data := path.read_bytes()):
        raise InputError(f"the file is not a picture: it starts with {data[:12]!r}")
    return data


def table_chunks(
    name: str, path: Path, targets: list[Target], args: argparse.Namespace, notes: list[str]
) -> Iterator[ItemBatch]:
    target, file, types = _choose_for_table(Source(path, args.encoding), targets, args)
    positions = file.require(args.keep)
    is_one_row = len(list(islice(file, 2))) == 1
    for part in file.parts(_TEXTS if target.takes_texts else _ROWS):
        (by_column, faults), items = part.select(types), []
        for at, (record, *row) in enumerate(zip(part.records, *by_column, strict=True)):
            value = row[0] if target.takes_texts else dict(zip(types, row, strict=True))
            fault = str(faults[at]) if at in faults else None if value else "the row has no text"
            number, kept = part.first + at + 1, computed([record.cells[x] for x in positions])
            title = name if is_one_row else f"{name}, row {number}"
            place = name if record.fault else f"{name}: {part.place(at)}"  # a fault has its line
            items.append(Item(value, kept, title, {"file": name, "item": number}, place, fault))
        yield target, items
    notes += (f"{name}: {note}" for note in file.notes)


def _choose_for_table(
    source: Source, targets: list[Target], args: argparse.Namespace
) -> tuple[Target, TableFile, dict[str, str]]:
    """The first model whose columns the table has."""
    columns_of, refusals = partial(_columns_of, text_column=args.column), []
    if not any(map(columns_of, targets)) and any(target.takes_texts for target in targets):
        raise InputError("name the table's column of texts with --column")
    what = "texts" if args.column else "rows, and this is not a picture"
    for target in _suitable(targets, columns_of, what):
        types = columns_of(target)
        file = TableFile(source, [*types, *args.keep])
        try:
            if file.header or target.takes_texts:
                file.require(list(types))
            else:  # without a header, it fits if one of its first rows has the right width
                _, faults = (part := next(file.parts(20))).select(types)
                if len(faults) == len(part.records):
                    raise faults[0].error(part.place(0))
            return target, file, types
        except InputError as error:
            refusals.append(f"{target.model.name}: {error}")
    raise InputError("; ".join(refusals))


def _columns_of(target: Target, text_column: str | None) -> dict[str, str]:
    """Their types, by name."""
    if target.takes_texts:
        return {name: "text" for name in [text_column or target.model.text_column] if name}
    columns = () if text_column else target.model.column_details
    return {column.name: column.type for column in columns}
