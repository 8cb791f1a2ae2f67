"""Schemas as pydantic and zod write them, and what rewriting them for generation may change."""

import enum
import json
import uuid
from pathlib import Path
from typing import Annotated, Literal

import jsonschema
import pydantic
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from openai import OpenAI

from pipit_server.engine.grammars.schemas import ENFORCED_FORMATS, enforceable
from tests.support.servers import Refused

FLAG = {"type": "boolean"}
END_OF_STRING = {"1": 10}  # GPT-2's quote, or random weights would go on for ever


class Colour(enum.StrEnum):
    RED = "red"
    BLUE = "blue"


class Pet(pydantic.BaseModel):
    tame: bool
    friend: "Pet | None" = None


class Toy(pydantic.BaseModel):
    format: Colour  # a property that has a keyword's name


def sample(server, schema, count=12):
    """What random weights make of it. They take any liberty that the grammar leaves them."""
    body = {"model": "tiny", "prompt": "a", "n": count, "max_tokens": 400, "seed": 1}
    body |= {"json_schema": schema, "logit_bias": END_OF_STRING}
    replies = server.post("/v1/completions", body)["choices"]
    values = [json.loads(reply["text"]) for reply in replies]
    for value in values:
        jsonschema.validate(value, schema)
    return values


def having(*names, **rest):
    return {"type": "object", "properties": dict.fromkeys(names, FLAG), "required": [*names]} | rest


@pytest.mark.parametrize(
    "kind",
    [
        pydantic.UUID4,
        pydantic.UUID1,
        Path,
        pydantic.SecretStr,
        bytes,
        dict[Literal["x", "y"], bool],
        dict[Literal["x"], Toy],
        dict[Colour, bool],
        dict[uuid.UUID, bool],
        dict[Annotated[str, pydantic.Field(pattern="^[a-c]$")], bool],
        dict[Annotated[str, pydantic.Field(min_length=1, max_length=2)], bool],
        Pet | Toy,
        tuple[Toy, Pet],
    ],
    ids=lambda kind: str(kind)[:60],
)
def test_pydantic_reads_every_reply_to_its_schema_and_finds_no_extra_key(server, kind):
    model = pydantic.create_model("Reply", value=kind)
    for value in sample(server, model.model_json_schema()):
        model.model_validate_json(json.dumps(value), extra="forbid")


def test_the_openai_client_parses_into_a_pydantic_model(server):
    class Ticket(pydantic.BaseModel):
        id: pydantic.UUID4
        colour: Colour

    with OpenAI(base_url=f"{server.url}/v1", api_key="unused") as client:
        reply = client.chat.completions.parse(
            model="smol",
            messages=[{"role": "user", "content": "A ticket"}],
            response_format=Ticket,
            temperature=0,
        )
    assert reply.choices[0].message.parsed.id.version == 4


def test_a_record_as_zod_writes_it_has_keys_of_its_own(server):
    record = {"type": "object", "propertyNames": {"type": "string"}, "additionalProperties": FLAG}
    assert any(sample(server, record))


@pytest.mark.parametrize(
    ("schema", "keys"),
    [
        (having("a", "b"), ["ab"]),
        (having("a") | {"required": ["a", "b"], "allOf": [{"properties": {"b": FLAG}}]}, ["ab"]),
        ({"allOf": [{"$ref": "#/$defs/a"}, having("b")], "$defs": {"a": having("a")}}, ["ab"]),
        ({"$ref": "#/x/a~1b", **having("b"), "x": {"a/b": having("a")}}, ["ab"]),
        ({"anyOf": [having("a"), having("b")]}, ["a", "b"]),
        (having("a", "b", required=[], anyOf=[{"required": ["b"]}]), ["ab", "b"]),
    ],
)
def test_an_object_gets_just_the_keys_that_its_schemas_name(server, schema, keys):
    assert sorted({"".join(value) for value in sample(server, schema, count=64)}) == keys


def test_a_schema_may_ask_for_more_keys(server):
    values = sample(server, having("a", additionalProperties=FLAG))
    assert max(map(len, values)) > 1


def test_a_member_that_two_schemas_describe_gets_the_keys_of_both():
    parts = [{"properties": {"m": having(name)}} for name in "ab"]
    closed = json.loads(enforceable(json.dumps({"allOf": parts}))[1])
    jsonschema.validate({"m": {"a": True, "b": True}}, closed)


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        ({"oneOf": [having("a", "b"), having("b")]}, "oneOf"),  # the first fits both
        ({"propertyNames": {"format": "date"}}, "propertyNames"),
    ],
)
def test_what_cannot_be_enforced_is_still_refused(server, schema, cause):
    with pytest.raises(Refused, match=f"400.*{cause}"):
        server.generate(model="tiny", prompt="a", json_schema=schema)


def test_the_formats_that_are_kept_can_be_enforced(server):
    formats = [{"type": "string", "format": name} for name in ENFORCED_FORMATS]
    how = {"model": "tiny", "prompt": "a", "max_tokens": 1}
    assert server.generate(json_schema={"anyOf": formats}, **how)["text"].startswith('"')


NAMES = st.sampled_from("abc")
VALUES = st.recursive(st.booleans(), lambda inner: st.dictionaries(NAMES, inner), max_leaves=5)
KEY_RULES = st.sampled_from([{}, {"enum": ["a", "b"]}, {"pattern": "^c"}, {"minLength": 2}])
SCHEMAS = st.recursive(
    st.sampled_from([{}, FLAG]),
    lambda inner: st.fixed_dictionaries(
        {},
        optional={
            "properties": st.dictionaries(NAMES, inner),
            "required": st.lists(NAMES, unique=True, max_size=1),
            "additionalProperties": inner,
            "propertyNames": KEY_RULES,
            "allOf": st.lists(inner, min_size=1, max_size=2),
            "anyOf": st.lists(inner, min_size=1, max_size=2),
        },
    ),
    max_leaves=6,
)


@settings(max_examples=150)
@given(SCHEMAS, st.lists(VALUES, min_size=4, max_size=4))
def test_rewriting_keeps_the_meaning_and_closing_only_narrows_it(schema, values):
    versions = [schema, *map(json.loads, enforceable(json.dumps(schema)))]
    for value in values:
        fits = [jsonschema.Draft202012Validator(each).is_valid(value) for each in versions]
        assert fits[0] == fits[1] >= fits[2]


@settings(max_examples=100)
@given(
    st.recursive(
        st.sampled_from([None, True, 1, "a", "#", "#/allOf/0", "#/properties/x/y"]),
        lambda inner: (
            st.lists(inner, max_size=2)
            | st.dictionaries(
                st.sampled_from(
                    [
                        *("$ref", "$defs", "allOf", "enum", "format", "maxLength", "pattern"),
                        *("properties", "patternProperties", "propertyNames", "required", "type"),
                    ]
                ),
                inner,
                max_size=4,
            )
        ),
    )
)
def test_a_malformed_schema_is_passed_on_to_be_refused_by_name(member):
    closed = json.loads(enforceable(json.dumps({"allOf": [member, having("a")]}))[1])
    assert closed["allOf"][1] == having("a")
