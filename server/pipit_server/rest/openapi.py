"""Describes, for /docs, the bodies that routes parse themselves."""

from collections.abc import Mapping
from typing import Any

from pydantic import BaseModel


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
        "responses": {
            200: {"content": {"application/json": {"example": reply}}},
            "default": {"description": "An error, whose message gives the cause."},
        },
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
