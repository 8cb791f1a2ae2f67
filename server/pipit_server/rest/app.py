"""The FastAPI application."""

import reprlib
from typing import Any

from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Receive, Scope, Send

from pipit_server.errors import InvalidRequest
from pipit_server.rest.dialects import ROUTES, error_format_at
from pipit_server.rest.guards import behind_guards
from pipit_server.rest.openapi import DocumentedApp, docs_page
from pipit_server.rest.playground import add_playground
from pipit_server.rest.responses import json_response
from pipit_server.rest.routing import RoutesAtAddress, by_exact_path, with_model_prefix
from pipit_server.service.service import Service


class _App(DocumentedApp):
    middleware_stack: ASGIApp

    def __call__(self, scope: Scope, receive: Receive, send: Send) -> Any:
        """FastAPI's own adds two coroutines, through which each event of a stream would pass."""
        scope["app"] = self
        return self.middleware_stack(scope, receive, send)


def create_app(service: Service) -> FastAPI:
    app = _App(
        title="Pipit",
        version=service.version,
        summary="A fast, reproducible inference server for small models.",
        servers=[{"url": "."}],  # beside the document, so that /docs works under a path prefix
        docs_url=None,
        redoc_url=None,
        telemetry={"tracing": False, "metrics": False, "logs": False, "auto_configure": False},
    )
    addresses = [RoutesAtAddress(service, routes) for routes in ROUTES.values()]
    app.router.routes[:0] = addresses
    app.add_route("/docs", docs_page, include_in_schema=False)
    app.exception_handler(HTTPException)(_no_such_route)
    add_playground(app)
    if service.access.needs_key or service.access.has_admin:
        _document_keys(app)
    routed = by_exact_path(app.build_middleware_stack(), addresses)
    app.middleware_stack = with_model_prefix(behind_guards(routed, service), ROUTES)
    return app


async def _no_such_route(request: Request, error: HTTPException) -> Response:
    asked = f"{request.method} {reprlib.repr(request.scope['path'])}"
    _, content = error_format_at(request.scope["path"])(
        InvalidRequest(f"{asked}: {error.detail}; /docs lists the routes")
    )
    response = json_response(content, error.status_code)
    response.headers.update(error.headers or {})
    return response


def _document_keys(app: FastAPI) -> None:
    """Gives /docs its Authorize button."""
    document = app.openapi()  # FastAPI keeps this very object
    schemes = {"key": {"type": "http", "scheme": "bearer"}}
    document.setdefault("components", {})["securitySchemes"] = schemes
    document["security"] = [{"key": []}]
