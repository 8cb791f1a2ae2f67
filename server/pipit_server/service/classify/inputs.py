"""What can be classified, and the options that go with it."""

import base64
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from numpy.typing import NDArray
from pydantic import Field

from pipit_model.classifiers.table_input import NetworkInputs
from pipit_server.errors import InvalidRequest, TooLarge
from pipit_server.validation import Strict, Text, too_long

MAX_ROWS = 100_000
MAX_IMAGES = 256

_BASE64_STEP = 1 << 20
_STANDARD_LETTERS = bytes.maketrans(b"-_", b"+/")


class ClassifyOptions(Strict):
    model: Text | None = Field(None, description="Default: the first that can take this input.")
    top_k: int = Field(5, ge=0, description="How many of the likeliest labels to list.")
    logits: bool = Field(False, description="Add the raw outputs, in label order.")
    truncate: bool | None = Field(
        None, description="Cut a text that is too long. Default: refuse it, unless --truncate."
    )
    timeout: float | None = Field(None, gt=0, le=1e7, description="In seconds.")
    on_error: Literal["fail", "skip"] = Field(
        "fail", description="With skip, a bad item gets an `error`, and the others their results."
    )
    encoding: Text | None = Field(None, description="Of a CSV file. Default: found from its bytes.")


@dataclass(frozen=True)
class Rows:
    rows: Sequence[Any]  # each a list of cells, or cells by column name


@dataclass(frozen=True)
class Tables:
    files: list[bytes]  # CSV, TSV, .xlsx or Parquet
    charsets: Sequence[str | None] = ()  # that the files' content types name
    wants_origins: bool = False


class Origin(NamedTuple):
    """Where in its file a row was found, since titles and empty rows get no result."""

    row: int
    first_cell: str


@dataclass(frozen=True)
class Images:
    files: Sequence[bytes | str]  # a string is base64, or a data: URL


@dataclass(frozen=True)
class Pixels:
    values: NDArray[Any]  # [N, C, H, W], already preprocessed


Inputs = Rows | Tables | Images | Pixels


class InputPart(NamedTuple):
    """Some of a request's items, as a network takes them."""

    inputs: NetworkInputs
    total: int  # of the request's items
    notes: Sequence[str] = ()  # about its files
    origins: Sequence[Origin] = ()  # of these rows, if they are wanted


def check_count(count: int, limit: int, things: str) -> None:
    if count == 0:
        raise InvalidRequest(f"there are no {things} to classify")
    if count > limit:
        raise too_long("the request", count, things, limit, None)


def too_many_rows() -> TooLarge:
    """For a reader that stops counting."""
    return TooLarge(f"the request has more than {MAX_ROWS:,} rows; the limit is {MAX_ROWS:,}")


def image_bytes(file: str) -> bytes:
    if file.startswith(("http://", "https://")):
        raise InvalidRequest("the server never fetches a URL: send the picture itself")
    text = file.partition(",")[2] if file.startswith("data:") else file
    try:
        # The base64 command wraps its lines, and the URL-safe kind has two other letters.
        letters = text.encode("ascii").translate(_STANDARD_LETTERS, b" \t\r\n\f\v").rstrip(b"=")
        steps = (letters[at : at + _BASE64_STEP] for at in range(0, len(letters), _BASE64_STEP))
        return b"".join(base64.b64decode(s + b"=" * (-len(s) % 4), validate=True) for s in steps)
    except ValueError as error:
        raise InvalidRequest(f"it is not valid base64: {error}") from None
