"""The FastAPI application."""

import reprlib

from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware

from pipit_server.addresses import is_loopback
from pipit_server.rest import admin, classify, hub, kserve, native, openai, playground, status, tgi
from pipit_server.rest.exchange import error_format_at, error_response, json_response
from pipit_server.rest.gate import BrowserGate, KeyGate
from pipit_server.rest.openapi import docs_page
from pipit_server.rest.shortcut import Shortcut
from pipit_server.service.errors import InvalidRequest, ServiceError
from pipit_server.service.service import Service


def create_app(service: Service) -> FastAPI:
    app = FastAPI(
        title="Pipit",
        version=service.version,
        summary="A fast, reproducible inference server for small models.",
        docs_url=None,
        redoc_url=None,
        # Without this, FastAPI lists its stock 422, which no route sends.
        responses={"default": {"description": "An error, whose message gives the cause."}},
        telemetry={"tracing": False, "metrics": False, "logs": False, "auto_configure": False},
    )
    app.state.service = service
    app.add_route("/docs", docs_page, include_in_schema=False)
    for dialect in (native, classify, openai, tgi, hub, kserve, admin, status, playground):
        app.include_router(dialect.router)
    # The first middleware is the innermost, so the gate and CORS still come before this.
    app.add_middleware(Shortcut, routers=[native.router, classify.router, openai.router])
    if service.access.needs_key or service.access.has_admin:
        _document_keys(app)
    if service.access.needs_key:
        app.add_middleware(KeyGate, service=service)
    if origins := [origin.rstrip("/") for origin in service.settings.cors_origin]:
        # Outside the gate, because a browser's preflight carries no key.
        app.add_middleware(
            CORSMiddleware,
            allow_origins=origins,
            allow_methods=["*"],
            allow_headers=["*"],
            expose_headers=["retry-after", "x-request-id"],
        )
    if is_loopback(service.settings.host) and not service.access.needs_key and "*" not in origins:
        app.add_middleware(BrowserGate, service=service, origins=origins)

    @app.exception_handler(ServiceError)
    async def refuse(request: Request, error: ServiceError) -> Response:
        return error_response(error)

    @app.exception_handler(HTTPException)
    async def no_such_route(request: Request, error: HTTPException) -> Response:
        asked = f"{request.method} {reprlib.repr(request.scope['path'])}"
        _, content = error_format_at(request.scope["path"])(
            InvalidRequest(f"{asked}: {error.detail}; /docs lists the routes")
        )
        response = json_response(content, error.status_code)
        response.headers.update(error.headers or {})
        return response

    return app


def _document_keys(app: FastAPI) -> None:
    """Gives /docs its Authorize button."""
    document = app.openapi()  # FastAPI keeps this very object
    schemes = {"key": {"type": "http", "scheme": "bearer"}}
    document.setdefault("components", {})["securitySchemes"] = schemes
    document["security"] = [{"key": []}]
