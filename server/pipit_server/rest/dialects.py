"""What the dialects of other servers have in common."""

import re
import reprlib
from collections.abc import Mapping
from typing import Any, ClassVar

from pydantic import ConfigDict, model_validator

from pipit_server.service.errors import ServiceError
from pipit_server.service.validation import Strict


class Dialect(Strict):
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


def reworded(error: ServiceError, names: Mapping[str, str]) -> tuple[str, str | None]:
    """The message and the param, with native field names changed to the dialect's."""

    def rename(match: re.Match[str]) -> str:
        return names.get(match[0], match[0])

    # Either may go on with an index, as in `prompts[1]`.
    message = re.sub(r"(?<=`)\w+(?=[`\[])", rename, error.message)
    return message, error.param and re.sub(r"^\w+", rename, error.param)
