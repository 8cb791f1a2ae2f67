"""Turns a request's rows or pictures into a network's inputs, a part at a time.

A whole request may be far larger as features than it was as a body: a short word can become a
thousand numbers, and a file of a hundred bytes a full picture.
"""

import math
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from pipit_model.classifiers.checkpoint import ClassifierCheckpoint
from pipit_model.classifiers.table_input import NetworkInputs, TableInput
from pipit_model.inputs.binary_sheets import is_binary
from pipit_model.inputs.errors import EncodingError, Fault, InputError, InputTooLargeError
from pipit_model.inputs.pictures import ImageInput
from pipit_server.errors import InvalidRequest, ServiceError, TooLarge
from pipit_server.piecewise.long_lists import pieces_of
from pipit_server.service.admission.call import Call
from pipit_server.service.classify.inputs import (
    MAX_ROWS,
    ClassifyOptions,
    Images,
    Inputs,
    Origin,
    Pixels,
    Rows,
    Tables,
    check_count,
    image_bytes,
)
from pipit_server.service.classify.picture_reader import decode_icon, may_be_icon
from pipit_server.service.classify.readers import UploadJob, UploadReader
from pipit_server.service.classify.table_reader import TableOptions, open_files

Floats = NDArray[np.float32]

# Features and scores in a part. Pictures fill whole batches of the engine.
_TABLE_VALUES = 250_000
_PICTURE_VALUES = {"cpu": 8 * (3 * 224 * 224 + 1000), "cuda": 64 * (3 * 224 * 224 + 1000)}


class InputParts(NamedTuple):
    items: int  # in all
    read: Callable[[int], Awaitable[NetworkInputs]]  # the next part, from the item at this index
    notes: Sequence[str] = ()
    origins: Sequence[Origin] = ()
    close: Callable[[], None] = lambda: None  # for a caller that wants no more of them


async def open_parts(
    call: Call,
    checkpoint: ClassifierCheckpoint,
    reader: UploadReader,
    device: str,
    inputs: Inputs,
    options: ClassifyOptions,
) -> InputParts:
    """The inputs must be of the model's kind. This and `read` raise InputError."""
    source, skips = checkpoint.input, options.on_error == "skip"
    width = math.prod(source.shape) + len(checkpoint.labels)
    part_values = _TABLE_VALUES if isinstance(source, TableInput) else _PICTURE_VALUES[device]
    most = max(part_values // width, 1)
    match source, inputs:
        case TableInput() as table, Rows(rows):
            check_count(len(rows), MAX_ROWS, "rows")
            size, pieces = max(call.body_bytes // 4, len(rows) * width // 8), pieces_of(rows, most)

            def encode(first: int) -> NetworkInputs:
                return table.read_rows(next(pieces), first)

            return InputParts(len(rows), partial(call.run, size, encode))
        case TableInput() as table, Tables(files) as tables:
            how = TableOptions(options.encoding, skips, most)
            if any(map(is_binary, files)):
                return await _read_in_sandbox(call, reader, tables, how)
            size = sum(map(len, files))
            opened, encoded = await call.run(size, open_files, table, tables, how, call.check)
            size = max(size, opened.rows * width // 8)
            return InputParts(
                opened.rows, lambda _: call.run(size, next, encoded), opened.notes, opened.origins
            )
        case ImageInput() as image, Pixels(values):
            batch = image.as_batch(values)

            def check(first: int) -> NetworkInputs:
                return NetworkInputs(image.check_tensor(batch[first : first + most], first))

            return InputParts(len(batch), partial(call.run, batch.size // 100, check))
        case ImageInput() as image, Images(pictures):
            decode = partial(_decode_part, call, reader, image, pictures, most, skips)
            return InputParts(len(pictures), decode)
    raise TypeError(f"a {checkpoint.kind} does not take {type(inputs).__name__}")


def refusal(error: Exception, place: str, param: str) -> ServiceError:
    kind = TooLarge if isinstance(error, InputTooLargeError) else InvalidRequest
    return kind(f"{place}{error}", "encoding" if isinstance(error, EncodingError) else param)


async def _read_in_sandbox(
    call: Call, reader: UploadReader, tables: Tables, how: TableOptions
) -> InputParts:
    reading = UploadJob(reader, call, call.lanes.tables, tables, how)
    opened, first_part = await reading.next()

    async def read(first: int) -> NetworkInputs:
        part: NetworkInputs = (await reading.next())[1] if first else first_part
        return part

    return InputParts(opened.rows, read, opened.notes, opened.origins, reading.close)


async def _decode_part(
    call: Call,
    reader: UploadReader,
    image: ImageInput,
    files: Sequence[bytes | str],
    most: int,
    skips: bool,
    first: int,
) -> NetworkInputs:
    """One after another, so that requests take turns on the few processes."""
    files, errors = files[first : first + most], {}
    pixels = np.zeros((len(files), *image.shape), np.uint8)
    for at, file in enumerate(files):
        try:
            pixels[at] = await _decode(call, reader, image, file)
        except (InputError, InvalidRequest) as error:
            if not skips:
                raise refusal(error, f"image {first + at + 1}: ", "images") from None
            errors[at] = Fault(str(error), subject="")
    values = await call.run(pixels.size // 1000, image.normalize, pixels)
    if errors:
        values[list(errors)] = 0
    return NetworkInputs(values, errors)


async def _decode(
    call: Call, reader: UploadReader, image: ImageInput, file: bytes | str
) -> NDArray[np.uint8]:
    data = file if isinstance(file, bytes) else await call.run(len(file) // 200, image_bytes, file)
    if may_be_icon(data):
        icon = await call.lanes.light.run(call.caller, partial(decode_icon, image, data))
        if icon is not None:
            return icon
    pixels: NDArray[np.uint8] = await UploadJob(reader, call, call.lanes.pictures, data).next()
    return pixels
