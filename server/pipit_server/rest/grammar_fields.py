"""TGI's `{type, value}`, which its clients send as `grammar` and as `response_format`."""

import json
from typing import Any

from pipit_server.service.errors import InvalidRequest
from pipit_server.service.nesting import check_nesting
from pipit_server.service.schema import MAX_GRAMMAR_CHARACTERS


def grammar_fields(kind: str, value: Any, param: str) -> dict[str, Any]:
    """The native request's fields. A schema may come as JSON text, and wrapped with a name."""
    if kind == "regex":
        return {"regex": value}
    schema = _parse(value, param) if isinstance(value, str) else value
    if not isinstance(schema, dict):
        raise InvalidRequest(f"`{param}.value` must be a schema: an object, or its JSON", param)
    return {"json_schema": schema.get("schema", schema) if kind == "json_schema" else schema}


def _parse(text: str, param: str) -> Any:
    if len(text) > MAX_GRAMMAR_CHARACTERS:
        raise InvalidRequest(
            f"`{param}` has {len(text):,} characters; the limit is {MAX_GRAMMAR_CHARACTERS:,}",
            param,
        )
    check_nesting(text.encode(errors="replace"), f"`{param}`", param)
    try:
        return json.loads(text)
    except ValueError as error:
        raise InvalidRequest(f"`{param}.value` is not JSON: {error}", param) from None
