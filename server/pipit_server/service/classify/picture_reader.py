"""Decodes a picture: in a child of the sandbox, unless it is too small to do harm."""

import contextlib
import os
import socket
import sys
from collections.abc import Callable, Iterator

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from pipit_model.inputs.errors import InputError
from pipit_model.inputs.pictures import ImageInput, is_jpeg_or_png, learn_heic
from pipit_server.engine.host import keep_freed_blocks
from pipit_server.sandbox.job_loop import serve_jobs, unpickled
from pipit_server.sandbox.limits import limit_memory

# Pillow takes up to 16 bytes a pixel, for WebP. So 50 megapixels fit the limit in any format.
MEMORY_MIB = 850
_LARGE_PIXELS, _BRIEF_MEMORY_MIB = 16_000_000, 280
# Pillow reserves two canvases before it tells a WebP's size, but fills them only as it decodes.
_WEBP_CANVASES_MIB = 2048
_MOST_AVIF_THREADS = 16
# An icon is decoded in less time than a trip to another process takes. No JPEG or PNG within both
# of these bounds can cost more than some tens of milliseconds and of megabytes.
_ICON_BYTES, _ICON_PIXELS = 16 << 10, 256 * 256


class LargePicture(InputError):
    """It has too many pixels for the place where it was tried."""


def prepare() -> Callable[[socket.socket], None]:
    """Runs in the launcher, so that no library is loaded under a child's limits."""
    Image.init()
    if avif := sys.modules.get("PIL.AvifImagePlugin"):  # each thread's stack counts as memory
        vars(avif)["DEFAULT_MAX_THREADS"] = min(os.cpu_count() or 1, _MOST_AVIF_THREADS)
    with contextlib.suppress(InputError):
        learn_heic()
    keep_freed_blocks()
    return serve_jobs


def decode(pickled_input: bytes, may_be_large: bool, data: bytes) -> Iterator[NDArray[np.uint8]]:
    """Gives the pixels [C, H, W], which are a quarter of the network's input in size."""
    memory_mib = MEMORY_MIB if may_be_large else _BRIEF_MEMORY_MIB

    def admit(pixels: int) -> None:
        if pixels > _LARGE_PIXELS and not may_be_large:
            raise LargePicture
        limit_memory(memory_mib)

    image: ImageInput = unpickled(pickled_input)
    limit_memory(memory_mib + (_WEBP_CANVASES_MIB if data.startswith(b"RIFF") else 0))
    yield image.decode_pixels(data, admit)


def may_be_icon(data: bytes) -> bool:
    return len(data) <= _ICON_BYTES and is_jpeg_or_png(data)


def decode_icon(image: ImageInput, data: bytes) -> NDArray[np.uint8] | None:
    """For a thread of the front end, and a file that `may_be_icon`. None if it is no icon."""

    def admit(pixels: int) -> None:
        if pixels > _ICON_PIXELS:
            raise LargePicture

    with contextlib.suppress(LargePicture):
        return image.decode_pixels(data, admit)
    return None
