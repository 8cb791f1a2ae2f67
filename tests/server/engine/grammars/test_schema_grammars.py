"""Which texts a schema's grammar allows, judged by the `jsonschema` package."""

import contextlib
import json
import random
import re
from decimal import Decimal
from itertools import combinations, product

import jsonschema
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from llguidance import LLMatcher, LLTokenizer

from pipit_server.engine.grammars.matchers import _LIMITS, _from_rules
from pipit_server.engine.grammars.notations import rules_for_answer
from pipit_server.engine.grammars.schemas import SchemaError, enforceable

BYTES = LLTokenizer("byte")
FLAG, TEXT, WHOLE = {"type": "boolean"}, {"type": "string"}, {"type": "integer"}
ZOD_EMAIL = (
    r"^(?!\.)(?!.*\.\.)([A-Za-z0-9_'+\-\.]*)[A-Za-z0-9_+-]"
    r"@([A-Za-z0-9][A-Za-z0-9\-]*\.)+[A-Za-z]{2,}$"
)
DRAFT_4 = {"$schema": "http://json-schema.org/draft-04/schema#"}


def grammar_of(schema, strict=True):
    rules = rules_for_answer("start", enforceable(schema, strict=strict), schema)
    return LLMatcher(BYTES, _from_rules(rules), log_level=0, limits=_LIMITS)


def allows(grammar, text):
    matcher, tokens = grammar.deep_copy(), list(text.encode())
    return matcher.try_consume_tokens(tokens) == len(tokens) and matcher.is_accepting()


def random_texts(grammar, count):
    """Those that end within 200 bytes, from a writer that prefers a few characters."""
    generator = random.Random(0)
    for _ in range(count):
        matcher, text = grammar.deep_copy(), bytearray()
        while len(text) < 200:
            if matcher.is_accepting() and (matcher.is_stopped() or generator.random() < 0.5):
                yield text.decode()
                break
            mask = int.from_bytes(matcher.compute_bitmask(), "little")
            allowed = [byte for byte in b'abc0126"""]},[{-.entfu\\' if mask >> byte & 1]
            if not (allowed := allowed or [byte for byte in range(255) if mask >> byte & 1]):
                break
            text.append(generator.choice(allowed))
            matcher.consume_token(text[-1])


def is_valid(schema, text):
    """In decimals, since 0.3 is no multiple of 0.1 in floats."""
    exact = json.loads(json.dumps(schema), parse_float=Decimal)
    validator = jsonschema.validators.validator_for(schema)(exact)
    return validator.is_valid(json.loads(text, parse_float=exactly))


def exactly(number):
    value = Decimal(number)
    return int(value) if value == value.to_integral_value() and value.adjusted() < 400 else value


def having(required="", optional="", **rest):
    flags = dict.fromkeys(sorted(required + optional), FLAG)
    return {"type": "object", "properties": flags, "required": [*required]} | rest


def objects(names="abc"):
    for values in product([None, True, False], repeat=len(names)):
        yield {name: x for name, x in zip(names, values, strict=True) if x is not None}


def strings(alphabet):
    return ["".join(each) for length in range(5) for each in product(alphabet, repeat=length)]


NUMBERS = [-2, -1.5, -1, -0.5, 0, 0.25, 0.5, 1, 1.5, 2, 3]
LISTS = [list(each) for length in range(4) for each in product("xyz", repeat=length)]
IS_A = {"properties": {"a": {"const": True}}}
TREE = {"type": "object", "properties": {"a": FLAG, "b": {"$ref": "#", "required": ["a"]}}}


@pytest.mark.parametrize(
    ("schema", "values"),
    [
        (having("", "abc", dependencies={"a": ["b"], "b": {"required": ["c"]}}), objects()),
        (having("", "abc", dependentRequired={"c": ["a", "b"]}), objects()),
        (having("", "abc", oneOf=[{"required": ["a"]}, {"required": ["b", "c"]}]), objects()),
        (having("", "abc", **{"not": {"required": ["a", "b"]}}), objects()),
        (having("a", "bc", **{"if": IS_A, "then": {"required": ["b"]}}), objects()),
        (having("", "abc", **{"if": IS_A, "then": False, "else": having("c")}), objects()),
        (having("", "abc", minProperties=2), objects()),
        (having("a", "bc", maxProperties=2), objects()),
        (having("", "abc", minProperties=1, maxProperties=2), objects()),
        (having("", "abc", propertyNames={"not": {"const": "b"}}), objects()),
        ({"allOf": [having("a"), having("", "b")], "unevaluatedProperties": False}, objects()),
        ({"oneOf": [having("ab"), having("b")]}, objects("b")),
        (TREE, [{"b": {"a": True}}, {"b": {}}, {"b": {"a": True, "b": {}}}]),
        (
            {"allOf": [{"properties": {"m": having(name)}} for name in "ab"]},
            [{"m": each} for each in objects("ab")],
        ),
        (
            {"properties": {"a": having("a")}, "patternProperties": {".*": {"$ref": "#"}}},
            [{"a": {"a": True}}, {"a": {}}, {"z": {"a": {}}}, {"z": {"y": {}}}],
        ),
        (TEXT | {"not": {"enum": ["ab", "a", "a.", "b"]}}, strings("ab.")),
        (TEXT | {"not": {"pattern": "^[ab]+$"}}, strings("ab.")),
        (TEXT | {"pattern": "^(?!-)[a-z-]+$"}, strings("a-")),
        (TEXT | {"pattern": "^(?=.*a)(?=.*1)(?!ab|b).{3,}$"}, strings("ab1")),
        (
            TEXT | {"format": "email", "pattern": ZOD_EMAIL},
            [f"{name}@example.org" for name in strings("a.")],
        ),
        ({"oneOf": [TEXT | {"maxLength": 2}, TEXT | {"minLength": 2}]}, strings("a")),
        ({"type": "number", "not": {"enum": [0, 1.5]}}, NUMBERS),
        ({"type": "number", "oneOf": [{"minimum": 0}, {"maximum": 1}]}, NUMBERS),
        (DRAFT_4 | {"type": "number", "maximum": 1, "exclusiveMaximum": True}, NUMBERS),
        (WHOLE | {"minimum": -(2**63), "maximum": 2**63 - 1}, [9 * 10**18, -1, 2**63, -(2**64)]),
        (WHOLE | {"maximum": 2**53 + 3}, [2**53 + 4, 2**52]),
        ({"type": "number", "minimum": -3.4028235e38, "maximum": 3.4028235e38}, [*NUMBERS, 10**39]),
        ({"type": "array", "items": {"enum": ["x", "y"]}, "uniqueItems": True}, LISTS),
        ({"items": {"enum": [*"xyzabc"]}, "uniqueItems": True, "minItems": 2}, LISTS),
        ({"items": {"enum": [*"xyz"]}, "uniqueItems": True, "maxItems": 2}, LISTS),
        ({"enum": [2**63 + 1, 10**40 + 1]}, [2**63, 2**63 + 1, 10**40, 10**40 + 1]),
        ({"propertyNames": {"pattern": "^a", "maxLength": 2}}, [{k: 1} for k in strings("ab")]),
        ({"type": "number", "multipleOf": 0.5, "exclusiveMinimum": 0, "maximum": 0.75}, NUMBERS),
        (WHOLE | {"multipleOf": 1.5}, [*NUMBERS, 6, -3]),
        ({"type": "array", "items": TEXT, "maxItems": 1, "uniqueItems": True}, LISTS),
        ({"type": "array", "contains": {"const": "x"}}, [[], ["x"], ["y"], ["x", "y"]]),
        ({"items": [{"enum": ["x"]}], "additionalItems": False} | DRAFT_4, LISTS),
        (
            {"enum": [["x"], {"a": True}, 1], "not": {"type": "array"}},
            [["x"], {"a": True}, 1, True],
        ),
        ({"$ref": "#a", "$defs": {"x": {"$anchor": "a", **FLAG}}}, [True, 1]),
        ({"x-guidance": {"lenient": True}, "not": TEXT}, ["a", 1]),
    ],
    ids=lambda value: str(value)[-60:] if isinstance(value, dict) else "",
)
def test_a_strict_grammar_allows_just_what_is_valid(schema, values):
    grammar, texts = grammar_of(schema), list(map(json.dumps, values))
    judged = dict(schema)
    if "dependencies" in schema:
        judged["$schema"] = "http://json-schema.org/draft-07/schema#"
    valid = [text for text in texts if is_valid(judged, text)]
    assert [text for text in texts if allows(grammar, text)] == valid
    assert 0 < len(valid) < len(texts)


def test_no_number_lies_outside_its_range():
    texts = ["-0", "0.0", "1.0", "-1.0", *map(str, NUMBERS)]
    keywords = product(("minimum", "exclusiveMinimum"), ("maximum", "exclusiveMaximum"))
    for ends, names in product(combinations(NUMBERS, 2), keywords):
        schema = {"type": "number", **dict(zip(names, ends, strict=True))}
        grammar = grammar_of(schema)
        assert all(is_valid(schema, text) for text in texts if allows(grammar, text)), schema
        assert allows(grammar, f"{sum(ends) / 2:g}"), schema


def test_a_date_is_one_that_the_calendar_has():
    grammar = grammar_of(TEXT | {"format": "date-time"})
    days = ["2024-02-29", "2000-02-29", "2023-02-28", "2023-12-31", "0001-01-01"]
    assert all(allows(grammar, f'"{day}T23:59:59Z"') for day in days)
    wrong = ["2023-02-29T00:00:00", "1900-02-29T00:00:00", "0000-01-01T00:00:00"]
    assert not any(allows(grammar, f'"{each}Z"') for each in [*wrong, "2024-01-01T00:00:60"])


PATTERNS = ["^a", "^(ab|b)$", r"\.\.", "[ab]$", "^[^a]b", "^a+", "^a*$", r"^\.+$", "b+$"]
PATTERNS += [r"(^|\.)a(\.|$)", "^(^a$|(b|a$))", "a.b|^b", "(?i:^A|B$)"]


@pytest.mark.parametrize("pattern", PATTERNS)
def test_a_pattern_and_its_opposite_divide_all_texts(pattern):
    matching = grammar_of(TEXT | {"pattern": pattern})
    opposite = grammar_of(TEXT | {"not": {"pattern": pattern}})
    for text in strings("ab."):
        assert allows(matching, f'"{text}"') == bool(re.search(pattern, text)), text
        assert allows(opposite, f'"{text}"') != bool(re.search(pattern, text)), text


def test_a_formats_rarer_forms_are_allowed():
    addresses = ["::", "::1", "1::", "1:2:3:4:5:6::8", "1::3:4:5:6:7:8", "1:2:3:4:5:6:7:8"]
    wrong = [":", "1::2::3", "1:2:3:4:5:6:7", "1:2:3:4::5:6:7:8", ":1::2"]
    grammar = grammar_of(TEXT | {"format": "ipv6"})
    assert [each for each in addresses + wrong if allows(grammar, f'"{each}"')] == addresses
    assert allows(grammar_of(TEXT | {"format": "uri"}), '"http://[::1]:80/a?b#c"')
    assert allows(grammar_of(TEXT | {"format": "email"}), '"root@localhost"')


@pytest.mark.parametrize("sizes", [(1, 70), (1, 1), (0, 1), (0, 0)])
def test_the_keys_of_a_large_object_are_counted(sizes):
    names = [f"k{n:02}" for n in range(70)]
    grammar = grammar_of(having([], names, minProperties=sizes[0], maxProperties=sizes[1]))
    for keys in ([], names[:1], names[-1:], names[3:5], names):
        text = json.dumps(dict.fromkeys(keys, True))
        assert allows(grammar, text) == (sizes[0] <= len(keys) <= sizes[1]), keys


UNHELD = [
    ({"type": "array", "items": TEXT, "uniqueItems": True}, "`uniqueItems`", ["a", "b"], [1]),
    (TEXT | {"pattern": "^[ab]+(?<!b)$"}, "`pattern`", "aba", "c"),
    ({"oneOf": [having("", "a"), having("", "b")]}, "`oneOf`.*use `anyOf`", {"a": True}, {"a": 1}),
    (WHOLE | {"not": {"multipleOf": 2}}, "`not`", 3, "a"),
    (TEXT | {"oneOf": [{"format": "ipv4"}, {"format": "ipv6"}]}, "`oneOf`", "1.2.3.4", "a"),
    ({"type": "object", "minProperties": 2}, "`minProperties`", {"a": 1, "b": 2}, {"a": 1}),
    ({"type": "object", "patternProperties": {"a": FLAG, "b": FLAG}}, "`patternP", {"a": True}, 1),
    (TEXT | {"$ref": "other.json"}, r"`\$ref`.*not inside the schema", "a", 1),
    (WHOLE | {"multipleOf": 2, "minimum": 10**19}, "`multipleOf`", 10**19, 10**19 - 2),
    ({"type": "number", "multipleOf": 0.123456789012}, "`multipleOf`", 1, "a"),
]


@pytest.mark.parametrize(("member", "cause", "good", "bad"), UNHELD, ids=[x[1] for x in UNHELD])
def test_a_rule_that_no_grammar_holds_is_named_if_strict_and_else_left_out(
    member, cause, good, bad
):
    schema = {"type": "object", "properties": {"m": member, "n": FLAG}, "required": ["m", "n"]}
    with pytest.raises(SchemaError, match=f"^{cause}") as refusal:
        grammar_of(schema)
    assert " at #/properties/m " in str(refusal.value)
    grammar = grammar_of(schema, strict=False)
    assert allows(grammar, json.dumps({"m": good, "n": True}))
    assert not allows(grammar, json.dumps({"m": bad, "n": True}))
    assert not allows(grammar, json.dumps({"m": good, "n": 1}))


@pytest.mark.slow
@pytest.mark.parametrize("choices", [12, 30])
def test_a_tool_that_is_too_involved_still_keeps_its_keys(choices):
    either = [{"anyOf": [having([f"k{n}"], []), having([], [f"k{n}"])]} for n in range(choices)]
    grammar = grammar_of(having("a") | {"properties": {"a": {"allOf": either}}}, strict=False)
    assert allows(grammar, '{"a": {}}')
    assert allows(grammar, '{"a": {"k0": "only the top level is held"}}')
    assert not allows(grammar, "{}")


NAMES = st.sampled_from("abc")
LEAVES = [True, False, FLAG, TEXT, WHOLE, {"minimum": 1}, {"exclusiveMaximum": 2}, {"const": "a"}]
LEAVES += [{"enum": [1, "b", None, [True]]}, {"pattern": "^a"}, {"maxLength": 1}, {"minItems": 1}]
LEAVES += [{"minProperties": 1}, {"maxProperties": 1}, {"uniqueItems": True}, {"multipleOf": 2}]


def compound(inner):
    several, names = st.lists(inner, min_size=1, max_size=3), st.lists(NAMES, unique=True)
    singles = ["additionalProperties", "propertyNames", "unevaluatedProperties", "items"]
    keywords = dict.fromkeys([*singles, "contains", "not", "if", "then", "else"], inner)
    keywords |= dict.fromkeys(["allOf", "anyOf", "oneOf", "prefixItems"], several)
    keywords |= dict.fromkeys(["properties", "dependentSchemas"], st.dictionaries(NAMES, inner))
    keywords |= {"patternProperties": st.dictionaries(st.sampled_from(["^a", ".*"]), inner)}
    keywords |= {"required": names, "type": st.sampled_from(["object", "array", "string"])}
    entries = st.one_of(st.tuples(st.just(key), value) for key, value in keywords.items())
    return st.lists(entries, min_size=1, max_size=4).map(dict)


@settings(max_examples=200)
@given(st.recursive(st.sampled_from(LEAVES), compound, max_leaves=10))
def test_whatever_a_strict_grammar_allows_is_valid(member):
    schema = {"allOf": [member]}
    with contextlib.suppress(SchemaError):
        for text in random_texts(grammar_of(schema), 15):
            assert is_valid(schema, text), text


KEYWORDS = [
    *("$ref", "$defs", "$id", "$schema", "allOf", "oneOf", "enum", "format", "maxLength", "not"),
    *("pattern", "properties", "patternProperties", "propertyNames", "required", "type", "items"),
    *("dependencies", "minimum", "exclusiveMinimum", "multipleOf", "contains", "minContains"),
]


@settings(max_examples=200)
@given(
    st.recursive(
        st.sampled_from([None, True, 1, -1.5, 10**400, "a", "(", "#", "#/allOf/0", "http://["]),
        lambda inner: (
            st.lists(inner, max_size=2)
            | st.dictionaries(st.sampled_from(KEYWORDS), inner, max_size=3)
        ),
    ),
    st.booleans(),
)
def test_a_malformed_schema_compiles_or_is_refused_in_words(member, strict):
    with contextlib.suppress(SchemaError):
        assert not grammar_of({"allOf": [member, {}]}, strict).is_error()
