"""What a table or a picture can cause."""


class InputError(ValueError):
    """A table or a picture cannot be used. The message names the row, the column or the cause."""


class InputTooLargeError(InputError):
    """The input is over a limit, which the message gives."""


def located(place: str, cause: str) -> str:
    """A row's fault, which is about "the row" or about one of its columns, with the row's place."""
    if cause.startswith("the row on line"):
        return cause
    if cause.startswith("the row "):
        return place + cause.removeprefix("the row")
    return f"{place}, {cause}"
