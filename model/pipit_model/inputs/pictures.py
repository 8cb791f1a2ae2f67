"""From a picture's file to the array that a network takes."""

import contextlib
import io
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, UnidentifiedImageError

from pipit_model.extras import missing_extra
from pipit_model.inputs.errors import InputError, InputTooLargeError
from pipit_model.inputs.folders import files_below

MAX_PIXELS = 64_000_000
# Scaling the short side up multiplies the long side too, so a thin strip is a large allocation.
MAX_ASPECT_RATIO = 100
FILTERS = {choice.name.lower(): choice for choice in Image.Resampling}
# Pillow knows many more formats, but one of them starts Ghostscript.
FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "PPM", "AVIF", "HEIF")
SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".apng", ".webp", ".gif", ".bmp", ".tif", ".tiff"),
    *(".ppm", ".pgm", ".pbm", ".pnm", ".avif", ".heic", ".heif", ".hif"),
)

_TEXT = re.compile(rb"([ -~]{6,40})(?:[ -~\r\n]|$)")
_HEIC = re.compile(rb"....ftyp(hei[cxms]|hev[cx]|m[is]f1.{4,40}hei[cx])", re.DOTALL)
_SIGNATURES = re.compile(
    rb"GIF8[79]a|RIFF....WEBP|(II|MM)([*+]\0|\0[*+])|....ftyp(avi[fs]|m[is]f1)",
    re.DOTALL,
)
_HEADER_BYTES = 4096
_STRIP_PIXELS = 1 << 21
_Turn = Image.Transpose
# By EXIF orientation: what makes the picture upright, and the stored edge that is then its top.
_TURNS: dict[object, tuple[Image.Transpose | None, str]] = {
    2: (_Turn.FLIP_LEFT_RIGHT, "top"),
    3: (_Turn.ROTATE_180, "bottom"),
    4: (_Turn.FLIP_TOP_BOTTOM, "bottom"),
    5: (_Turn.TRANSPOSE, "left"),
    6: (_Turn.ROTATE_270, "left"),
    7: (_Turn.TRANSVERSE, "right"),
    8: (_Turn.ROTATE_90, "right"),
}


# A function that is told a picture's number of pixels before any is decoded. It may raise.
Admit = Callable[[int], None]


class _Upright:
    """A file's picture as a viewer shows it: upright, on white, in 8 bits, of mode L or RGB."""

    def __init__(self, data: bytes, admit: Admit | None = None) -> None:
        self._stored, orientation = _load(data, admit)
        self._turn, self._top_edge = _TURNS.get(orientation, (None, "top"))
        size = self._stored.size
        self.width, self.height = size[::-1] if self._top_edge in ("left", "right") else size

    def rows(self, top: int, bottom: int) -> Image.Image:
        if self._top_edge in ("bottom", "right"):
            top, bottom = self.height - bottom, self.height - top
        strip, is_across = self._stored, self._top_edge in ("top", "bottom")
        if bottom - top < self.height:
            across, down = (0, top, self.width, bottom), (top, 0, bottom, self.width)
            strip = strip.crop(across if is_across else down)
        with _explaining_failure():
            strip = strip if self._turn is None else strip.transpose(self._turn)
            return _on_white(_in_eight_bits(strip))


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
        """A file's bytes as the network takes them, [C, H, W]."""
        return self.normalize(self.decode_pixels(data))

    def decode_pixels(self, data: bytes, admit: Admit | None = None) -> NDArray[np.uint8]:
        """A file's bytes, resized and cropped to [C, H, W].

        Pillow resizes the rows and then the columns. Doing the first in strips gives the same
        pixels, and no step needs a second copy of a large picture.
        """
        picture = _Upright(data, admit)
        width, height = self._resized(picture.width, picture.height)
        step = max(_STRIP_PIXELS // picture.width, 1)
        channels, kept_height, kept_width = self.shape
        left, resampling = self._margin(width - kept_width), FILTERS[self.filter]
        for top in range(0, picture.height, step):
            strip = picture.rows(top, min(top + step, picture.height))
            strip = strip.convert("L") if channels == 1 else strip
            if top == 0:
                narrow = Image.new(strip.mode, (kept_width, picture.height))
            # Without the columns that the crop would drop.
            narrow.paste(strip.resize((width, strip.height), resampling), (-left, top))
        top = self._margin(height - kept_height)
        small = narrow.resize((kept_width, height), resampling)
        small = small.crop((0, top, kept_width, top + kept_height))
        small = small.convert("RGB") if channels == 3 and small.mode == "L" else small
        return np.asarray(small).reshape(kept_height, kept_width, channels).transpose(2, 0, 1)

    def normalize(self, pixels: NDArray[np.uint8]) -> NDArray[np.float32]:
        """Pixels [..., C, H, W] as the network takes them."""
        values = pixels.astype(np.float32, order="C")
        values /= 255
        values -= np.array(self.mean, np.float32)[:, None, None]
        values /= np.array(self.std, np.float32)[:, None, None]
        return values

    def as_batch(self, values: NDArray[np.generic]) -> NDArray[np.generic]:
        """Already preprocessed pictures, [N, C, H, W] or [C, H, W], as [N, C, H, W]."""
        if values.ndim > 4 or values.shape[-3:] != self.shape or not values.size:
            expected = ", ".join(map(str, self.shape))
            raise InputError(f"the tensor has shape {list(values.shape)}; expected [N, {expected}]")
        if values.dtype.kind not in "fiu":
            raise InputError(f"the tensor holds {values.dtype}; expected numbers")
        return values.reshape(-1, *self.shape)

    def _resized(self, width: int, height: int) -> tuple[int, int]:
        if not isinstance(self.resize, int):
            return self.resize[1], self.resize[0]
        long = int(self.resize * max(width, height) / min(width, height))
        return (self.resize, long) if width <= height else (long, self.resize)

    def _margin(self, excess: int) -> int:
        return excess // 2 if self.crop_rounding == "down" else round(excess / 2)


def finite_floats(batch: NDArray[np.generic], first: int = 0) -> NDArray[np.float32]:
    """Of pictures [N, C, H, W]. `first` is how many came before these, for the message."""
    with np.errstate(over="ignore"):
        values = batch.astype(np.float32)
    if (bad := np.flatnonzero(~np.isfinite(values).all(axis=(1, 2, 3)))).size:
        raise InputError(f"image {first + bad[0] + 1} holds a value that is not a finite float32")
    return values


def open_picture(data: bytes) -> Image.Image:
    """The picture as a viewer shows it: upright, on white, in 8 bits. Its mode is L or RGB."""
    picture = _Upright(data)
    return picture.rows(0, picture.height)


def is_jpeg_or_png(data: bytes) -> bool:
    return data.startswith((b"\xff\xd8\xff", b"\x89PNG"))


def is_picture(data: bytes) -> bool:
    """By its first bytes, so a damaged picture counts too, and no file can make this costly."""
    if is_jpeg_or_png(data) or _SIGNATURES.match(data) or _HEIC.match(data):
        return True
    try:  # BMP and PPM begin with letters, as a table's header may
        Image.open(io.BytesIO(data[:_HEADER_BYTES]), formats=["BMP", "PPM"])
    except Image.DecompressionBombError:
        return True
    except Exception:  # each of Pillow's decoders fails in its own way
        return False
    return True


def find_pictures(folder: Path) -> tuple[list[Path], list[Path]]:
    """The pictures in a folder and those below it, and the other files. None that is hidden."""
    found = files_below(folder)
    pictures = [path for path in found if path.suffix.lower() in SUFFIXES]
    return pictures, [path for path in found if path.suffix.lower() not in SUFFIXES]


def left_out_note(others: list[Path]) -> list[str]:
    note = f"files that are not pictures are left out: {len(others)}"
    return [f"{note}, such as {example}" for example in others[:1]]


def learn_heic() -> None:
    try:
        import pillow_heif
    except ImportError:
        raise InputError(missing_extra("a HEIC picture", "heic")) from None
    pillow_heif.register_heif_opener(thumbnails=False, depth_images=False, aux_images=False)


def _load(data: bytes, admit: Admit | None) -> tuple[Image.Image, object]:
    """The pixels as they are stored, and their EXIF orientation."""
    picture = _open(data)
    if admit:
        admit(picture.width * picture.height)
    with _explaining_failure():
        picture.load()  # first, since a PNG may have its EXIF at the end
        return picture, picture.getexif().get(ExifTags.Base.Orientation, 1)


def _open(data: bytes) -> Image.Image:
    """Only its header has been read."""
    if not data:
        raise InputError("the image is empty")
    Image.init()
    if _HEIC.match(data) and "HEIF" not in Image.OPEN:
        learn_heic()
    formats = [name for name in FORMATS if name in Image.OPEN]
    with _explaining_failure():
        try:
            picture = Image.open(io.BytesIO(data), formats=formats)
        except UnidentifiedImageError:
            cause = f"the data is not an image in one of {', '.join(formats)}"
            if text := _TEXT.match(data):  # such as a web page that was saved in its place
                cause += f": it is text, which begins {text[1].decode()!r}"
            raise InputError(cause) from None
    _check_size(*picture.size)
    return picture


@contextlib.contextmanager
def _explaining_failure() -> Iterator[None]:
    try:
        yield
    except (InputError, MemoryError):
        raise
    except (Image.DecompressionBombError, Image.DecompressionBombWarning):
        raise InputTooLargeError(
            f"the image has over {Image.MAX_IMAGE_PIXELS:,} pixels; the limit is {MAX_PIXELS:,}"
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
