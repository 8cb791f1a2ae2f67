"""Turns a request's rows or pictures into a network's inputs, a part at a time.

A whole request may be far larger as features than it was as a body: a short word can become a
thousand numbers, and a file of a hundred bytes a full picture.
"""

import contextlib
import math
from collections.abc import AsyncGenerator
from functools import partial

import numpy as np
from numpy.typing import NDArray

from pipit_model.classifiers.checkpoint import ClassifierCheckpoint
from pipit_model.classifiers.table_input import NetworkInputs, TableInput
from pipit_model.inputs.binary_sheets import is_binary
from pipit_model.inputs.errors import Fault, InputError, InputTooLargeError
from pipit_model.inputs.pictures import ImageInput, finite_floats
from pipit_server.errors import InvalidRequest, TooLarge
from pipit_server.piecewise.long_lists import pieces_of
from pipit_server.service.admission.call import Call
from pipit_server.service.classify.inputs import (
    MAX_ROWS,
    ClassifyOptions,
    Images,
    InputPart,
    Inputs,
    Pixels,
    Rows,
    Tables,
    check_count,
    image_bytes,
)
from pipit_server.service.classify.picture_reader import decode_icon, may_be_icon
from pipit_server.service.classify.readers import UploadReader
from pipit_server.service.classify.table_reader import read_files

# Features and scores in a part. Pictures fill whole batches of the engine.
_TABLE_VALUES = 250_000
_PICTURE_VALUES = {"cpu": 8 * (3 * 224 * 224 + 1000), "cuda": 64 * (3 * 224 * 224 + 1000)}


class PartReader:
    """For one model."""

    def __init__(self, checkpoint: ClassifierCheckpoint) -> None:
        self._source, self._uploads = checkpoint.input, UploadReader(checkpoint.input)
        self._width = math.prod(checkpoint.input.shape) + len(checkpoint.labels)

    async def read(
        self, call: Call, inputs: Inputs, options: ClassifyOptions, device: str
    ) -> AsyncGenerator[InputPart, None]:
        """The inputs must be of the model's kind. Raises InputError."""
        values = _TABLE_VALUES if isinstance(self._source, TableInput) else _PICTURE_VALUES[device]
        most = max(values // self._width, 1)
        match self._source, inputs:
            case TableInput() as table, Rows(rows):
                check_count(len(rows), MAX_ROWS, "rows")
                size = max(call.body_bytes // 4, len(rows) * self._width // 8)
                pieces, done = pieces_of(rows, most), 0
                while done < len(rows):
                    part = await call.run(size, lambda at: table.read_rows(next(pieces), at), done)
                    yield InputPart(part, len(rows))
                    done += len(part.values)
            case TableInput(), Tables(files) if any(map(is_binary, files)):
                upload = self._uploads.read(call, inputs, options, most)
                async with contextlib.aclosing(upload):
                    async for found in upload:
                        yield found
            case TableInput() as table, Tables(files) as tables:
                parts, done = read_files(table, tables, options, most, call.check), 0
                while True:
                    yield (found := await call.run(sum(map(len, files)), next, parts))
                    if (done := done + len(found.inputs.values)) == found.total:
                        return
            case ImageInput() as image, Pixels(tensor):
                batch = image.as_batch(tensor)
                for first in range(0, len(batch), most):
                    piece = batch[first : first + most]
                    floats = await call.run(piece.size // 100, finite_floats, piece, first)
                    yield InputPart(NetworkInputs(floats), len(batch))
            case ImageInput() as image, Images(pictures):
                for first in range(0, len(pictures), most):
                    numbered = dict(enumerate(pictures[first : first + most], first + 1))
                    part = await self._decode_part(call, image, numbered, options)
                    yield InputPart(part, len(pictures))

    async def _decode_part(
        self, call: Call, image: ImageInput, files: dict[int, bytes | str], options: ClassifyOptions
    ) -> NetworkInputs:
        """One after another, so that requests take turns on the few processes."""
        pixels, errors = np.zeros((len(files), *image.shape), np.uint8), {}
        for at, (number, file) in enumerate(files.items()):
            try:
                pixels[at] = await self._decode(call, image, file)
            except (InputError, InvalidRequest) as error:
                if options.on_error == "fail":
                    kind = TooLarge if isinstance(error, InputTooLargeError) else InvalidRequest
                    raise kind(f"image {number}: {error}", "images") from None
                errors[at] = Fault(str(error), subject="")
        return NetworkInputs(await call.run(pixels.size // 1000, image.normalize, pixels), errors)

    async def _decode(self, call: Call, image: ImageInput, file: bytes | str) -> NDArray[np.uint8]:
        if isinstance(file, str):
            file = await call.run(len(file) // 200, image_bytes, file)
        pixels: NDArray[np.uint8] | None = None
        if may_be_icon(file):
            pixels = await call.lanes.light.run(call.caller, partial(decode_icon, image, file))
        if pixels is None:
            [pixels] = [decoded async for decoded in self._uploads.read(call, file)]
        return pixels
