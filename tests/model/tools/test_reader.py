"""A reply reads the same however it is cut into tokens."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pipit_model.tools import SYNTAXES
from pipit_model.tools.reader import Answer, CallPiece, Reasoning, ReplyReader, Rules

THINK = ("<think>", "</think>")
TRICKY = st.lists(st.sampled_from([*'{}"\\ \na<', "</tool_call>", "[ARGS]", "\N{BIRD}"])).map(
    "".join
)
CALLS = st.lists(
    st.tuples(
        st.sampled_from(["get", "get_more"]),
        st.dictionaries(TRICKY, TRICKY | st.dictionaries(TRICKY, st.none())).map(json.dumps),
    ),
    min_size=1,
    max_size=3,
)


def read(rules, text, sizes, after_lead=""):
    """Plays the engine: after a takeover, the grammar writes the lead and then the calls."""
    reader, turn = ReplyReader(rules), 0
    while text:
        size, turn = sizes[turn % len(sizes)], turn + 1
        reader.push(text[:size])
        text = text[size:]
        if takeover := reader.takeover:
            text, reader.takeover = (takeover.lead or "") + after_lead, None
    reader.end(by_token=True)
    thought, answer = (
        "".join(p.text for p in reader.pieces if type(p) is kind) for kind in (Reasoning, Answer)
    )
    pieces = [piece for piece in reader.pieces if type(piece) is CallPiece]
    calls = [
        (first.name, "".join(own.arguments for own in pieces if own.number == first.number))
        for first in pieces
        if first.name
    ]
    return thought, answer, calls


@pytest.mark.parametrize("syntax", SYNTAXES.values(), ids=list(SYNTAXES))
@settings(max_examples=60)
@given(calls=CALLS, sizes=st.lists(st.integers(1, 30), min_size=1), is_forced=st.booleans())
def test_reasoning_text_and_calls(syntax, calls, sizes, is_forced):
    calls = calls if syntax.separator else calls[:1]
    said = "A < b, [so]." if syntax.is_marked and not is_forced else ""
    written = syntax.write(calls)
    rules = Rules(THINK, False, syntax, ("get", "get_more"), is_forced)
    rest = written if is_forced else written.removeprefix(syntax.opening + syntax.lead)
    found = read(rules, f"\n<think>\nA </thin b.\n</think>\n\n{said}\n{written}", sizes, rest)
    assert found == ("A </thin b.", said, calls)


@pytest.mark.parametrize("syntax", [None, *SYNTAXES.values()])
@pytest.mark.parametrize(
    "text", [" <thin air <tool_", '{"nam": 1} {"name": 2} \n', "a <think> b", ""]
)
def test_text_that_only_begins_like_a_marker_is_kept_whole(syntax, text):
    for size in range(1, 30):
        assert read(Rules(THINK, False, syntax, ("get",)), text, [size]) == ("", text, [])


def test_an_answer_under_a_schema_may_look_like_a_call():
    for name, answer in (("llama3", '{"name": "get", "age": 3}'), ("hermes", '"<tool_call>"')):
        assert read(Rules(None, False, SYNTAXES[name], ("get",), True), answer, [1]) == (
            "",
            answer,
            [],
        )


def test_a_constrained_reply_that_does_not_think_starts_again():
    reader = ReplyReader(Rules(THINK, is_constrained=True))
    for text in ("\n", "<th", "ere"):
        assert not reader.takeover
        reader.push(text)
    assert reader.takeover == (2, None) and not reader.pieces


def test_one_that_ends_in_its_reasoning_still_gets_its_answer():
    reader = ReplyReader(Rules(THINK, starts_thinking=True, is_constrained=True))
    reader.push("Hm.")
    reader.push("")
    reader.end(by_token=True)
    assert (reader.takeover, reader.reasoning_tokens) == ((1, None), 1)
