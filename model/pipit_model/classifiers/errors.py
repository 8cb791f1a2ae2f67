"""What a classifier's input, or an attempt to write a classifier, can cause."""


class InputError(ValueError):
    """A table or a picture cannot be used. The message names the row, the column or the cause."""


class InputTooLargeError(InputError):
    """The input is over a limit, which the message gives."""


class ExportError(Exception):
    """A module cannot be written as a classifier. The message names the layer or the cause."""
