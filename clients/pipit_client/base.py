"""What the blocking and the asyncio client share."""

from pkgutil import resolve_name
from typing import Generic, TypeVar

from pipit_client.attempts import Attempts
from pipit_client.endpoint import DEFAULT_URL, Endpoint, File

Transport = TypeVar("Transport")


class BaseClient(Generic[Transport]):
    # For REST and for gRPC. By name, so that a caller imports only the one that it uses.
    _transports: tuple[str, str]

    def __init__(
        self,
        url: str = DEFAULT_URL,
        *,
        api_key: str | None = None,
        timeout: float = 600,
        retries: int = 2,
        tls_ca: File | None = None,
        tls_cert: File | None = None,
        tls_key: File | None = None,
    ) -> None:
        self._attempts = Attempts(timeout, retries)
        endpoint = Endpoint(url, api_key, tls_ca, tls_cert, tls_key)
        self._transport: Transport = resolve_name(self._transports[endpoint.uses_grpc])(endpoint)
