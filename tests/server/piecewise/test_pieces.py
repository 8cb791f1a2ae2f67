"""Large JSON and messages are handled in pieces. `json` and protobuf are the references."""

import json
from unittest import mock

import pytest
from google.protobuf.message import DecodeError
from hypothesis import given, settings
from hypothesis import strategies as st

from pipit_proto.v1 import inference_pb2 as pb
from pipit_server.errors import InvalidRequest
from pipit_server.piecewise import json_text, nesting
from pipit_server.piecewise.json_text import encode_json, read_json, write_json
from pipit_server.piecewise.long_lists import LongList, piecewise_text
from pipit_server.rpc import wire
from tests.operations.fuzzing import damaged

TEXTS = st.text('a,:[]{}"\\é\N{BIRD}', max_size=4)
VALUES = st.recursive(
    st.none() | st.integers(-9, 999) | TEXTS,
    lambda inner: st.lists(inner, max_size=4) | st.dictionaries(TEXTS, inner, max_size=3),
    max_leaves=10,
)


@st.composite
def documents(draw):
    style = {"indent": draw(st.sampled_from([None, 1])), "ensure_ascii": draw(st.booleans())}
    text = json.dumps({"long": draw(st.lists(VALUES, max_size=3)), "b": draw(VALUES)}, **style)
    if draw(st.booleans()):
        at, mark = draw(st.integers(0, len(text))), draw(st.sampled_from(["", *',:[]{}"\\1 ']))
        text = text[:at] + mark + text[at + draw(st.integers(0, 1)) :]
    return text.encode(draw(st.sampled_from(["utf-8", "utf-8", "utf-8-sig", "utf-16"])))


@settings(max_examples=500)
@given(documents(), st.integers(1, 20))
def test_json_is_read_and_written_as_the_json_module_does(document, piece_bytes):
    def again():
        with (
            mock.patch.object(json_text, "_PIECE_BYTES", piece_bytes),
            mock.patch.object(nesting, "_PIECE_BYTES", piece_bytes),
        ):
            return "".join(write_json(read_json(document, "it", long_lists=["long"])))

    try:
        expected = json.dumps(json.loads(document), separators=(",", ":"))
    except ValueError:
        with pytest.raises(InvalidRequest, match="it is not valid JSON"):
            again()
    else:
        assert again() == expected


@given(
    st.lists(
        st.floats(allow_nan=False, allow_infinity=False)
        | st.integers()
        | st.text(st.sampled_from("a\0\x7f\x85\u2028\ud800\N{BIRD}"), max_size=3)
        | st.sampled_from(["NaN", "Infinity"])
    )
)
def test_numbers_and_texts_keep_every_bit_both_ways(values):
    written = encode_json(values)
    assert written.isascii()
    assert repr(json.loads(written)) == repr(values)
    assert repr(read_json(json.dumps(values).encode(), "it")) == repr(values)


@pytest.mark.parametrize("number", ["nan", "inf", "-inf"])
def test_a_number_that_json_lacks_is_never_written(number):
    with pytest.raises(ValueError, match="not JSON compliant"):
        encode_json({"scores": [0.5, float(number)]})


def test_only_the_named_lists_are_left_unbuilt():
    rows = [[n, str(n)] for n in range(20_000)]
    read = read_json(json.dumps({"a": rows, "b": rows}).encode(), "it", long_lists=["a"])
    assert (type(read["a"]), len(read["a"]), read["a"][1]) == (LongList, 20_000, [1, "1"])
    assert list(read["a"]) == read["b"] == rows


_ROWS = [{"numbers": [1, 2]}, {}, {"cells": {"a": {"text": "b"}}}]
_MESSAGE = pb.ClassifyRequest(model="m", features=_ROWS, top_k=3).SerializeToString() * 2


@settings(max_examples=300)
@given(st.just(_MESSAGE) | damaged(_MESSAGE))
def test_a_message_is_decoded_as_protobuf_does(data):
    def decoded():
        with mock.patch.object(wire, "_PIECE_BYTES", 20):
            message = wire.decode(pb.ClassifyRequest, data, lambda: None)
            return summary(message)

    def summary(message):
        return message.model, message.top_k, [row.SerializeToString() for row in message.features]

    try:
        expected = summary(pb.ClassifyRequest.FromString(data))
    except DecodeError:
        with pytest.raises(InvalidRequest, match="damaged"):
            decoded()
    else:
        assert decoded() == expected


def test_a_long_text_is_written_in_pieces_that_join_to_its_json():
    text = 'a"\\\n\u00c3\U0001f426' * 40_000
    pieces = list(write_json({"text": piecewise_text(text)}))
    assert json.loads("".join(pieces)) == {"text": text}
    assert max(map(len, pieces)) < len(json.dumps(text)) / 3
