"""Whole responses, and how errors become them."""

from collections.abc import Callable
from typing import Any

from fastapi import Response

from pipit_server.errors import ServiceError
from pipit_server.piecewise.json_text import encode_json

ErrorFormat = Callable[[ServiceError], tuple[int, Any]]  # gives the status and the JSON


def native_error(error: ServiceError) -> tuple[int, Any]:
    fields = {"message": error.message, "type": error.type, "param": error.param}
    return error.http_status, {"error": fields | error.details}


def json_response(content: Any, status: int = 200) -> Response:
    return Response(encode_json(content), status, media_type="application/json")


def error_response(error: ServiceError, error_format: ErrorFormat = native_error) -> Response:
    status, content = error_format(error)
    response = json_response(content, status)
    if error.retry_seconds:
        response.headers["retry-after"] = str(error.retry_seconds)
    if status == 401:
        response.headers["www-authenticate"] = "Bearer"
    return response
