"""Refuses deeply nested JSON before anything recurses over it."""

import numpy as np

from pipit_server.service.errors import InvalidRequest

MAX_NESTING = 128

_NOT_STRUCTURE = bytes(set(range(256)) - set(b'[]{}"'))
_DEPTH_CHANGES = bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff")
_PIECE_BYTES = 1 << 20


def check_nesting(document: bytes, subject: str, param: str | None = None) -> None:
    """Without a loop over the values, since a body may hold millions."""
    if document.count(b"[") + document.count(b"{") <= MAX_NESTING:
        return
    unescaped = document.replace(b"\\\\", b"").replace(b'\\"', b"")
    marks = np.frombuffer(unescaped.translate(_DEPTH_CHANGES, _NOT_STRUCTURE), np.int8)
    is_quote = marks == ord('"')
    changes = marks[~(is_quote | np.logical_xor.accumulate(is_quote))]
    depth = 0
    for start in range(0, len(changes), _PIECE_BYTES):
        depths = depth + changes[start : start + _PIECE_BYTES].cumsum()
        if depths.max() > MAX_NESTING:
            message = f"{subject} is nested too deeply; the limit is {MAX_NESTING} levels"
            raise InvalidRequest(message, param)
        depth = depths[-1]
