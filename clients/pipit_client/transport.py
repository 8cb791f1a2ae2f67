"""What a client needs of REST or gRPC. Requests and replies have the native API's fields."""

from collections.abc import AsyncGenerator, Generator
from typing import Literal, Protocol

from pipit_client.attempts import Attempts
from pipit_client.results import Fields

Operation = Literal["generate", "tokenize", "detokenize", "classify", "models", "load", "unload"]


class Transport(Protocol):
    def call(self, operation: Operation, fields: Fields, attempts: Attempts) -> Fields: ...
    def stream(self, fields: Fields, attempts: Attempts) -> Generator[Fields, None, None]: ...
    def close(self) -> None: ...


class AsyncTransport(Protocol):
    async def call(self, operation: Operation, fields: Fields, attempts: Attempts) -> Fields: ...
    def stream(self, fields: Fields, attempts: Attempts) -> AsyncGenerator[Fields, None]: ...
    async def close(self) -> None: ...
