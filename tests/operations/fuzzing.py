"""Strategies that damage sound input. FUZZ_EFFORT=20 in the environment tries 20 times as many."""

import copy
import os

from hypothesis import strategies as st

WORDS = st.sampled_from(
    ["", "a", "tiny", "digits", "cnn", "FP32", "BYTES", "user", "{}", "(", "\0"]
)
_NUMBERS = st.sampled_from([0, 1, -1, 2, 3, 2**31 - 1, 2**63, 10**400, 0.5, 1e-320, 1e39, 1e308])
JSON = st.recursive(
    st.one_of(
        *(st.none(), st.booleans(), _NUMBERS, WORDS),
        st.sampled_from([float("nan"), float("inf"), "\ud83d"]),
    ),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(WORDS, inner, max_size=2),
    max_leaves=4,
)


def examples(count):
    return count * int(os.environ.get("FUZZ_EFFORT", "1"))


@st.composite
def mutated(draw, document):
    """The JSON document with one or two of its values replaced or removed."""
    document = copy.deepcopy(document)
    for _ in range(draw(st.integers(1, 2))):
        parent = document
        while parent:
            key = draw(
                st.sampled_from(list(parent) if isinstance(parent, dict) else range(len(parent)))
            )
            if isinstance(parent[key], dict | list) and parent[key] and draw(st.integers(0, 3)):
                parent = parent[key]
                continue
            if draw(st.integers(0, 5)):
                parent[key] = draw(JSON)
            else:
                del parent[key]
            break
    return document


@st.composite
def damaged(draw, data):
    """The bytes with a few stretches replaced."""
    pieces = st.sampled_from(
        [b"", b'"', b",", b";", b"\t", b"\r", b"\n", b"\0", b"\xff\xfe", b"1e999"]
    )
    for _ in range(draw(st.integers(1, 4))):
        start = draw(st.integers(0, len(data)))
        end = start + draw(st.sampled_from([0, 1, 4, len(data)]))
        data = data[:start] + draw(pieces | st.binary(max_size=4)) + data[end:]
    return data
