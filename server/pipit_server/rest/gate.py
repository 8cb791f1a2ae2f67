"""Stands before every route, so that a new one needs a key without having to ask."""

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from pipit_server.rest.exchange import error_response
from pipit_server.service.errors import ServiceError
from pipit_server.service.service import Service

_PROBES = {"/health", "/ready", "/v2/health/live", "/v2/health/ready"}
_PAGES = {"/", "/docs", "/openapi.json"}


class KeyGate:
    """Plain ASGI, which leaves streams and disconnects alone."""

    def __init__(self, app: ASGIApp, service: Service) -> None:
        self._app, self._service = app, service
        self._open = _PROBES | _PAGES | ({"/metrics"} if service.settings.public_metrics else set())

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = Headers(scope=scope)
        refusal = self._service.access.refusal(headers.get("authorization", ""))
        if refusal is None or self._is_open(scope["method"], scope["path"]):
            await self._app(scope, receive, send)
            return
        try:
            with self._service.calls.track("rest", "access", headers) as call:
                raise refusal
        except ServiceError as error:
            response = error_response(error)
        response.headers["x-request-id"] = call.request_id
        await response(scope, receive, send)

    def _is_open(self, method: str, path: str) -> bool:
        return method in ("GET", "HEAD") and (path in self._open or path.startswith("/static/"))
