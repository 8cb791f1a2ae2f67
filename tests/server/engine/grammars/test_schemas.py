"""Schemas as pydantic and zod write them, through a server."""

import enum
import json
import uuid
from pathlib import Path
from typing import Annotated, Literal

import jsonschema
import pydantic
import pytest
from openai import OpenAI

from pipit_client import Client, InvalidRequest
from pipit_server.engine.grammars.schemas.scalars import ENFORCED_FORMATS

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
    body = {"model": "tiny", "prompt": "a", "n": count, "max_tokens": 1000, "seed": 1}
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
        set[Colour],
        Annotated[int, pydantic.Field(ge=-(2**63), le=2**63 - 1)],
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
        (having("a", "b", required=[], anyOf=[{"required": ["b"]}]), ["ab", "b", "ba"]),
    ],
)
def test_an_object_gets_just_the_keys_that_its_schemas_name(server, schema, keys):
    assert sorted({"".join(value) for value in sample(server, schema, count=64)}) == keys


def test_a_schema_may_ask_for_more_keys(server):
    values = sample(server, having("a", additionalProperties=FLAG))
    assert max(map(len, values)) > 1


def test_the_formats_that_are_kept_can_be_enforced(server):
    formats = [{"type": "string", "format": name} for name in ENFORCED_FORMATS]
    how = {"model": "tiny", "prompt": "a", "max_tokens": 1}
    assert server.generate(json_schema={"anyOf": formats}, **how)["text"].startswith('"')


@pytest.mark.parametrize("transport", ["rest", "grpc"])
def test_only_a_strict_tool_is_refused_for_what_no_grammar_holds(server, transport):
    class Tagging(pydantic.BaseModel):
        tags: set[Annotated[str, pydantic.Field(max_length=8)]] = pydantic.Field(max_length=2)
        colour: Colour

    def call(**strict):
        tool = {"name": "tag", "parameters": Tagging.model_json_schema(), **strict}
        how = {"model": "smol", "tool_choice": "required", "temperature": 0, "max_tokens": 80}
        with Client(server.url if transport == "rest" else f"grpc://{server.grpc_address}") as c:
            chat = [{"role": "user", "content": "Tag this: a red apple"}]
            return c.chat(chat, tools=[{"function": tool}], **how).tool_calls[0]

    Tagging.model_validate_json(call().arguments)
    with pytest.raises(InvalidRequest, match="the tool tag: `uniqueItems` at #/properties/tags"):
        call(strict=True)


@pytest.mark.parametrize(
    "members",
    [
        {"text": {"const": "a bé." * 20_000}},
        {f"k{n}": {"type": "number", "minimum": -n / 7, "maximum": n + 0.5} for n in range(1000)},
    ],
    ids=["a long constant", "many ranges"],
)
def test_a_large_schema_compiles_within_the_limits(server, members):
    schema = {"type": "object", "properties": members, "required": list(members)}
    reply = server.generate(model="tiny", prompt="a", json_schema=schema, max_tokens=1)
    assert reply["text"].startswith("{")


def test_an_object_may_have_many_forms_with_many_optional_keys(server):
    keys = [f"key{n}" for n in range(60)]
    needs = {key: [keys[at + 30]] for at, key in enumerate(keys[:7])}
    assert sample(server, having(*keys, required=[], dependentRequired=needs), count=2)
