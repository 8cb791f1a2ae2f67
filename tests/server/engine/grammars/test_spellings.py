"""A grammar allows a JSON text just if its value fits, however the text spells that value."""

import json
import random
from decimal import Decimal
from itertools import combinations, permutations, product

import jsonschema
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from llguidance import LLMatcher

from pipit_server.engine.grammars.matchers import _from_calls
from pipit_server.engine.grammars.protocol import CallGrammar
from tests.server.engine.grammars.test_schema_grammars import (
    BYTES,
    DRAFT_4,
    TEXT,
    WHOLE,
    allows,
    grammar_of,
    having,
    is_valid,
)

LETTERS = 'aZ0 /\\"\n\x01\x7fóÿĀЖ京\ud7ff\ue000\uffff\U00010000\U0001f426\U0010ffff'
WORDS = st.text(LETTERS, max_size=4)


def spell(value, rng):
    if isinstance(value, dict):
        members = (f"{spell(key, rng)}: {spell(inner, rng)}" for key, inner in value.items())
        return f"{{{', '.join(members)}}}"
    if isinstance(value, list):
        return f"[{', '.join(spell(item, rng) for item in value)}]"
    if isinstance(value, str):
        return '"' + "".join(spell_letter(letter, rng) for letter in value) + '"'
    return spell_number(value, rng) if type(value) in (int, float) else json.dumps(value)


def spell_letter(letter, rng):
    digits = letter.encode("utf-16-be").hex(" ", 2).split()
    cased = ("".join(rng.choice([each, each.upper()]) for each in unit) for unit in digits)
    ways = [json.dumps(letter, ensure_ascii=False)[1:-1], "".join(f"\\u{unit}" for unit in cased)]
    return rng.choice(ways + ["\\/"] * (letter == "/"))


def spell_number(number, rng):
    """Before the exponent of a whole number, only zeros may follow the point."""
    value = Decimal(repr(number)).normalize()
    if value == value.to_integral_value():
        exponent = rng.randint(0, value.as_tuple().exponent)
    else:
        exponent = rng.choice([0, value.adjusted(), value.adjusted() + rng.randint(-4, 4)])
    text, zeros = f"{value.scaleb(-exponent):f}", "0" * rng.randrange(3)
    text += zeros if "." in text or not zeros else f".{zeros}"
    if exponent or rng.random() < 0.2:
        text += rng.choice("eE") + format(exponent, rng.choice(["d", "+d", "+03d"]))
    return text


def assert_allows_just_the_valid(schema, values, rng, times=3):
    grammar = grammar_of(schema)
    for value in values:
        for text in (spell(value, rng) for _ in range(times)):
            assert allows(grammar, text) == is_valid(schema, text), (schema, text)


PATTERNS = ["ó", "^[^a]+$", "^[ó-Ж/]{1,2}$", r"^\S\s", "^a|京$", r"(^\\)|(\d$)", "^.?$", '"']
PATTERNS += ["^[\U00010000-\U0001f426]", r"^[\u00f3\x01]*$", r"[^\D1]", "^(?:a|/)*?Z", "^$"]
NUMBERS = [-1200, -2.5, -1, -0.003, 0, 1e-7, 3e-5, 0.1, 0.25, 1, 1.05, 9.99, 10, 99.5, 100, 10**9]
SCALARS = st.one_of(
    st.lists(WORDS | st.sampled_from([*NUMBERS, None]), min_size=1).map(lambda v: {"enum": v}),
    st.fixed_dictionaries(
        {"type": st.just("string")},
        optional={"pattern": st.sampled_from(PATTERNS), "maxLength": st.integers(2, 3)},
    ),
    st.sampled_from([True, WHOLE, TEXT | {"minLength": 2}, {"minimum": 0.1}, {"maximum": 1}]),
)


def containers(inner):
    members = st.dictionaries(WORDS, inner, max_size=3)
    return inner.map(lambda item: {"type": "array", "items": item}) | st.builds(
        lambda named, other: {"type": "object", "properties": named, "additionalProperties": other},
        members,
        inner | st.just(False),
    )


def near(schema, rng):
    """A value with the schema's shape, whose scalars may or may not fit."""
    schema = {} if isinstance(schema, bool) else schema
    word = "".join(rng.choices(LETTERS, k=rng.randrange(4)))
    if "items" in schema:
        return [near(schema["items"], rng) for _ in range(rng.randrange(3))]
    if (named := schema.get("properties")) is not None:
        keys = [*named, word]
        keys = rng.sample(keys, rng.randint(0, len(keys)))
        return {key: near(named.get(key, schema["additionalProperties"]), rng) for key in keys}
    usual = schema.get("enum") or ([word] if schema.get("type") == "string" else NUMBERS)
    return rng.choice(usual if rng.random() < 0.9 else [word, *NUMBERS])


@settings(max_examples=60)
@given(st.recursive(SCALARS, containers, max_leaves=5), st.integers())
def test_a_text_is_allowed_just_if_it_fits(member, seed):
    rng = random.Random(seed)
    assert_allows_just_the_valid({"allOf": [member]}, [near(member, rng) for _ in range(12)], rng)


@pytest.mark.parametrize("pattern", PATTERNS)
def test_a_pattern_is_matched_against_the_value_of_a_string_or_key(pattern):
    rng, words = random.Random(0), ["", *LETTERS, *map("".join, product(LETTERS, repeat=2))]
    words = [word for word in words if not word.endswith("\n")]  # Python's `$` matches before it
    assert_allows_just_the_valid(TEXT | {"pattern": pattern}, words, rng, times=1)
    keys = {"type": "object", "patternProperties": {pattern: WHOLE}, "additionalProperties": TEXT}
    assert_allows_just_the_valid(keys, [{key: rng.choice([1, ""])} for key in words], rng, times=1)


@pytest.mark.parametrize("kind", ["number", "integer"])
def test_a_range_is_held_however_a_number_is_written(kind):
    rng = random.Random(0)
    for ends in rng.sample(list(combinations(NUMBERS, 2)), 40):
        names = (rng.choice([f"m{end}", f"exclusiveM{end}"]) for end in ("inimum", "aximum"))
        schema = {"type": [kind, "null"], **dict(zip(names, ends, strict=True))}
        assert_allows_just_the_valid(schema, NUMBERS, rng, times=4)


def test_the_bounds_of_a_float32_and_of_a_64_bit_integer_are_exact():
    rng, most = random.Random(0), 2**63 - 1
    assert_allows_just_the_valid({"type": "number", "maximum": 3.4e38}, [6e23, 4e38], rng)
    assert_allows_just_the_valid(WHOLE | {"maximum": most}, [most, most + 1], rng)


@pytest.mark.parametrize(
    ("name", "good", "bad"),
    [
        ("uri", "https://example.org/a", "https://example.org/ó"),
        ("email", "o'brien@example.org", "a@b@example.org"),
        ("date", "2024-02-29", "2023-02-29"),
    ],
)
def test_a_format_is_held_under_escapes(name, good, bad):
    grammar, rng = grammar_of(TEXT | {"format": name}), random.Random(0)
    assert all(allows(grammar, spell(good, rng)) for _ in range(5))
    assert not any(allows(grammar, spell(bad, rng)) for _ in range(5))


@pytest.mark.parametrize(
    "text",
    [r'"\ud83d"', r'"\udc26\ud83d"', r'"\u00g0"', r'"\x41"', '"\n"', "01", "1.", "1e", "[1,  2]"],
)
def test_what_is_not_well_formed_is_forbidden(text):
    assert not allows(grammar_of({}), text)


def test_a_fraction_cannot_begin_an_integer():
    """Or a model that wants 2.5 would have to go on to 2.5e1."""
    assert grammar_of(WHOLE).try_consume_tokens(list(b"2.5")) == 2
    assert not allows(grammar_of(WHOLE | DRAFT_4), "2.0")


def test_a_pattern_with_rare_syntax_is_still_held():
    grammar = grammar_of(TEXT | {"pattern": "(?i)^ab$"})
    assert [allows(grammar, text) for text in ('"aB"', '"ac"')] == [True, False]


@pytest.mark.parametrize("is_open", [False, True])
def test_a_calls_keys_come_in_any_order_and_an_answers_required_ones_in_the_schemas(is_open):
    schema = having("ac", "bd", additionalProperties=is_open)
    calls = CallGrammar({"f": schema}, [], [], [], None, [], None)
    call, answer = LLMatcher(BYTES, _from_calls(calls), log_level=0), grammar_of(schema)
    for keys in (each for count in range(6) for each in permutations("abcdx", count)):
        value, order = dict.fromkeys(keys, True), "".join(keys)
        fits = jsonschema.Draft202012Validator(schema).is_valid(value)
        fits = fits and {"a", "c"} <= set(order.partition("x")[0])
        assert allows(call, f"f{json.dumps(value)}") == fits, keys
        assert allows(answer, json.dumps(value)) == (fits and order.find("a") < order.find("c"))
    assert not allows(call, 'f{"a": true, "c": true, "\\u0061": true}')
