"""From a picture's file to the array that a network takes."""

import io
from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps, UnidentifiedImageError

from pipit_model.classifiers.errors import InputError, InputTooLargeError

MAX_PIXELS = 64_000_000
# Scaling the short side up multiplies the long side too, so a thin strip is a large allocation.
MAX_ASPECT_RATIO = 100
FILTERS = {choice.name.lower(): choice for choice in Image.Resampling}
# Pillow knows many more, one of which starts Ghostscript.
FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "PPM", "AVIF")


@dataclass(frozen=True)
class ImageInput:
    """Resize, crop the centre, then (pixel / 255 - mean) / std."""

    shape: tuple[int, int, int]  # channels (1 or 3), height, width
    resize: int | tuple[int, int]  # the short side, keeping proportions; or height and width
    filter: str  # a key of FILTERS
    mean: tuple[float, ...]  # [channels]
    std: tuple[float, ...]  # [channels]
    # Where an odd margin goes: transformers rounds half of it down, torchvision to even.
    crop_rounding: Literal["down", "even"] = "down"

    def decode(self, data: bytes) -> NDArray[np.float32]:
        """A file's bytes as [C, H, W]."""
        return self.normalize(self.pixels(open_picture(data)))

    def pixels(self, picture: Image.Image) -> NDArray[np.uint8]:
        """A picture from `open_picture`, resized and cropped to [C, H, W]."""
        channels, height, width = self.shape
        mode = "L" if channels == 1 else "RGB"
        if picture.mode == "RGB" and mode == "L":
            picture = picture.convert(mode)
        picture = picture.resize(self._resized(*picture.size), FILTERS[self.filter])
        left, top = self._margin(picture.width - width), self._margin(picture.height - height)
        picture = picture.crop((left, top, left + width, top + height)).convert(mode)
        return np.asarray(picture).reshape(height, width, channels).transpose(2, 0, 1)

    def normalize(self, pixels: NDArray[np.uint8]) -> NDArray[np.float32]:
        """Pixels [..., C, H, W] as the network takes them."""
        values = pixels.astype(np.float32, order="C")
        values /= 255
        values -= np.array(self.mean, np.float32)[:, None, None]
        values /= np.array(self.std, np.float32)[:, None, None]
        return values

    def check_tensor(self, values: NDArray[np.generic]) -> NDArray[np.float32]:
        """Accept already preprocessed pictures, [N, C, H, W] or [C, H, W], as [N, C, H, W]."""
        if values.ndim > 4 or values.shape[-3:] != self.shape or not values.size:
            expected = ", ".join(map(str, self.shape))
            raise InputError(f"the tensor has shape {list(values.shape)}; expected [N, {expected}]")
        if values.dtype.kind not in "fiu":
            raise InputError(f"the tensor holds {values.dtype}; expected numbers")
        with np.errstate(over="ignore"):
            batch = values.astype(np.float32).reshape(-1, *self.shape)
        if (bad := np.flatnonzero(~np.isfinite(batch).all(axis=(1, 2, 3)))).size:
            raise InputError(f"image {bad[0] + 1} holds a value that is not a finite float32")
        return batch

    def _resized(self, width: int, height: int) -> tuple[int, int]:
        if not isinstance(self.resize, int):
            return self.resize[1], self.resize[0]
        long = int(self.resize * max(width, height) / min(width, height))
        return (self.resize, long) if width <= height else (long, self.resize)

    def _margin(self, excess: int) -> int:
        return excess // 2 if self.crop_rounding == "down" else round(excess / 2)


def open_picture(data: bytes) -> Image.Image:
    """The picture as a viewer shows it: upright, on white, in 8 bits. Its mode is L or RGB."""
    if not data:
        raise InputError("the image is empty (0 bytes)")
    Image.init()
    formats = [name for name in FORMATS if name in Image.OPEN]
    try:
        picture = Image.open(io.BytesIO(data), formats=formats)  # reads the header only
        _check_size(*picture.size)
        picture.load()
        ImageOps.exif_transpose(picture, in_place=True)
        return _on_white(_in_eight_bits(picture))
    except InputError:
        raise
    except (Image.DecompressionBombError, Image.DecompressionBombWarning):
        raise InputTooLargeError(
            f"the image has over {Image.MAX_IMAGE_PIXELS:,} pixels; the limit is {MAX_PIXELS:,}"
        ) from None
    except UnidentifiedImageError:
        raise InputError(
            f"the data is not an image in one of {', '.join(formats)}: it starts with {data[:12]!r}"
        ) from None
    except Exception as error:  # each of Pillow's decoders fails in its own way
        raise InputError(f"the image is damaged or cut short: {error}") from None


def _check_size(width: int, height: int) -> None:
    if width * height > MAX_PIXELS:
        raise InputTooLargeError(
            f"the image is {width}x{height}, or {width * height:,} pixels; "
            f"the limit is {MAX_PIXELS:,}"
        )
    if max(width, height) > MAX_ASPECT_RATIO * min(width, height):
        raise InputError(
            f"the image is {width}x{height}; one side may be at most {MAX_ASPECT_RATIO} times "
            "the other"
        )


def _in_eight_bits(picture: Image.Image) -> Image.Image:
    if picture.mode == "F":
        raise InputError("the image has floating-point pixels; save it with 8 or 16 bits")
    if not picture.mode.startswith("I"):
        return picture
    # Pillow's own conversion clips 16-bit grey at 255 instead of scaling it.
    wide = np.asarray(picture)
    if wide.min() < 0 or wide.max() > 0xFFFF:
        raise InputError("the image has 32-bit pixels; save it with 8 or 16 bits")
    narrow = (wide >> 8).astype(np.uint8)
    if "transparency" in picture.info:
        narrow[wide == picture.info["transparency"]] = 255
    return Image.fromarray(narrow)


def _on_white(picture: Image.Image) -> Image.Image:
    mode = "L" if picture.mode in ("1", "L", "LA") else "RGB"
    if not picture.has_transparency_data:
        return picture if picture.mode == mode else picture.convert(mode)
    front = picture.convert("RGBA")
    page = Image.new(mode, picture.size, "white")
    page.paste(front, mask=front)
    return page
