"""The /docs page, and its descriptions of the bodies that routes parse themselves."""

from collections.abc import Mapping
from typing import Any

from fastapi import Request, Response
from fastapi.openapi.docs import get_swagger_ui_html
from pydantic import BaseModel

# A row for the `digits` model.
A_ONE = [0, 0, 0, 12, 14, 2, 0, 0] + [0, 0, 4, 16, 16, 2, 0, 0] + [0, 0, 0, 14, 16, 2, 0, 0] * 6


async def docs_page(request: Request) -> Response:
    """Not FastAPI's own, whose icon would come from yet another host."""
    return get_swagger_ui_html(
        openapi_url="openapi.json",
        title="Pipit API",
        swagger_favicon_url="static/pipit.svg",
        swagger_ui_parameters={"tryItOutEnabled": True, "validatorUrl": None},
    )


def documented(
    examples: Mapping[str, Any], model: type[BaseModel] | None = None, *, reply: Any
) -> dict[str, Any]:
    """Arguments for a route's decorator. `examples` are bodies by their titles."""
    schema: dict[str, Any] = model.model_json_schema() if model else {"type": "object"}
    body = {
        "schema": _inline(schema, schema.pop("$defs", {})),
        "examples": {
            title: {"summary": title, "value": value} for title, value in examples.items()
        },
    }
    return {
        "openapi_extra": {"requestBody": {"required": True, "content": {"application/json": body}}},
        "responses": {200: {"content": {"application/json": {"example": reply}}}},
    }


def _inline(schema: Any, definitions: dict[str, Any]) -> Any:
    """A reference to $defs would be looked up from the root of the whole document."""
    if isinstance(schema, list):
        return [_inline(item, definitions) for item in schema]
    if not isinstance(schema, dict):
        return schema
    if "$ref" in schema:
        return _inline(definitions[schema["$ref"].rpartition("/")[2]], definitions)
    return {key: _inline(value, definitions) for key, value in schema.items()}
