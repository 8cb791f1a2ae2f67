"""Stands before every route, so that a new one is guarded without having to ask."""

from abc import ABC, abstractmethod
from collections.abc import Iterable

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from pipit_server.addresses import is_loopback
from pipit_server.rest.browsers import PagePolicy
from pipit_server.rest.exchange import error_format_at, error_response
from pipit_server.service.errors import ServiceError
from pipit_server.service.service import Service

_PROBES = {"/health", "/ready", "/v2/health/live", "/v2/health/ready"}
_PAGES = {"/", "/docs", "/openapi.json"}


class _Gate(ABC):
    """Plain ASGI, which leaves streams and disconnects alone."""

    def __init__(self, app: ASGIApp, service: Service) -> None:
        self._app, self._service = app, service

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = Headers(scope=scope)
        refusal = self._refusal(scope, headers)
        if refusal is None or (scope["method"] in ("GET", "HEAD") and self._is_open(scope["path"])):
            await self._app(scope, receive, send)
            return
        try:
            with self._service.calls.track("rest", "access", headers) as call:
                raise refusal
        except ServiceError as error:
            response = error_response(error, error_format_at(scope["path"]))
        response.headers["x-request-id"] = call.request_id
        await response(scope, receive, send)

    @abstractmethod
    def _refusal(self, scope: Scope, headers: Headers) -> ServiceError | None: ...

    def _is_open(self, path: str) -> bool:
        return path in _PROBES


class KeyGate(_Gate):
    def _refusal(self, scope: Scope, headers: Headers) -> ServiceError | None:
        return self._service.access.refusal(headers.get("authorization", ""))

    def _is_open(self, path: str) -> bool:
        if path == "/metrics":
            return self._service.settings.public_metrics
        return super()._is_open(path) or path in _PAGES or path.startswith("/static/")


class BrowserGate(_Gate):
    """For a server that only its loopback address protects."""

    def __init__(self, app: ASGIApp, service: Service, origins: Iterable[str]) -> None:
        super().__init__(app, service)
        self._policy = PagePolicy(origins)

    def _refusal(self, scope: Scope, headers: Headers) -> ServiceError | None:
        refusal = self._policy.refusal(headers, scope["scheme"])
        # Ray's proxy listens where it likes, whatever our `host` says.
        return refusal if refusal and is_loopback(scope["server"][0]) else None
