"""Stand before every route, so that a new one is guarded without having to ask."""

from collections.abc import Awaitable, Callable, Mapping

from starlette.types import ASGIApp, Receive, Scope, Send

from pipit_server.errors import ServiceError
from pipit_server.rest.browsers import PagePolicy
from pipit_server.rest.dialects import error_format_at
from pipit_server.rest.http_call import headers_of
from pipit_server.rest.responses import error_response
from pipit_server.service.admission.call import Call
from pipit_server.service.service import Service

Headers = Mapping[str, str]

_PROBES = {"/health", "/ready", "/v2/health/live", "/v2/health/ready"}
_PAGES = {"/", "/docs", "/openapi.json"}


def key_guard(app: ASGIApp, service: Service) -> ASGIApp:
    open_paths = _PROBES | _PAGES | ({"/metrics"} if service.settings.public_metrics else set())

    def refusal(scope: Scope, headers: Headers) -> ServiceError | None:
        if _only_reads(scope) and (
            scope["path"] in open_paths or scope["path"].startswith("/static/")
        ):
            return None
        return service.access.refusal(headers)

    return _guarded(app, service, refusal)


def browser_guard(app: ASGIApp, service: Service, policy: PagePolicy) -> ASGIApp:
    """For a server without a key, which a page could otherwise use from inside its network."""

    def refusal(scope: Scope, headers: Headers) -> ServiceError | None:
        if _only_reads(scope) and scope["path"] in _PROBES:
            return None
        return policy.refusal(headers, scope["scheme"])

    return _guarded(app, service, refusal)


def _only_reads(scope: Scope) -> bool:
    return scope.get("method") in ("GET", "HEAD")


def _guarded(
    app: ASGIApp, service: Service, refusal: Callable[[Scope, Headers], ServiceError | None]
) -> ASGIApp:
    """Plain ASGI, which leaves streams and disconnects alone."""

    def guarded(scope: Scope, receive: Receive, send: Send) -> Awaitable[None]:
        if (error := refusal(scope, headers := headers_of(scope))) is None:
            return app(scope, receive, send)
        service.tracker.count_refusal(call := Call("rest", "", headers), error)
        response = error_response(error, error_format_at(scope["path"]))
        response.headers["x-request-id"] = call.request_id
        return response(scope, receive, send)

    return guarded
