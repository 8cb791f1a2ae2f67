"""The /docs page, and its descriptions of the bodies that routes parse themselves."""

import re
from collections.abc import Mapping
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.openapi.docs import get_swagger_ui_html
from fastapi.routing import APIRoute
from pydantic import BaseModel

CHAT = [{"role": "user", "content": "Hi!"}]
# A row for the `digits` model.
A_ONE = [0, 0, 0, 12, 14, 2, 0, 0] + [0, 0, 4, 16, 16, 2, 0, 0] + [0, 0, 0, 14, 16, 2, 0, 0] * 6


class DocumentedApp(FastAPI):
    """Writes out its bodies' schemas only when they are asked for, so that a start need not."""

    def openapi(self) -> dict[str, Any]:
        for route in () if self.openapi_schema else self.routes:
            if isinstance(route, APIRoute):
                route.openapi_extra = _inline(route.openapi_extra, {})
        return super().openapi()


async def docs_page(request: Request) -> Response:
    """Replaces FastAPI's page, which would load its scripts from other hosts."""
    return get_swagger_ui_html(
        openapi_url="openapi.json",
        title="Pipit API",
        swagger_js_url="static/swagger/swagger-ui-bundle.js",
        swagger_css_url="static/swagger/swagger-ui.css",
        swagger_favicon_url="static/pipit.svg",
        swagger_ui_parameters={"tryItOutEnabled": True, "validatorUrl": None},
    )


def operation(path: str, docs: dict[str, Any]) -> dict[str, Any]:
    """What FastAPI cannot find in a route's signature."""
    names = re.findall(r"{(\w+)", path)
    in_path = [parameter(name, "path") for name in names] + docs.get("parameters", [])
    responses = {"default": {"description": "An error, whose message gives the cause."}}
    described = {"responses": responses | docs.get("responses", {})}
    return docs | described | ({"parameters": in_path} if in_path else {})


def parameter(name: str, place: str) -> dict[str, Any]:
    return {"name": name, "in": place, "required": place == "path", "schema": {"type": "string"}}


def documented(
    examples: Mapping[str, Any], model: type[BaseModel] | None = None, *, reply: Any = None
) -> dict[str, Any]:
    """What /docs shows for a route: example bodies by title, their schema, and a reply."""
    by_title = {title: {"summary": title, "value": value} for title, value in examples.items()}
    body = {"schema": model or {"type": "object"}, "examples": by_title}
    shown = {"200": {"content": {"application/json": {"example": reply}}}} if reply else {}
    return {
        "requestBody": {"required": True, "content": {"application/json": body}},
        "responses": shown,
    }


def example(**body: Any) -> dict[str, Any]:
    """A body to try, for a route whose fields and reply another server's reference describes."""
    return documented({"Example": body})


def _inline(schema: Any, definitions: dict[str, Any]) -> Any:
    """Writes out models and references, which would be looked up from the document's root."""
    if isinstance(schema, type) and issubclass(schema, BaseModel):
        schema = schema.model_json_schema()
        definitions = schema.pop("$defs", {})
    if isinstance(schema, list):
        return [_inline(item, definitions) for item in schema]
    if not isinstance(schema, dict):
        return schema
    if "$ref" in schema:
        return _inline(definitions[schema["$ref"].rpartition("/")[2]], definitions)
    return {key: _inline(value, definitions) for key, value in schema.items()}
