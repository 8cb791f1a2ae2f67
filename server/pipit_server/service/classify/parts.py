"""Turns a request's rows or pictures into a network's inputs, a part at a time.

A whole request may be far larger as features than it was as a body: a short word can become a
thousand numbers, and a file of a hundred bytes a full picture.
"""

import math
from collections.abc import Awaitable, Callable, Iterator, Sequence
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from pipit_model.classifiers.checkpoint import ClassifierCheckpoint
from pipit_model.inputs.errors import InputError, InputTooLargeError
from pipit_model.inputs.pictures import ImageInput, count_pixels
from pipit_model.inputs.table_files import TableFile
from pipit_model.inputs.tables import TableInput
from pipit_server.errors import InvalidRequest, ServiceError, TooLarge
from pipit_server.piecewise.long_lists import pieces_of
from pipit_server.service.admission.call import Call
from pipit_server.service.classify.inputs import (
    MAX_LINES,
    MAX_ROWS,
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
    read: Callable[[int], Awaitable[Floats]]  # the next part, given how many items came before


async def open_parts(
    call: Call, checkpoint: ClassifierCheckpoint, device: str, inputs: Inputs
) -> Parts:
    """The inputs must be of the model's kind. This and `read` raise InputError."""
    own = checkpoint.input
    width = math.prod(own.shape) + len(checkpoint.labels)
    part_values = _TABLE_VALUES if isinstance(own, TableInput) else _PICTURE_VALUES[device]
    most = max(part_values // width, 1)
    match own, inputs:
        case TableInput() as table, Rows(rows):
            check_count(len(rows), MAX_ROWS, "rows")
            size, pieces = max(call.body_bytes // 4, len(rows) * width // 8), pieces_of(rows, most)

            def encode(first: int) -> Floats:
                return table.encode(next(pieces), first)

            return Parts(len(rows), partial(call.run, size, encode))
        case TableInput() as table, Tables(files):
            size = sum(map(len, files))
            count, encoded = await call.run(size, _open_tables, call, table, files, most)
            return Parts(count, lambda _: call.run(max(size, count * width // 8), next, encoded))
        case ImageInput() as image, Pixels(values):
            batch = image.as_batch(values)

            def check(first: int) -> Floats:
                return image.check_tensor(batch[first : first + most], first)

            return Parts(len(batch), partial(call.run, batch.size // 100, check))
        case ImageInput() as image, Images(pictures):
            return Parts(len(pictures), partial(_decode_part, call, image, pictures, most))
    raise TypeError(f"a {checkpoint.kind} does not take {type(inputs).__name__}")


def refusal(error: Exception, place: str, param: str) -> ServiceError:
    kind = TooLarge if isinstance(error, InputTooLargeError) else InvalidRequest
    return kind(f"{place}{error}", param)


def _open_tables(
    call: Call, table: TableInput, files: list[bytes], most: int
) -> tuple[int, Iterator[Floats]]:
    """The rows are counted first, so that too many are refused before any is classified."""
    if sum(max(data.count(b"\n"), data.count(b"\r")) for data in files) > MAX_LINES:
        raise InputTooLargeError(f"the table has more than the limit of {MAX_LINES:,} lines")
    count, opened = 0, []
    for data in files:
        opened.append(file := TableFile(data, table.names, call.check))
        if (count := count + sum(1 for _ in islice(file, MAX_ROWS + 1 - count))) > MAX_ROWS:
            raise too_many_rows()
    return count, (table.encode_part(part) for file in opened for part in file.parts(most))


async def _decode_part(
    call: Call, image: ImageInput, files: Sequence[bytes | str], most: int, first: int
) -> Floats:
    """One after another, so that requests take turns on the few threads."""
    decoded: list[Any] = []
    for number, file in enumerate(files[first : first + most], first + 1):
        try:
            own = await call.lanes.pictures.run(call.caller, partial(_decode_if_small, image, file))
            if isinstance(own, bytes):
                own = await call.lanes.large_pictures.run(call.caller, partial(image.decode, own))
        except (InputError, InvalidRequest) as error:
            raise refusal(error, f"image {number}: ", "images") from None
        decoded.append(own)
    return np.stack(decoded)


def _decode_if_small(image: ImageInput, file: bytes | str) -> Floats | bytes:
    data = image_bytes(file)
    return image.decode(data) if count_pixels(data) <= _LARGE_PICTURE_PIXELS else data
