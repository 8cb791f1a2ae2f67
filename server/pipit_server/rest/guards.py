"""Checks keys and web pages' origins in front of all routes, so that no new route can forget to."""

import re
from collections.abc import Awaitable, Callable, Mapping

from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Receive, Scope, Send

from pipit_server.errors import ServiceError
from pipit_server.rest.browsers import PagePolicy
from pipit_server.rest.dialects import error_format_at
from pipit_server.rest.http_call import headers_of
from pipit_server.rest.responses import error_response
from pipit_server.service.admission.call import Call
from pipit_server.service.service import Service

_PROBES = r"/health|/ready|/v2/health/(live|ready)"
_PAGES = r"/|/docs|/openapi\.json|/static/.*"


def behind_guards(app: ASGIApp, service: Service) -> ASGIApp:
    settings, access = service.settings, service.access
    if access.needs_key:
        public = f"{_PROBES}|{_PAGES}" + ("|/metrics" if settings.public_metrics else "")
        app = _guarded(app, service, public, lambda headers, _: access.refusal(headers))
    if origins := [origin.rstrip("/") for origin in settings.cors_origin]:
        # Outside the key's guard, because a browser's preflight carries no key.
        exposed = ["retry-after", "x-request-id", "x-pipit-model"]
        exposed += ["x-compute-tokens", "x-truncated-texts"]
        app = CORSMiddleware(app, origins, ["*"], ["*"], expose_headers=exposed)
    if not access.needs_key and "*" not in origins:
        app = _guarded(app, service, _PROBES, PagePolicy(origins, settings.host).refusal)
    return app


def _guarded(
    app: ASGIApp,
    service: Service,
    public_paths: str,
    refusal: Callable[[Mapping[str, str], str], ServiceError | None],
) -> ASGIApp:
    """`refusal` is given the headers and the scheme, unless a public path is only being read."""
    is_public = re.compile(public_paths).fullmatch

    def guarded(scope: Scope, receive: Receive, send: Send) -> Awaitable[None]:
        is_open = scope.get("method") in ("GET", "HEAD") and is_public(scope["path"])
        if is_open or not (error := refusal(headers := headers_of(scope), scope["scheme"])):
            return app(scope, receive, send)
        service.tracker.count_refusal(call := Call("rest", "", headers), error)
        response = error_response(error, error_format_at(scope["path"]))
        response.headers["x-request-id"] = call.request_id
        return response(scope, receive, send)

    return guarded
