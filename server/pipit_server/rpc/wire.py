"""Decodes and encodes messages of any size.

Two bytes of a message can become fifty when parsed, and protobuf holds the GIL while it parses.
So the fields of a large message are first counted in its bytes and held to limits. Its rows are
parsed only as they are used, and its raw tensors are never copied.
"""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
from google.protobuf.descriptor import FieldDescriptor as Field
from google.protobuf.message import DecodeError, Message

from pipit_proto.kserve.open_inference_pb2 import ModelInferRequest
from pipit_proto.v1 import inference_pb2 as pb
from pipit_server.errors import InvalidRequest, TooLarge
from pipit_server.piecewise.json_text import MAX_CONTAINERS
from pipit_server.piecewise.long_lists import LongList
from pipit_server.service.classify.inputs import MAX_ROWS, too_many_rows

_LIMITS = {
    "nested messages": MAX_CONTAINERS,
    "fields": 2_100_000,
    "integers": 4_000_000,
    "bytes of text": 16 << 20,
}
_PIECE_BYTES = 64 << 10
_ROWS = pb.ClassifyRequest.DESCRIPTOR.fields_by_name["features"]
_RAW_TENSORS = ModelInferRequest.DESCRIPTOR.fields_by_name["raw_input_contents"]
_VARINT, _DELIMITED = 0, 2
_FIXED_BYTES = {1: 8, 5: 4}  # by wire type
_AS_LARGE_AS_SENT = (Field.TYPE_BYTES, Field.TYPE_FLOAT, Field.TYPE_DOUBLE)


def decode(kind: type[Message], data: bytes, check: Callable[[], None]) -> Any:
    """Parses a request. Left to gRPC, a damaged one would be reported as an internal error."""
    try:
        if len(data) <= _PIECE_BYTES:
            return kind.FromString(data)
        census = _Census(data, check)
        census.walk(kind.DESCRIPTOR, 0, len(data))
        message, at = kind(), 0
        for start, _, end in census.set_aside:
            message.MergeFromString(data[at:start])
            at = end
        message.MergeFromString(data[at:])
    except DecodeError as error:
        raise InvalidRequest(f"the message is damaged, or its text is not UTF-8: {error}") from None
    if not census.set_aside:
        return message
    if kind is ModelInferRequest:
        views = [memoryview(data)[start:end] for _, start, end in census.set_aside]
        return _Extended(message, raw_input_contents=views)

    def pieces() -> Iterator[list[pb.Row]]:
        piece, size = [], 0
        for _, start, end in census.set_aside:
            piece.append(decode(pb.Row, data[start:end], check))
            if (size := size + end - start + 16) > _PIECE_BYTES:
                yield piece
                piece, size = [], 0
        yield piece

    return _Extended(message, features=LongList(len(census.set_aside), pieces))


def encode_in_parts(kind: type[Message], fields: Mapping[str, Any]) -> Iterator[bytes]:
    """Messages that are joined read as one, so each piece of a LongList is encoded by itself."""
    for name, value in fields.items():
        for piece in value.pieces() if isinstance(value, LongList) else [value]:
            yield kind(**{name: piece}).SerializeToString()


class _Extended:
    """A parsed message, together with the large field that was left out of the parse."""

    def __init__(self, rest: Message, **fields: object) -> None:
        vars(self).update(fields, _rest=rest)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._rest, name)


class _Census:
    def __init__(self, data: bytes, check: Callable[[], None]) -> None:
        self._data, self._check = data, check
        self._counts = dict.fromkeys(_LIMITS, 0)
        self.set_aside: list[tuple[int, int, int]] = []  # offsets of each tag, content and end

    def walk(self, descriptor: Any, at: int, end: int) -> None:
        fields = descriptor.fields_by_number
        while at < end:
            self._check()
            self._add("fields", 1)
            start, (tag, at) = at, self._varint(at)
            if (wire_type := tag & 7) in _FIXED_BYTES:
                at += _FIXED_BYTES[wire_type]
            elif wire_type == _VARINT:
                _, at = self._varint(at)
            elif wire_type == _DELIMITED:
                length, content = self._varint(at)
                if (at := content + length) <= end and (field := fields.get(tag >> 3)):
                    self._look_into(field, start, content, at)
            else:
                raise DecodeError(f"the field at byte {start:,} has the wire type {wire_type}")
        if at > end:
            raise DecodeError("a field is cut short")

    def _look_into(self, field: Any, start: int, content: int, end: int) -> None:
        if field is _ROWS:
            self.set_aside.append((start, content, end))
            if len(self.set_aside) > MAX_ROWS:
                raise too_many_rows()
        elif field is _RAW_TENSORS:
            self._add("nested messages", 1)
            self.set_aside.append((start, content, end))
        elif field.message_type:
            self._add("nested messages", 1)
            self.walk(field.message_type, content, end)
        elif field.type == Field.TYPE_STRING:
            self._add("bytes of text", end - content)
        elif field.type not in _AS_LARGE_AS_SENT:
            packed = np.frombuffer(self._data, np.uint8, end - content, content)
            for at in range(0, len(packed), _PIECE_BYTES):
                self._add("integers", int((packed[at : at + _PIECE_BYTES] < 0x80).sum()))

    def _varint(self, at: int) -> tuple[int, int]:
        if at < len(self._data) and (value := self._data[at]) < 0x80:
            return value, at + 1
        value = 0
        for place, byte in enumerate(self._data[at : at + 10]):
            value |= (byte & 0x7F) << 7 * place
            if byte < 0x80:
                return value, at + place + 1
        raise DecodeError(f"the number at byte {at:,} does not end")

    def _add(self, things: str, count: int) -> None:
        self._counts[things] += count
        if self._counts[things] > _LIMITS[things]:
            raise TooLarge(f"the message has more than the limit of {_LIMITS[things]:,} {things}")
