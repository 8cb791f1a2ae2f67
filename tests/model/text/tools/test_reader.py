"""A reply reads the same however it is cut into tokens."""

import json
from itertools import permutations, product

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pipit_model.text.tools.arguments import as_json
from pipit_model.text.tools.reader import Answer, CallPiece, Reasoning, ReplyReader, Rules, Takeover
from pipit_model.text.tools.syntax import SYNTAXES, Thinking

IN_JSON = {name: s for name, s in SYNTAXES.items() if s.arguments.notation == "json"}
THINK = Thinking("<think>", "</think>")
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
    assert not reader.unsettled
    thought, answer = (
        "".join(p.text for p in reader.pieces if type(p) is kind) for kind in (Reasoning, Answer)
    )
    pieces = [piece for piece in reader.pieces if type(piece) is CallPiece]
    calls = [
        (first.name, "".join(p.arguments for p in pieces if p.number == first.number))
        for first in pieces
        if first.name
    ]
    return thought, answer, calls


@pytest.mark.slow
@pytest.mark.parametrize("syntax", IN_JSON.values(), ids=list(IN_JSON))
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


TYPES = {"text": "string", "count": "integer", "on": ["boolean", "null"], "all": "array"}
RAW = st.lists(st.sampled_from([*'{}[]:,"\\ \n1<', "<|", "</para", "true", "\N{BIRD}"])).map(
    "".join
)
NESTED = st.recursive(
    RAW | st.none() | st.floats(-9, 9), lambda inner: st.lists(inner) | st.dictionaries(RAW, inner)
)
TYPED = st.fixed_dictionaries(
    {},
    optional={
        "text": RAW,
        "count": st.integers(),
        "on": st.booleans() | st.none(),
        "all": st.lists(NESTED, max_size=2),
    },
)


@pytest.mark.parametrize("name", ["qwen-xml", "gemma4"])
@settings(max_examples=60)
@given(st.lists(TYPED, min_size=1, max_size=2), st.lists(st.integers(1, 30), min_size=1))
def test_other_notations_become_json(name, arguments, sizes):
    syntax, calls = SYNTAXES[name], [("get", as_json(each)) for each in arguments]
    schema = {"properties": {key: {"type": kind} for key, kind in TYPES.items()}}
    written = syntax.write(calls)
    rest = written.removeprefix(syntax.opening + syntax.lead)
    rules = Rules(syntax=syntax, names=("get",), schemas={"get": schema})
    assert read(rules, f"So.\n{written}", sizes, rest) == ("", "So.", calls)


def test_gemmas_thoughts_open_with_a_special_token_and_a_word():
    reader = ReplyReader(Rules(Thinking("<|channel>thought", "<channel|>")))
    for token in ("<|channel>", "thought", "\n", "Hm", ".", "\n", "<channel|>", "Yes."):
        reader.push(token, is_special=token.startswith("<"))
    assert [piece for piece in reader.pieces if piece.text] == [("Hm",), (".",), ("Yes.",)]
    assert [type(piece) for piece in reader.pieces if piece.text][1:] == [Reasoning, Answer]


@pytest.mark.parametrize("syntax", [None, *SYNTAXES.values()])
@pytest.mark.parametrize(
    "text", [" <thin air <tool_", '{"nam": 1} {"name": 2} \n', "a <think> b", ""]
)
def test_text_that_only_begins_like_a_marker_is_kept_whole(syntax, text):
    for size in range(1, 30):
        assert read(Rules(THINK, False, syntax, ("get",)), text, [size]) == ("", text, [])


def layouts(call):
    for keys in permutations(call):
        ordered = {key: call[key] for key in keys}
        yield from (json.dumps(ordered, indent=indent) for indent in (None, 1, "\t"))
        yield json.dumps(ordered, separators=(",", ":"))
        yield json.dumps([ordered], separators=(" ,\r\n", " : "))


@pytest.mark.parametrize("syntax", IN_JSON.values(), ids=list(IN_JSON))
@pytest.mark.parametrize("arguments_key", ["parameters", "arguments"])
def test_a_call_without_a_marker_in_any_order_and_layout(syntax, arguments_key):
    arguments = {"name": '}, "name": "x', "more": [{"name": []}]}
    call = {"name": "get", arguments_key: arguments}
    wrapped = {"type": "function", "function": call}
    texts = [*layouts(call | {"type": "function"}), *layouts(wrapped), '{"name": "get"}']
    rest = f"get{syntax.middle}{json.dumps(arguments)}{syntax.close}{syntax.end}"
    for text, size in product([*texts, f" {syntax.hint}{texts[0]}"], (1, 2, 3, 7, 1000)):
        assert read(Rules(None, False, syntax, ("get",)), text, [size], rest) == (
            ("", "", [("get", json.dumps(arguments))])
        )


@pytest.mark.parametrize("size", [1, 2, 3, 5, 8, 1000])
@pytest.mark.parametrize(
    "start", ['{"type":"function","name":', '{\n "parameters": {"name": 1},\n "name":']
)
def test_the_model_goes_on_from_its_own_words_before_the_name(start, size):
    reader = ReplyReader(Rules(None, False, SYNTAXES["llama3"], ("get",)))
    text, tokens = f'{start} "unlisted", "parameters": {{}}}}', []
    while not reader.takeover:
        tokens.append(text[size * len(tokens) :][:size])
        reader.push(tokens[-1])
        assert reader.takeover or reader.unsettled == len(tokens)
    kept = tokens[: len(tokens) - reader.takeover.dropped]
    assert "".join(kept) + reader.takeover.lead == f'{start} "'


@pytest.mark.parametrize("syntax", SYNTAXES.values(), ids=list(SYNTAXES))
@pytest.mark.parametrize(
    "text",
    [
        '{"name": "Ada", "age": 36}',
        '{"name": "Ada"}',
        '{"type": "get", "parameters": {"name": "get"}}',
        '[{"id": 1, "name": "Ada"}, {"name": "get"}]',
        '{"parameters": {"a": 1',
        "[1] is the source",
        "function f() {}",
        "{}",
    ],
)
def test_other_json_is_an_answer(syntax, text):
    for size in (1, 4, 1000):
        assert read(Rules(None, False, syntax, ("get",)), text, [size]) == ("", text, [])


def test_an_answer_is_not_held_back_once_it_cannot_be_a_call():
    reader = ReplyReader(Rules(None, False, SYNTAXES["llama3"], ("get",)))
    reader.push('{"ci')
    assert (reader.pieces, reader.unsettled) == ([Answer('{"ci')], 0)


def test_llamas_tag_may_announce_a_call_after_some_words():
    reader = ReplyReader(Rules(None, False, SYNTAXES["llama3"], ("get",)))
    reader.push("Let me see.")
    reader.push("<|python_tag|>", is_special=True)
    for token in ('{"', "name", '":', ' "', "get", '",'):
        reader.push(token)
    assert (reader.pieces, reader.takeover) == ([Answer("Let me see.")], Takeover(3, ' "'))


@pytest.mark.parametrize("answer", ["Four.", "Close it with </response> there.", "a </resp"])
@pytest.mark.parametrize(
    "around", ["<response>{}</response>", "\n<response>\n{}\n</response>\n", "{}"]
)
def test_the_markers_around_an_answer_are_no_part_of_it(answer, around):
    rules = Rules(Thinking("<think>", "</think>", "<response>", "</response>"))
    for size in range(1, 30):
        text = f"<think>Hm.</think>{around.format(answer)}"
        assert read(rules, text, [size]) == ("Hm.", answer, [])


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
    assert reader.takeover == Takeover(2, None) and not reader.pieces


def test_one_that_ends_in_its_reasoning_still_gets_its_answer():
    reader = ReplyReader(Rules(THINK, starts_thinking=True, is_constrained=True))
    reader.push("Hm.")
    reader.push("")
    reader.end(by_token=True)
    assert (reader.takeover, reader.reasoning_tokens) == (Takeover(1, None), 1)
