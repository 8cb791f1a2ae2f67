"""Calls in Qwen3.5's and Gemma 4's notations: what the grammar allows is read as valid JSON."""

import json
import random

import pytest
from jsonschema import Draft202012Validator
from llguidance import LLMatcher, LLTokenizer, TokenizerWrapper

from pipit_model.text.tools.arguments import GemmaArguments, JsonArguments, XmlArguments, as_json
from pipit_server.engine.grammars.matchers import _from_calls
from pipit_server.engine.grammars.protocol import CallGrammar
from pipit_server.engine.grammars.schemas.scalars import ENFORCED_FORMATS

QUOTE, EOS = 256, 257
# Long tokens let a random walk end its strings, and try the markup inside them.
WORDS = [b"\n</parameter>\n", b"</parameter>", b"</function>", b"null", b'<|"|>']


class Bytes:
    tokens = [*(bytes([n]) for n in range(256)), b'<|"|>', b"<eos>", *WORDS]
    special_token_ids, eos_token_id, bos_token_id = (QUOTE, EOS), EOS, None

    def __call__(self, text):
        return list(text.encode() if isinstance(text, str) else text)


INDEX = LLTokenizer(TokenizerWrapper(Bytes()))
NOTATIONS = {
    "json": (JsonArguments, []),
    "xml": (XmlArguments, []),
    "gemma": (GemmaArguments, [QUOTE]),
    "gemma without its token": (GemmaArguments, [GemmaArguments.QUOTE]),
}
TEXT, NULL = {"type": "string"}, {"type": "null"}
PET = {"type": "object", "properties": {"friend": {"$ref": "#/$defs/pet"}, "name": TEXT}}

# The schema of the parameter `a`, and values that must be within reach.
PARAMETERS = [
    (TEXT, ["", "12", "null", '{"a": 1}', ' two\n"lines" \\ \n', "  </parameter>", "Ås 🐦"]),
    ({"anyOf": [TEXT, NULL]}, [None, "12 Main St", "nullable", "[x"]),
    ({"type": ["string", "integer"], "minimum": 3}, [12, "12 a", "2024-01-01"]),
    (True, [None, True, -1.5, "text", [1, "a", {"b c": []}], {}]),
    ({"type": ["string", "array", "null"], "maxLength": 100_000}, ["a\n</parameter", [1], None]),
    ({"type": "boolean"}, [True, False]),
    ({"type": "number", "minimum": 0.5, "maximum": 20}, [0.5, 12]),
    ({"enum": ["1", "a/b", "ab", "a", None]}, ["1", "a/b", "a", None]),
    ({"enum": [1, 12, "x"]}, [1, 12, "x"]),
    (TEXT | {"minLength": 2, "maxLength": 3}, ["é\n", "abc"]),
    (TEXT | {"pattern": r"^https?://"}, ["http://a/b"]),
    (TEXT | {"pattern": r"\d[$^]"}, ["a1$b"]),
    (TEXT | {"pattern": "^a$|^b+$"}, ["a", "bb"]),
    ({"type": "array", "items": TEXT, "minItems": 2, "maxItems": 3}, [["a", ""], ["]", ",", "b"]]),
    ({"type": "array", "prefixItems": [NULL, TEXT], "items": False}, [[], [None], [None, "a"]]),
    ({"type": "array", "items": {"enum": ["x", 1]}, "uniqueItems": True}, [[], [1, "x"]]),
    ({"type": "object", "additionalProperties": NULL, "minProperties": 1}, [{"x": None}]),
    ({"type": "object", "patternProperties": {"^x": NULL}, "additionalProperties": False}, [{}]),
    ({"type": "object", "properties": {"a:b": NULL}, "required": ["a:b"]}, [{"a:b": None}]),
    ({"$ref": "#/$defs/pet"}, [{"friend": {"friend": {}}, "name": "Rex"}]),
]
FORMATTED = {
    "date": "2024-02-29",
    "time": "23:59:01+02:00",
    "date-time": "2024-12-31T08:00:00.5Z",
    "duration": "P1DT12H",
    "email": "ada.l+x@example.org",
    "hostname": "a-b.example.org",
    "ipv4": "192.0.2.1",
    "ipv6": "2001:db8::1",
    "uri": "https://example.org/a%20b?c=1#d",
    "uuid": "123e4567-e89b-12d3-a456-426614174000",
}
PARAMETERS += [(TEXT | {"format": name}, [FORMATTED[name]]) for name in ENFORCED_FORMATS]
CASES = [
    (
        {"type": "object", "properties": {"a": a}, "required": ["a"], "$defs": {"pet": PET}},
        [{"a": value} for value in values],
    )
    for a, values in PARAMETERS
] + [
    ({"type": "object", "properties": {}}, [{}]),
    ({"type": "object"}, [{}, {"any key": "a", "b": 2}]),
    ({"type": "object", "additionalProperties": TEXT, "maxProperties": 2}, [{"n": "2"}]),
    (
        {"type": "object", "properties": dict.fromkeys(["a", "ab", "c"], NULL), "required": ["ab"]},
        [{"ab": None}, {"a": None, "ab": None, "c": None}],
    ),
    (
        {"type": "object", "properties": {"a": TEXT, "b": TEXT}}
        | {"oneOf": [{"required": ["a"]}, {"required": ["b"]}]},
        [{"a": "1"}, {"b": "2"}],
    ),
]


def matcher_for(schema, notation):
    arguments, quote = NOTATIONS[notation]
    calls = CallGrammar(
        {"f": schema}, [], [], ["."], None, [], None, ["f"], arguments.notation, quote
    )
    matcher = LLMatcher(INDEX, _from_calls(calls), log_level=0)
    assert matcher.consume_token(ord("f")), matcher.get_error()
    return matcher


def allows(matcher, text, notation):
    tokens = []
    for at, part in enumerate(text.split('<|"|>') if notation == "gemma" else [text]):
        tokens += [QUOTE] * bool(at) + list(part.encode())
    return matcher.validate_tokens([*tokens, ord(".")]) == len(tokens) + 1


def read(schema, notation, text):
    written, rest = NOTATIONS[notation][0](schema).push(f"{text}.")
    assert rest == "."
    return json.loads(written)


def walk(matcher, rng):
    """A random text that the grammar allows, or None if it grows too long."""
    text = b""
    for _ in range(200):
        mask = int.from_bytes(matcher.compute_bitmask(), "little")
        assert not matcher.is_error(), (text, matcher.get_error())
        if mask >> EOS & 1:
            return text.decode().removesuffix(".")
        allowed = [token for token in range(len(Bytes.tokens)) if mask >> token & 1]
        weights = [30 if t > 255 or chr(t) in '"]}:>\n' else 1 if t < 128 else 0.1 for t in allowed]
        [token] = rng.choices(allowed, weights)
        matcher.consume_token(token)
        text += Bytes.tokens[token]
    return None


@pytest.mark.parametrize("notation", [name for name in NOTATIONS if name != "json"])
@pytest.mark.parametrize(("schema", "examples"), CASES)
def test_valid_arguments_can_be_written_and_nothing_else(schema, examples, notation):
    matcher = matcher_for(schema, notation)
    for example in examples:
        text = NOTATIONS[notation][0].write(as_json(example))
        assert allows(matcher, text, notation), text
        assert read(schema, notation, text) == example
    rng = random.Random(0)
    texts = [text for _ in range(6) if (text := walk(matcher.deep_copy(), rng)) is not None]
    assert texts
    validator = Draft202012Validator(schema, format_checker=Draft202012Validator.FORMAT_CHECKER)
    for text in texts:
        validator.validate(read(schema, notation, text))


@pytest.mark.parametrize(
    ("notation", "around"),
    [("json", '{"a": [%s]}'), ("xml", "<parameter=a>\n[%s]\n</parameter>\n</function>")],
)
def test_a_stray_backslash_is_read_as_itself_where_no_rule_counts_on_it(notation, around):
    def schema_of(item):
        return {"type": "object", "properties": {"a": {"type": "array", "items": item}}}

    text, free = around % r'"\d+\.\\w\n\(é\é"', schema_of(TEXT | {"minLength": 1})
    assert allows(matcher_for(free, notation), text, notation)
    assert read(free, notation, text) == {"a": ["\\d+\\.\\w\n\\(é\\é"]}
    assert not allows(matcher_for(free, notation), around % r'"It\'s"', notation)
    short = matcher_for(schema_of(TEXT | {"maxLength": 1}), notation)
    assert not allows(short, around % r'"\d"', notation)


def test_qwens_python_words_are_read_as_json():
    schema = {"type": "object", "properties": {"a": {"type": "boolean"}, "b": NULL}}
    text = "<parameter=a>\nTrue\n</parameter>\n<parameter=b>\nNone\n</parameter>\n</function>"
    assert allows(matcher_for(schema, "xml"), text, "xml")
    assert read(schema, "xml", text) == {"a": True, "b": None}


def test_gemmas_keys_are_sorted_as_its_template_shows_them():
    schema = {"type": "object", "properties": {"b": TEXT, "C": NULL, "a": {"type": "array"}}}
    text = 'a:[1,{k:true}],b:<|"|>x<|"|>,C:null}'
    assert allows(matcher_for(schema, "gemma"), text, "gemma")
    assert read(schema, "gemma", text) == {"a": [1, {"k": True}], "b": "x", "C": None}
