"""Rewrites a JSON schema in the few keywords that llguidance holds exactly.

reading    the schema's text, to a graph of `Schema`s
cases      several `Schema`s, to the separate ways in which one value can fit them all
writing    each `Case`, to plain JSON schema
scalars    what llguidance is told about strings and numbers
patterns   look-aheads and opposites, as regular expressions that it takes
"""

import contextlib
import sys
from typing import Any

from pipit_server.engine.grammars.schemas.reading import SchemaError, read
from pipit_server.engine.grammars.schemas.scalars import fault_of
from pipit_server.engine.grammars.schemas.writing import Writer

__all__ = ["SchemaError", "enforceable"]

_DEEPEST_CALLS = 5000  # a large API's definitions refer to each other in long chains


def enforceable(source: Any, *, strict: bool) -> dict[str, Any]:
    """If `strict`, whatever fits the result fits `source` too, or else this raises.

    Otherwise `source` is that of a tool's arguments, and rules that no grammar holds are left out.
    """
    sys.setrecursionlimit(max(sys.getrecursionlimit(), _DEEPEST_CALLS))
    try:
        schema = read(source, strict=strict)
        if strict:
            return _checked(Writer(strict=True).document(schema))
    except RecursionError:
        raise SchemaError("it is nested too deeply, counting its references") from None
    for is_shallow in (False, True):
        with contextlib.suppress(SchemaError, RecursionError):
            return _checked(Writer(strict=False, is_shallow=is_shallow).document(schema))
    return {"type": "object"}


def _checked(written: dict[str, Any]) -> dict[str, Any]:
    if fault := fault_of(written).partition("\n")[0]:
        cause = "it is too large" if fault.startswith("panic") else fault
        raise SchemaError(f"no grammar can hold it: {cause}")
    return written
