"""Sorts what `classify` is given into rows, pictures or a table's file."""

import io
import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from pipit_client.errors import InvalidRequest
from pipit_client.options import given, plain

# JPEG, PNG, GIF, WebP, BMP, TIFF, AVIF or HEIC, and Netpbm. A CSV file may well begin with "BM".
_PICTURE = re.compile(
    rb"\xff\xd8\xff|\x89PNG|GIF8[79]a|RIFF....WEBP|BM....\0\0\0\0|II[*+]\0|MM\0[*+]|\0...ftyp"
    rb"|P[1-6]\s+(#|\d+\s)",
    re.DOTALL,
)


def classify_fields(items: object, **options: Any) -> dict[str, Any]:
    """The result has one of `features`, `images` and `csv`."""
    return _sort(_split(items)) | given(options)


def _split(items: Any) -> list[Any]:
    if hasattr(items, "columns") and hasattr(items, "to_dict"):  # a pandas DataFrame
        gapless = items.astype(object).where(items.notna(), None)
        is_named = all(isinstance(name, str) for name in items.columns)
        return list(gapless.to_dict("records") if is_named else gapless.to_numpy())
    if hasattr(items, "to_dict"):  # one of its rows
        return [items.to_dict()]
    if _is_file(items) or isinstance(items, Mapping):
        return [items]
    if not isinstance(items, Iterable):
        raise InvalidRequest(f"a value of type {type(items).__name__} cannot be classified")
    listed = list(items)
    if not listed:
        raise InvalidRequest("there is nothing to classify")
    is_one_row = any(cell is None or isinstance(cell, int | float) for cell in _cells(listed))
    return [listed] if is_one_row else listed


def _cells(listed: list[Any]) -> Iterable[Any]:
    return (plain(item) if getattr(item, "ndim", None) == 0 else item for item in listed)


def _is_file(item: Any) -> bool:
    return (
        isinstance(item, str | os.PathLike | bytes | bytearray | io.IOBase)
        or hasattr(item, "getbands")  # a Pillow image
        or getattr(item, "ndim", None) == 3
    )


def _sort(items: list[Any]) -> dict[str, Any]:
    are_files = set(map(_is_file, items))
    if len(are_files) > 1:
        raise InvalidRequest("send rows or files in one call, not both")
    if True not in are_files:
        return {"features": plain(items)}
    files = [_contents(item) for item in items]
    if any(map(_PICTURE.match, files)):
        return {"images": files}
    if len(files) > 1:
        raise InvalidRequest("none of these files is a picture, and a call takes one table")
    return {"csv": files[0]}


def _contents(item: Any) -> bytes:
    if isinstance(item, bytes | bytearray):
        return bytes(item)
    if isinstance(item, str | os.PathLike):
        return Path(item).read_bytes()
    if isinstance(item, io.IOBase):
        data = item.read()
        return data.encode() if isinstance(data, str) else bytes(data)
    return _as_png(item)


def _as_png(picture: Any) -> bytes:
    from PIL import Image, ImageOps

    if not isinstance(picture, Image.Image):
        if str(picture.dtype) != "uint8" or picture.shape[2] not in (1, 3, 4):
            raise InvalidRequest(
                "a picture must be a NumPy array of uint8, shaped (height, width, 1, 3 or 4), "
                f"but this is {picture.dtype}, shaped {tuple(picture.shape)}",
                "images",
            )
        picture = Image.fromarray(picture[:, :, 0] if picture.shape[2] == 1 else picture)
    picture = ImageOps.exif_transpose(picture)  # a PNG would lose the orientation
    if picture.mode not in ("1", "L", "LA", "P", "RGB", "RGBA", "I;16"):
        picture = picture.convert("RGB")
    file = io.BytesIO()
    picture.save(file, "PNG", compress_level=1)
    return file.getvalue()
