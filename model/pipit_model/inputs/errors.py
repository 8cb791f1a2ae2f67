"""What can be wrong with a table or a picture, and how a message says so."""

import reprlib
from collections.abc import Sequence
from typing import NamedTuple


class InputError(ValueError):
    """A table or a picture cannot be used. The message names the row, the column or the cause."""


class InputTooLargeError(InputError):
    """The input is over a limit, which the message gives."""


class EncodingError(InputError):
    """A text file is not in the encoding that it was read in."""


class Fault(NamedTuple):
    """Why one item cannot be classified. The other items of its request still can."""

    cause: str  # what is wrong with the column's cell; without a column, what follows `subject`
    column: str | None = None
    line: int | None = None  # set if the file's text is malformed, so that rows cannot be counted
    subject: str = "the row"

    def __str__(self) -> str:
        if self.column is not None:
            return f"column {self.column!r}: {self.cause}"
        where = f" on line {self.line}" if self.line else ""
        return f"{self.subject}{where} {self.cause}".lstrip()

    def error(self, place: str) -> InputError:
        """As the failure of a whole request. `place` names the item, as `row 3` does."""
        if self.column is not None:
            return InputError(f"{place}, {self}")
        return InputError(str(self) if self.line else f"{place} {self.cause}")


def shown(value: object) -> str:
    """The beginning of a value that may be huge."""
    return f"{value[:60]!r:.60}" if isinstance(value, str) else reprlib.repr(value)[:60]


def listed(names: Sequence[str]) -> str:
    more = ", ..." if len(names) > 10 else ""
    return ", ".join(f"{shown(name):.40}" for name in names[:10]) + more
