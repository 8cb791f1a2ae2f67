"""What a table or a picture can cause."""


class InputError(ValueError):
    """A table or a picture cannot be used. The message names the row, the column or the cause."""


class InputTooLargeError(InputError):
    """The input is over a limit, which the message gives."""
