"""Python clients of a Pipit server, over REST or gRPC. The names in `__all__` are the API."""

from pipit_client.async_client import AsyncClient
from pipit_client.client import Client
from pipit_client.errors import (
    ConnectionFailed,
    DeadlineExceeded,
    Forbidden,
    Internal,
    InvalidRequest,
    ModelNotFound,
    Overloaded,
    PipitError,
    TooLarge,
    Unauthenticated,
    Unavailable,
)
from pipit_client.options import GenerateOptions, Message
from pipit_client.results import (
    Classification,
    Completion,
    Delta,
    Model,
    Piece,
    ScoredLabel,
    ScoredToken,
    Timing,
    Tokenized,
    TokenLogprobs,
    Usage,
)
from pipit_client.streams import AsyncStream, Stream

__all__ = [
    "AsyncClient",
    "AsyncStream",
    "Classification",
    "Client",
    "Completion",
    "ConnectionFailed",
    "DeadlineExceeded",
    "Delta",
    "Forbidden",
    "GenerateOptions",
    "Internal",
    "InvalidRequest",
    "Message",
    "Model",
    "ModelNotFound",
    "Overloaded",
    "Piece",
    "PipitError",
    "ScoredLabel",
    "ScoredToken",
    "Stream",
    "Timing",
    "TokenLogprobs",
    "Tokenized",
    "TooLarge",
    "Unauthenticated",
    "Unavailable",
    "Usage",
]
