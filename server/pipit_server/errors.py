"""The errors of every transport, each with its HTTP status and gRPC code."""

from typing import ClassVar

_LONGEST_MESSAGE = 1000  # characters, since gRPC carries it in a header


class ServiceError(Exception):
    """The message gives the cause, the limit and the value received."""

    type: ClassVar[str]
    http_status: ClassVar[int]
    grpc_code: ClassVar[str]
    retry_seconds: ClassVar[int | None] = None

    def __init__(self, message: str, param: str | None = None, **details: int | str) -> None:
        """`details` let a program explain the error in its own terms, and not parse the message."""
        self.message, self.details = _printable(message), details
        self.param = None if param is None else _printable(param)[:100]
        super().__init__(self.message)


class InvalidRequest(ServiceError):
    type, http_status, grpc_code = "invalid_request", 400, "INVALID_ARGUMENT"


class EmptyField(InvalidRequest):
    """An empty text or list, to which TEI's dialect gives another status."""


class ContextOverflow(InvalidRequest):
    """A prompt beyond the context. Dialects reword `cause`, since agents look for set phrases."""

    def __init__(
        self, cause: str, param: str, context: int, advice: str = ", or set `truncate`", **item: str
    ) -> None:
        super().__init__(cause + advice, param, context_length=context, **item)
        self.cause, self.context = cause, context


class Unauthenticated(ServiceError):
    type, http_status, grpc_code = "unauthenticated", 401, "UNAUTHENTICATED"


class Forbidden(ServiceError):
    type, http_status, grpc_code = "forbidden", 403, "PERMISSION_DENIED"


class TooSlow(ServiceError):
    type, http_status, grpc_code = "too_slow", 408, "DEADLINE_EXCEEDED"


class ModelNotFound(ServiceError):
    type, http_status, grpc_code = "model_not_found", 404, "NOT_FOUND"


class TooLarge(ServiceError):
    type, http_status, grpc_code = "too_large", 413, "INVALID_ARGUMENT"  # a retry cannot help


class Overloaded(ServiceError):
    type, http_status, grpc_code = "overloaded", 429, "RESOURCE_EXHAUSTED"
    retry_seconds = 1


class Internal(ServiceError):
    type, http_status, grpc_code = "internal", 500, "INTERNAL"


class Unavailable(ServiceError):
    type, http_status, grpc_code = "unavailable", 503, "UNAVAILABLE"
    retry_seconds = 1


class DeadlineExceeded(ServiceError):
    type, http_status, grpc_code = "deadline_exceeded", 504, "DEADLINE_EXCEEDED"


def _printable(text: str) -> str:
    """A message may quote a lone surrogate, which no transport could encode."""
    return text[:_LONGEST_MESSAGE].encode(errors="backslashreplace").decode()
