"""Gets a large picture's pixels as one array, where Pillow would make copies of them.

A WebP takes Pillow four copies, which is 1 GB for the largest. WebP and AVIF are decoded here by
the libraries that Pillow has loaded, so the pixels are the same.
"""

import contextlib
import ctypes
import importlib
from collections.abc import Callable
from ctypes import byref, c_int, c_size_t, c_uint32, c_void_p
from functools import cache, partial

import numpy as np
from numpy.typing import NDArray
from PIL import Image

Pixels = NDArray[np.uint8]  # [H, W, 3], or [H, W, 4] with alpha

_AVIF_THREADS = 4
_AVIF_FORMATS = {3: 0, 4: 1}  # AVIF_RGB_FORMAT_RGB and _RGBA, by the number of channels


class _AvifDecoder(ctypes.Structure):
    """The first fields of libavif 1's avifDecoder."""

    _fields_ = [("codec_choice", c_int), ("max_threads", c_int)]


class _AvifRgbImage(ctypes.Structure):
    """libavif 1's avifRGBImage."""

    _fields_ = [
        *[(name, c_uint32) for name in ("width", "height", "depth", "format")],
        ("settings", c_int * 7),  # left at their defaults
        ("pixels", c_void_p),
        ("row_bytes", c_uint32),
    ]


def decoder_for(header: Image.Image) -> Callable[[bytes], Pixels | None] | None:
    """It gives None for a file that it leaves to Pillow, such as an animation or a damaged one."""
    if header.mode not in ("RGB", "RGBA"):
        return None
    shape = header.height, header.width, len(header.mode)
    match header.format, getattr(header, "tile", None):
        case "WEBP", _:
            return partial(_decode_webp, shape)
        case "AVIF", _:
            return partial(_decode_avif, shape)
        case "BMP", [("raw", _, offset, ("BGR", row_bytes, direction))]:
            return partial(_view_bitmap, shape, offset, row_bytes, direction)
    return None


def webp_size(data: bytes) -> tuple[int, int] | None:
    """From the header. Pillow would reserve eight bytes a pixel before it tells."""
    width, height, library = c_int(), c_int(), _library("_webp", "WebPGetInfo")
    if library and library.WebPGetInfo(data, c_size_t(len(data)), byref(width), byref(height)):
        return width.value, height.value
    return None


def _view_bitmap(
    shape: tuple[int, int, int], offset: int, row_bytes: int, direction: int, data: bytes
) -> Pixels | None:
    """The file holds the pixels as they are, so they need no second place."""
    if offset + shape[0] * row_bytes > len(data):
        return None
    stored: Pixels = np.ndarray(shape, np.uint8, data, offset, (row_bytes, 3, 1))
    return stored[::direction, :, ::-1]


def _decode_webp(shape: tuple[int, int, int], data: bytes) -> Pixels | None:
    name = "WebPDecodeRGBInto" if shape[2] == 3 else "WebPDecodeRGBAInto"
    if not (library := _library("_webp", name)):
        return None
    pixels, decode = np.empty(shape, np.uint8), getattr(library, name)
    decode.restype = c_void_p
    target = c_void_p(pixels.ctypes.data), c_size_t(pixels.nbytes), pixels.strides[0]
    return pixels if decode(data, c_size_t(len(data)), *target) else None


def _decode_avif(shape: tuple[int, int, int], data: bytes) -> Pixels | None:
    if not (library := _library("_avif", "avifVersion")):
        return None
    library.avifVersion.restype = ctypes.c_char_p
    if not library.avifVersion().startswith(b"1."):  # another may lay out its structures otherwise
        return None
    library.avifDecoderCreate.restype = ctypes.POINTER(_AvifDecoder)
    library.avifImageCreateEmpty.restype = c_void_p
    with contextlib.ExitStack() as stack:
        image, decoder = c_void_p(library.avifImageCreateEmpty()), library.avifDecoderCreate()
        if not (image and decoder):
            raise MemoryError
        stack.callback(library.avifImageDestroy, image)
        decoder.contents.max_threads = _AVIF_THREADS
        has_failed = library.avifDecoderReadMemory(decoder, image, data, c_size_t(len(data)))
        library.avifDecoderDestroy(decoder)
        rgb = _AvifRgbImage()
        library.avifRGBImageSetDefaults(byref(rgb), image)
        if has_failed or (rgb.height, rgb.width) != shape[:2]:
            return None
        pixels = np.empty(shape, np.uint8)
        rgb.depth, rgb.format = 8, _AVIF_FORMATS[shape[2]]
        rgb.pixels, rgb.row_bytes = pixels.ctypes.data, pixels.strides[0]
        return None if library.avifImageYUVToRGB(image, byref(rgb)) else pixels


@cache
def _library(extension: str, function: str) -> ctypes.CDLL | None:
    """One of Pillow's extensions, if the function can be reached through it."""
    try:
        library = ctypes.CDLL(importlib.import_module(f"PIL.{extension}").__file__)
    except ImportError:
        return None
    return library if hasattr(library, function) else None
