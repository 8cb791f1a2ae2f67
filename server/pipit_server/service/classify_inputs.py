"""What can be classified, and the options that go with it."""

import base64
import io
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from numpy.typing import NDArray
from PIL import Image
from pydantic import Field

from pipit_model.classifiers.images import FORMATS
from pipit_server.service.errors import InvalidRequest
from pipit_server.service.validation import Strict, Text

MAX_ROWS = 100_000
MAX_IMAGES = 256


class ClassifyOptions(Strict):
    model: Text | None = Field(None, description="Default: the first that can take this input.")
    top_k: int = Field(5, ge=0, description="How many of the likeliest labels to list.")
    logits: bool = Field(False, description="Add the raw outputs, in label order.")
    timeout: float | None = Field(None, gt=0, le=1e7, description="In seconds.")


@dataclass(frozen=True)
class Rows:
    rows: list[Any]  # each a list of cells, or cells by column name


@dataclass(frozen=True)
class Tables:
    files: list[bytes]  # CSV or TSV


@dataclass(frozen=True)
class Images:
    files: Sequence[bytes | str]  # a string is base64, or a data: URL


@dataclass(frozen=True)
class Pixels:
    values: NDArray[Any]  # [N, C, H, W], already preprocessed


Inputs = Rows | Tables | Images | Pixels


def is_image(data: bytes) -> bool:
    """By its first bytes, so a damaged picture counts too."""
    if data.startswith((b"\xff\xd8\xff", b"\x89PNG")):
        return True
    Image.init()
    try:
        Image.open(io.BytesIO(data), formats=[name for name in FORMATS if name in Image.OPEN])
    except Image.DecompressionBombError:
        return True
    except Exception:  # each of Pillow's decoders fails in its own way
        return False
    return True


def image_bytes(file: bytes | str) -> bytes:
    if isinstance(file, bytes):
        return file
    if file.startswith(("http://", "https://")):
        raise InvalidRequest("the server never fetches a URL: send the picture itself")
    text = file.partition(",")[2] if file.startswith("data:") else file
    # The base64 command wraps its lines, and the URL-safe kind has two other letters.
    text = "".join(text.split()).rstrip("=").replace("-", "+").replace("_", "/")
    try:
        return base64.b64decode(text + "=" * (-len(text) % 4), validate=True)
    except ValueError as error:
        raise InvalidRequest(f"it is not valid base64: {error}") from None
