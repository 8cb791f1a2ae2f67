"""The FastAPI application."""

import reprlib

from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException

from pipit_server.rest import classify, hub, kserve, native, openai, playground, status, tgi
from pipit_server.rest.exchange import error_response, json_response, native_error
from pipit_server.service.errors import InvalidRequest, ServiceError
from pipit_server.service.service import Service


def create_app(service: Service) -> FastAPI:
    app = FastAPI(
        title="Pipit",
        version=service.version,
        summary="A fast, reproducible inference server for small models.",
        redoc_url=None,
        swagger_ui_parameters={"tryItOutEnabled": True, "validatorUrl": None},
        telemetry={"tracing": False, "metrics": False, "logs": False, "auto_configure": False},
    )
    app.state.service = service
    for dialect in (native, classify, openai, tgi, hub, kserve, status, playground):
        app.include_router(dialect.router)

    @app.exception_handler(ServiceError)
    async def refuse(request: Request, error: ServiceError) -> Response:
        return error_response(error)

    @app.exception_handler(HTTPException)
    async def no_such_route(request: Request, error: HTTPException) -> Response:
        asked = f"{request.method} {reprlib.repr(request.scope['path'])}"
        _, content = native_error(
            InvalidRequest(f"{asked}: {error.detail}; /docs lists the routes")
        )
        response = json_response(content, error.status_code)
        response.headers.update(error.headers or {})
        return response

    return app
