"""What the dialects of other servers have in common."""

import json
import reprlib
from collections.abc import Mapping
from typing import Any, ClassVar

from pydantic import ConfigDict, model_validator

from pipit_server.errors import InvalidRequest
from pipit_server.piecewise.nesting import check_nesting
from pipit_server.service.generate.schema import MAX_GRAMMAR_CHARACTERS
from pipit_server.validation import Strict


class ForeignBody(Strict):
    """Unknown fields are ignored, but not those that would change the result."""

    model_config = ConfigDict(extra="ignore")
    # Fields that Pipit does not implement, each with the values that change nothing.
    unsupported: ClassVar[Mapping[str, tuple[Any, ...]]] = {}

    @model_validator(mode="before")
    @classmethod
    def _refuse_unsupported(cls, data: Any) -> Any:
        for name, harmless in cls.unsupported.items() if isinstance(data, dict) else ():
            if data.get(name) is not None and data[name] not in harmless:
                raise _UnsupportedError(name, data[name])
        return data


class _UnsupportedError(ValueError):
    def __init__(self, key: str, value: Any) -> None:
        self.key = key
        super().__init__(f"Pipit does not implement `{key}`, which is {reprlib.repr(value)}")


def pick(body: Mapping[str, Any], *names: str) -> dict[str, Any]:
    """The fields that mean the same in the native API, which then validates them."""
    return {name: body[name] for name in names if name in body}


def grammar_fields(kind: str, value: Any, param: str) -> dict[str, Any]:
    """From TGI's `{type, value}`. A schema may come as JSON text, and wrapped with a name."""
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
