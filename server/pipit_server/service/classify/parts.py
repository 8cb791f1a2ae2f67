"""Turns a request's rows or pictures into a network's inputs, a part at a time.

A whole request may be far larger as features than it was as a body: a short word can become a
thousand numbers, and a file of a hundred bytes a full picture.
"""

import math
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from itertools import zip_longest
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from pipit_model.classifiers.checkpoint import ClassifierCheckpoint
from pipit_model.inputs.binary_sheets import is_binary
from pipit_model.inputs.errors import InputError, InputTooLargeError
from pipit_model.inputs.pictures import ImageInput, count_pixels
from pipit_model.inputs.sheets import Source
from pipit_model.inputs.table_files import TableFile
from pipit_model.inputs.tables import Encoded, TableInput
from pipit_server.errors import InvalidRequest, ServiceError, TooLarge
from pipit_server.piecewise.long_lists import pieces_of
from pipit_server.service.admission.call import Call
from pipit_server.service.classify.inputs import (
    MAX_LINES,
    MAX_ROWS,
    MAX_UNPACKED_BYTES,
    ClassifyOptions,
    Images,
    Inputs,
    Pixels,
    Rows,
    Tables,
    check_count,
    image_bytes,
    too_many_rows,
)

Floats = NDArray[np.float32]

# Features and scores in a part. Pictures fill whole batches of the engine.
_TABLE_VALUES = 250_000
_PICTURE_VALUES = {"cpu": 8 * (3 * 224 * 224 + 1000), "cuda": 64 * (3 * 224 * 224 + 1000)}
_LARGE_PICTURE_PIXELS = 16_000_000


class Parts(NamedTuple):
    items: int  # in all
    read: Callable[[int], Awaitable[Encoded]]  # the next part, given how many items came before
    notes: Sequence[str] = ()


async def open_parts(
    call: Call,
    checkpoint: ClassifierCheckpoint,
    device: str,
    inputs: Inputs,
    options: ClassifyOptions,
) -> Parts:
    """The inputs must be of the model's kind. This and `read` raise InputError."""
    own, skips = checkpoint.input, options.on_error == "skip"
    width = math.prod(own.shape) + len(checkpoint.labels)
    part_values = _TABLE_VALUES if isinstance(own, TableInput) else _PICTURE_VALUES[device]
    most = max(part_values // width, 1)
    match own, inputs:
        case TableInput() as table, Rows(rows):
            check_count(len(rows), MAX_ROWS, "rows")
            size, pieces = max(call.body_bytes // 4, len(rows) * width // 8), pieces_of(rows, most)

            def encode(first: int) -> Encoded:
                return table.read_rows(next(pieces), first)

            return Parts(len(rows), partial(call.run, size, encode))
        case TableInput() as table, Tables(files):
            # A small workbook may unpack to a large table, and its library is slow to import.
            size = sum(MAX_UNPACKED_BYTES if is_binary(data) else len(data) for data in files)
            count, opened = await call.run(size, _open_tables, call, table, inputs, options, skips)
            encoded = (table.read_part(part) for file in opened for part in file.parts(most))
            size, notes = max(size, count * width // 8), [x for file in opened for x in file.notes]
            return Parts(count, lambda _: call.run(size, next, encoded), notes)
        case ImageInput() as image, Pixels(values):
            batch = image.as_batch(values)

            def check(first: int) -> Encoded:
                return Encoded(image.check_tensor(batch[first : first + most], first))

            return Parts(len(batch), partial(call.run, batch.size // 100, check))
        case ImageInput() as image, Images(pictures):
            return Parts(len(pictures), partial(_decode_part, call, image, pictures, most, skips))
    raise TypeError(f"a {checkpoint.kind} does not take {type(inputs).__name__}")


def refusal(error: Exception, place: str, param: str) -> ServiceError:
    kind = TooLarge if isinstance(error, InputTooLargeError) else InvalidRequest
    return kind(f"{place}{error}", param)


def _open_tables(
    call: Call, table: TableInput, tables: Tables, options: ClassifyOptions, skips: bool
) -> tuple[int, list[TableFile]]:
    """The rows are counted first, so that too many are refused before any is classified."""
    files, count, opened = tables.files, 0, []
    if sum(max(data.count(b"\n"), data.count(b"\r")) for data in files) > MAX_LINES:
        raise InputTooLargeError(f"the table has more than the limit of {MAX_LINES:,} lines")
    share = MAX_UNPACKED_BYTES // max(sum(map(is_binary, files)), 1)
    for data, charset in zip_longest(files, tables.charsets):
        source = Source(data, options.encoding or charset, call.check, share)
        opened.append(file := TableFile(source, table.names))
        for record in file:
            if record.fault and not skips:
                raise InputError(record.fault)
            if (count := count + 1) > MAX_ROWS:
                raise too_many_rows()
    return count, opened


async def _decode_part(
    call: Call, image: ImageInput, files: Sequence[bytes | str], most: int, skips: bool, first: int
) -> Encoded:
    """One after another, so that requests take turns on the few threads."""
    decoded: list[Any] = []
    errors = {}
    for at, file in enumerate(files[first : first + most]):
        try:
            own = await call.lanes.pictures.run(call.caller, partial(_decode_if_small, image, file))
            if isinstance(own, bytes):
                own = await call.lanes.large_pictures.run(call.caller, partial(image.decode, own))
        except (InputError, InvalidRequest) as error:
            if not skips:
                raise refusal(error, f"image {first + at + 1}: ", "images") from None
            own, errors[at] = np.zeros(image.shape, np.float32), str(error)
        decoded.append(own)
    return Encoded(np.stack(decoded), errors)


def _decode_if_small(image: ImageInput, file: bytes | str) -> Floats | bytes:
    data = image_bytes(file)
    return image.decode(data) if count_pixels(data) <= _LARGE_PICTURE_PIXELS else data
