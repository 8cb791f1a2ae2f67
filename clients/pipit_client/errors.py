"""One exception for each type of error that the server reports, whatever the transport."""

from typing import ClassVar


class PipitError(Exception):
    """`param` names the field at fault, and `retry_after` is the wait that the server asked for."""

    type: ClassVar[str] = "unknown"

    def __init__(
        self, message: str, param: str | None = None, retry_after: float | None = None
    ) -> None:
        super().__init__(message)
        self.message, self.param, self.retry_after = message, param, retry_after


class InvalidRequest(PipitError, ValueError):
    type = "invalid_request"


class Unauthenticated(PipitError):
    type = "unauthenticated"


class Forbidden(PipitError):
    type = "forbidden"


class ModelNotFound(PipitError):
    type = "model_not_found"


class TooLarge(PipitError):
    type = "too_large"


class Overloaded(PipitError):
    type = "overloaded"


class Internal(PipitError):
    type = "internal"


class Unavailable(PipitError):
    type = "unavailable"


class ConnectionFailed(Unavailable, ConnectionError):
    """The server could not be reached, or went away before it had answered."""


class DeadlineExceeded(PipitError, TimeoutError):
    type = "deadline_exceeded"


_BY_TYPE = {kind.type: kind for kind in PipitError.__subclasses__()}
_BY_TYPE["too_slow"] = DeadlineExceeded  # the request took too long to upload


def error_class(type_name: str) -> type[PipitError]:
    """A type that only a newer server knows gives the base class."""
    return _BY_TYPE.get(type_name, PipitError)
