"""The FastAPI application."""

import reprlib

from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp

from pipit_server.errors import InvalidRequest
from pipit_server.rest.browsers import PagePolicy
from pipit_server.rest.dialects import DIALECTS, error_format_at
from pipit_server.rest.guards import browser_guard, key_guard
from pipit_server.rest.openapi import docs_page
from pipit_server.rest.playground import add_playground
from pipit_server.rest.responses import json_response
from pipit_server.rest.routing import Endpoint, Route, by_exact_path
from pipit_server.service.service import Service


def create_app(service: Service) -> FastAPI:
    app = FastAPI(
        title="Pipit",
        version=service.version,
        summary="A fast, reproducible inference server for small models.",
        docs_url=None,
        redoc_url=None,
        telemetry={"tracing": False, "metrics": False, "logs": False, "auto_configure": False},
    )
    by_address: dict[str, list[Route]] = {}
    for route in (route for dialect in DIALECTS for route in dialect.routes):
        by_address.setdefault(route.address, []).append(route)
    app.router.routes[:0] = endpoints = [Endpoint(service, own) for own in by_address.values()]
    app.add_route("/docs", docs_page, include_in_schema=False)
    app.exception_handler(HTTPException)(_no_such_route)
    add_playground(app)
    if service.access.needs_key or service.access.has_admin:
        _document_keys(app)
    app.middleware_stack = _behind_guards(
        by_exact_path(app.build_middleware_stack(), endpoints), service
    )
    return app


def _behind_guards(app: ASGIApp, service: Service) -> ASGIApp:
    if service.access.needs_key:
        app = key_guard(app, service)
    if origins := [origin.rstrip("/") for origin in service.settings.cors_origin]:
        # Outside that guard, because a browser's preflight carries no key.
        app = CORSMiddleware(
            app,
            allow_origins=origins,
            allow_methods=["*"],
            allow_headers=["*"],
            expose_headers=["retry-after", "x-request-id", "x-compute-tokens", "x-truncated-texts"],
        )
    if not service.access.needs_key and "*" not in origins:
        app = browser_guard(app, service, PagePolicy(origins, service.settings.host))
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
