"""The one set of errors. Each transport maps `type` to its own status."""

from typing import ClassVar

_LONGEST_MESSAGE = 1000  # gRPC carries it in a header


class ServiceError(Exception):
    """The message gives the cause, the limit and the value received."""

    type: ClassVar[str]
    retry_seconds: ClassVar[int | None] = None

    def __init__(self, message: str, param: str | None = None) -> None:
        self.message = _printable(message)
        self.param = None if param is None else _printable(param)[:100]
        super().__init__(self.message)


class InvalidRequest(ServiceError):
    type = "invalid_request"


class ContextOverflow(InvalidRequest):
    """Other dialects have their own code and advice for this."""

    def __init__(self, cause: str, param: str, context: int) -> None:
        super().__init__(f"{cause}, or set `truncate`", param)
        self.without_truncate, self.context = InvalidRequest(cause, param), context


class Unauthenticated(ServiceError):
    type = "unauthenticated"


class Forbidden(ServiceError):
    type = "forbidden"


class TooSlow(ServiceError):
    type = "too_slow"


class ModelNotFound(ServiceError):
    type = "model_not_found"


class TooLarge(ServiceError):
    type = "too_large"


class Overloaded(ServiceError):
    type = "overloaded"
    retry_seconds = 1


class Internal(ServiceError):
    type = "internal"


class Unavailable(ServiceError):
    type = "unavailable"
    retry_seconds = 1


class DeadlineExceeded(ServiceError):
    type = "deadline_exceeded"


def _printable(text: str) -> str:
    """A message may quote a lone surrogate, which no transport could encode."""
    return text[:_LONGEST_MESSAGE].encode(errors="backslashreplace").decode()
