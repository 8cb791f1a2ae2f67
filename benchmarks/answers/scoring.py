"""Counts the right values in a reply."""

import contextlib
import re
from collections.abc import Iterator
from typing import Any

from pydantic_core import from_json

Leaf = tuple[str, str]  # a value, after the key that is nearest above it


def leaves(value: Any, key: str = "") -> Iterator[Leaf]:
    """Case, outer spaces, a plural's s and the type are left out: 87 is as good as "87"."""
    if isinstance(value, dict):
        for name, inner in value.items():
            yield from leaves(inner, name.lower())
    elif isinstance(value, list):
        for inner in value:
            yield from leaves(inner, key)
    else:
        yield key, str(value).strip().lower().removesuffix(".0").removesuffix("s")


def right_values(reply: str, right: Any, *, by_key: bool) -> int:
    """The JSON may stand amid prose, or be cut short. Without `by_key`, any key will do."""
    found = list(leaves(_first_json(reply)))
    if by_key:
        return sum(leaf in found for leaf in leaves(right))
    return sum(any(value == other for _, other in found) for _, value in leaves(right))


def _first_json(reply: str) -> Any:
    if opening := re.search(r"[{\[]", reply):
        with contextlib.suppress(ValueError):
            return from_json(reply[opening.start() :], allow_partial=True)
    return {}
