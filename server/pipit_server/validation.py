"""Strict parsing of requests, with errors that name the field, the rule and the value."""

import difflib
import reprlib
from collections.abc import Mapping
from functools import cache
from typing import Annotated, Any, ClassVar, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    ConfigDict,
    Discriminator,
    Field,
    ValidationError,
    model_validator,
)
from pydantic.fields import FieldInfo
from pydantic_core import ErrorDetails

from pipit_server.errors import EmptyField, InvalidRequest, ServiceError, TooLarge

MAX_TEXT_CHARACTERS = 2_000_000
MAX_TEXTS = 10_000  # in one request to an encoder
_NEEDS_CARE = {type(None), dict}  # a null is dropped, and an object's length is checked


def _encodable(text: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise ValueError(f"has a lone surrogate at character {error.start}") from None
    return text


Text = Annotated[str, Field(max_length=MAX_TEXT_CHARACTERS), AfterValidator(_encodable)]


def or_empty(kind: type[list[Any] | dict[Any, Any]], **rules: Any) -> Any:
    """A field that is empty by default. Given `[]`, pydantic deep-copies it for each request."""
    return Field(default_factory=kind, json_schema_extra={"default": kind()}, **rules)


def by_json_type(expected: str) -> Discriminator:
    """Picks a union's branch by JSON type, so that an error speaks only of the one meant."""
    return Discriminator(
        lambda value: f"<{type(value).__name__}>",
        custom_error_type="kind",
        custom_error_message=f"must be {expected}",
    )


class Strict(BaseModel):
    """No coercion, no NaN and no unknown field. A null stands for the default."""

    # Each is built when it is first used, since building them all would hold up the start.
    model_config = ConfigDict(
        strict=True, extra="forbid", allow_inf_nan=False, frozen=True, defer_build=True
    )
    synonyms: ClassVar[Mapping[str, str]] = {}  # other names for fields
    internal: ClassVar[tuple[str, ...]] = ()  # fields that no body may set

    @model_validator(mode="before")
    @classmethod
    def _normalise(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        if _settable(cls).issuperset(data) and _NEEDS_CARE.isdisjoint(map(type, data.values())):
            return data
        known = cls.__pydantic_fields__
        fields: dict[str, Any] = {}
        for key, value in data.items():
            name = cls.synonyms.get(key, key)
            if name in cls.internal or (
                name not in known and cls.model_config["extra"] == "forbid"
            ):
                public = [field for field in (*known, *cls.synonyms) if field not in cls.internal]
                raise _UnknownFieldError(str(key), public)
            if value is None:
                continue
            if isinstance(value, dict) and name in known:
                _check_length(name, value, known[name])
            if name in fields and fields[name] != value:
                raise ValueError(f"`{name}` is given under two names, with different values")
            fields[name] = value
        return fields

    @classmethod
    def parse(cls, data: Any, names: Mapping[str, str] | None = None) -> Self:
        """`names` has the caller's own names for fields, if it speaks another dialect."""
        try:
            return cls.model_validate(data, context=names)
        except ValidationError as error:
            raise _explain(error.errors(include_url=False)[0], names or {}) from None


@cache
def _settable(model: type[Strict]) -> set[str]:
    return model.model_fields.keys() - model.internal - model.synonyms.keys()


def too_long(subject: str, length: int, unit: str, limit: int, param: str | None) -> TooLarge:
    return TooLarge(f"{subject} has {length:,} {unit}; the limit is {limit:,}", param)


def _check_length(name: str, value: dict[Any, Any], field: FieldInfo) -> None:
    """pydantic would first go through the entries, and build an error for each."""
    for rule in field.metadata:
        if len(value) > getattr(rule, "max_length", len(value)):
            raise too_long(f"`{name}`", len(value), "items", rule.max_length, name)


class _UnknownFieldError(ValueError):
    def __init__(self, key: str, known: list[str]) -> None:
        self.key = key[:60]
        nearest = difflib.get_close_matches(self.key, known, n=1, cutoff=0.5)
        hint = f"did you mean `{nearest[0]}`?" if nearest else f"the fields are {', '.join(known)}"
        super().__init__(f"unknown field `{self.key.encode(errors='replace').decode()}`; {hint}")


def _explain(error: ErrorDetails, names: Mapping[str, str]) -> ServiceError:
    # A union's branches are tagged "<like this>", which is not part of the caller's path.
    path = [part for part in error["loc"] if not str(part).startswith(("<", "["))]
    path[:1] = [names.get(str(field), field) for field in path[:1]]
    where = "".join(f"[{p}]" if isinstance(p, int) else f".{p}" for p in path).lstrip(".")
    param, kind, value = (str(path[0]) if path else None), error["type"], error["input"]
    context = error.get("ctx", {})
    subject = f"`{where}`" if where else "the request"
    if kind == "value_error":
        cause = context["error"]
        param = param or getattr(cause, "key", None)
        return InvalidRequest(f"{subject}: {cause}" if where else str(cause), param)
    if kind in ("too_long", "string_too_long"):
        unit = "characters" if isinstance(value, str) else "items"
        return too_long(subject, len(value), unit, context["max_length"], param)
    if kind == "missing":
        return InvalidRequest(f"{subject} is required", param)
    if kind in ("too_short", "string_too_short"):
        return EmptyField(f"{subject} must not be empty", param)
    if kind == "string_unicode":
        return InvalidRequest(f"{subject} has a lone surrogate, which is not text", param)
    rule = "must be an object" if kind == "model_type" else error["msg"]
    rule = rule.replace("Input should", "must").replace("String should", "must")
    return InvalidRequest(f"{subject} {rule}, but is {reprlib.repr(value)}", param)
