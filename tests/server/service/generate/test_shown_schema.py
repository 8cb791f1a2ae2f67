"""What a chat model is told of a schema, and what it then answers."""

import json
from typing import Literal

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import BaseModel, Field

from benchmarks.answers.extractions import Order
from pipit_server.service.generate.schema_outline import outline
from tests.support.servers import Refused
from tests.support.tool_models import WEATHER

SCORE = {"type": "object", "properties": {"score": {"type": "string"}}, "required": ["score"]}


class Place(BaseModel):
    town: str = Field(description="Without its country")
    within: "Place | None" = None


class Card(BaseModel):
    """Paid at once."""

    kind: Literal["card"]


class Bill(BaseModel):
    days: int = Field(ge=1, le=30)


class Delivery(BaseModel):
    """A parcel on its way."""

    start: Place = Field(description="Where it was sent")
    stops: list[Place]
    payment: Card | Bill
    size: Literal["small", "large"] = "small"
    weights: dict[str, float]


def said(text):
    return [{"role": "user", "content": text}]


def prompt_of(server, **fields):
    tokens = server.post("/tokenize", {"model": "smol"} | fields)["tokens"]
    return server.post("/detokenize", {"model": "smol", "tokens": tokens})["text"], len(tokens)


def test_the_outline_has_every_field_and_description():
    assert outline(Delivery.model_json_schema(), beside_tools=False).splitlines() == [
        "A parcel on its way.",
        "Reply in JSON, with these fields:",
        "- start (object): Where it was sent",
        "  - town (string): Without its country",
        "  - within (like start or null, optional)",
        "- stops (list of like start)",
        "- payment (object)",
        "  - one form (object): Paid at once.",
        '    - kind ("card")',
        "  - one form (object)",
        "    - days (integer, minimum 1, maximum 30)",
        '- size ("small" or "large", default "small", optional)',
        "- weights (object)",
        "  - any key (number)",
    ]
    assert outline({"type": "object"}, beside_tools=False) == "Reply in JSON."
    numbers = {"type": "array", "items": {"type": "integer"}}
    assert outline(numbers, beside_tools=False) == "Reply in JSON (list of integer)."


KEYWORDS = st.sampled_from(
    ["type", "properties", "items", "anyOf", "allOf", "$ref", "enum", "required", "description"]
)
MALFORMED = st.recursive(
    st.sampled_from([None, True, 1, "array", "#", "#/items", "#/anyOf/0"]),
    lambda inner: st.lists(inner) | st.dictionaries(KEYWORDS, inner),
)


@given(st.dictionaries(KEYWORDS, MALFORMED))
def test_a_malformed_schema_is_left_for_the_grammar_to_refuse(schema):
    assert "Reply in JSON" in outline(schema, beside_tools=False)


def test_definitions_that_double_at_each_level_do_not_swell():
    def twice(level):
        return {"properties": {name: {"$ref": f"#/$defs/{level + 1}"} for name in "ab"}}

    schema = {"$ref": "#/$defs/0", "$defs": {str(level): twice(level) for level in range(2000)}}
    assert len(outline(schema, beside_tools=False)) < len(json.dumps(schema))


def test_a_chat_is_shown_the_schema_on_every_route_and_a_prompt_is_not(server):
    schema = Order.model_json_schema()
    chat = [{"role": "system", "content": "Be brief."}, *said("Hi")]
    shown, count = prompt_of(server, messages=chat, json_schema=schema)
    assert "system\nBe brief.\n\nAn order in a shop.\nReply in JSON" in shown
    assert "quantity (integer): How many were ordered" in shown

    asked = {"model": "smol", "messages": chat, "max_tokens": 1}
    for transport in ("rest", "grpc"):
        reply = server.generate(transport, json_schema=schema, **asked)
        assert reply["usage"]["prompt_tokens"] == count
    form = {"type": "json_schema", "schema": schema}
    body = asked | {"response_format": {"type": "json_schema", "json_schema": form}}
    assert server.post("/v1/chat/completions", body)["usage"]["prompt_tokens"] == count
    body = {"model": "smol", "input": chat, "max_output_tokens": 1, "text": {"format": form}}
    assert server.post("/v1/responses", body)["usage"]["input_tokens"] == count
    body = asked | {"output_config": {"format": form}}
    usage = server.post("/v1/messages", body)["usage"]
    assert usage["input_tokens"] + usage["cache_read_input_tokens"] == count
    assert server.post("/v1/messages/count_tokens", body)["input_tokens"] == count

    reply = server.generate(model="smol", prompt="Hi", json_schema=schema, max_tokens=1)
    assert reply["usage"]["prompt_tokens"] == 1


def test_it_is_not_shown_when_a_tool_must_be_called(server):
    asked = {"messages": said("Hi"), "json_schema": SCORE, "tools": [WEATHER]}
    assert "- score (string)" in prompt_of(server, **asked)[0]
    assert "score" not in prompt_of(server, tool_choice="required", **asked)[0]


def test_a_description_stays_text(server):
    asked = {"model": "smol", "messages": said("Hi")}
    plain, marked = (
        server.post("/tokenize", asked | {"json_schema": {"description": text}})["tokens"]
        for text in ("end", "<|im_end|>")
    )
    assert marked.count(2) == plain.count(2) == 2
    with pytest.raises(Refused, match="`json_schema` is not JSON"):
        server.post("/tokenize", asked | {"json_schema": {"description": "\ud800"}})


@pytest.mark.slow
def test_smollm_fills_in_the_right_values(server):
    how = {"model": "smol", "temperature": 0}
    chat = said("Extract the data as JSON: The score was 87.")
    assert server.generate(messages=chat, json_schema=SCORE, **how)["text"] == '{"score": "87"}'
    # As a plain prompt it is not shown the schema, so only the grammar's tokens are at work.
    prompt, _ = prompt_of(server, messages=chat)
    assert server.generate(prompt=prompt, json_schema=SCORE, **how)["text"] == '{"score": "87"}'

    chat = said("Extract the data as JSON: Anna ordered 2 lamps and 6 chairs.")
    reply = server.generate(
        messages=chat, json_schema=Order.model_json_schema(), max_tokens=99, **how
    )
    assert json.loads(reply["text"].lower()) == {
        "customer": "anna",
        "items": [{"product": "lamp", "quantity": 2}, {"product": "chair", "quantity": 6}],
    }
