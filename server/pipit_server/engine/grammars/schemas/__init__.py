"""Rewrites a JSON schema as the few plain forms that a grammar holds exactly.

reading    the schema's text, to a graph of `Schema`s
cases      several `Schema`s, to the separate ways in which one value can fit them all
writing    each `Case`, to `forms`
scalars    the forms of strings and numbers
patterns   anchors and look-aheads, as regular expressions that llguidance takes
"""

import contextlib
import sys
from typing import Any

from pipit_server.engine.grammars.schemas.forms import Value
from pipit_server.engine.grammars.schemas.reading import Schema, SchemaError, read
from pipit_server.engine.grammars.schemas.writing import Writer

__all__ = ["SchemaError", "enforceable"]

_DEEPEST_CALLS = 5000  # a large API's definitions refer to each other in long chains


def enforceable(source: Any, *, strict: bool) -> Value:
    """If `strict`, whatever fits the result fits `source` too, or else this raises.

    Otherwise `source` is that of a tool's arguments, and rules that no grammar holds are left out.
    """
    sys.setrecursionlimit(max(sys.getrecursionlimit(), _DEEPEST_CALLS))
    try:
        schema = read(source, strict=strict)
        if strict:
            return Writer(strict=True).document(schema)
    except RecursionError:
        raise SchemaError("it is nested too deeply, counting its references") from None
    for is_shallow in (False, True):
        with contextlib.suppress(SchemaError, RecursionError):
            return Writer(strict=False, is_shallow=is_shallow).document(schema)
    return Writer(strict=False).document(Schema(kinds=("object",)))
