"""Finds the structure of JSON text without a loop over its values, which may be millions."""

import numpy as np

from pipit_server.errors import InvalidRequest

MAX_NESTING = 128
OPENING, COLON = 254, 255  # in an outline

_PIECE_BYTES = 1 << 17
_DEPTH_CHANGES = np.zeros(256, np.int8)
_DEPTH_CHANGES[list(b"[{]}")] = 1, 1, -1, -1


def check_nesting(document: bytes, subject: str, param: str | None = None) -> None:
    """Refuses deep JSON before anything recurses over it."""
    if document.count(b"[") + document.count(b"{") > MAX_NESTING:
        outline(document, subject, param)


def outline(document: bytes, subject: str, param: str | None = None) -> bytearray:
    """A mark for each byte: a comma's depth, OPENING, COLON, or 0 for all else and in strings."""
    marks, depth, is_quoted, is_escaped = bytearray(), 0, False, False
    for start in range(0, len(document), _PIECE_BYTES):
        piece = document[start : start + _PIECE_BYTES]
        piece = b"_" + piece[1:] if is_escaped else piece
        piece = piece.replace(b"\\\\", b"__").replace(b'\\"', b"__")
        codes = np.frombuffer(piece, np.uint8)
        quoted = np.logical_xor.accumulate(codes == ord('"')) ^ is_quoted
        codes = codes * ~quoted
        changes = _DEPTH_CHANGES[codes]
        depths = depth + changes.cumsum(dtype=np.int32)
        if depths.max() > MAX_NESTING:
            message = f"{subject} is nested too deeply; the limit is {MAX_NESTING} levels"
            raise InvalidRequest(message, param)
        found = depths.clip(0).astype(np.uint8) * (codes == ord(","))
        found[changes > 0], found[codes == ord(":")] = OPENING, COLON
        marks += found.data
        depth, is_quoted, is_escaped = int(depths[-1]), bool(quoted[-1]), piece.endswith(b"\\")
    return marks
