"""Schemas, patterns and choices."""

import json
import re

import jsonschema
import pytest

from tests.support.servers import TRANSPORTS, Refused, wait_until

WORD = {"type": "string", "maxLength": 8}
AGE = {"type": "integer", "minimum": 0, "maximum": 120}
CONTROLS = "".join(map(chr, [*range(0x20), 0x7F, 0x85, 0x2028]))


def record(**properties):
    return {"type": "object", "properties": properties, "additionalProperties": False} | {
        "required": list(properties)
    }


def chain_of_arrays(length):
    links = {
        str(n): {"type": "array", "items": {"$ref": f"#/$defs/{n + 1}"}} for n in range(length)
    }
    return {"$ref": "#/$defs/0", "$defs": links | {str(length): WORD}}


SCHEMAS = [
    record(name=WORD, age=AGE),
    {"type": "array", "items": WORD, "minItems": 1, "maxItems": 3},
    {"enum": ["r\u00f6d", "gr\u00f6n", 3, None]},
    record(ok={"type": "boolean"}, note={"anyOf": [WORD, {"type": "null"}]}),
    record(code={"type": "string", "pattern": "^[A-Z]{2}-[0-9]{3}$"}),
    record(day={"type": "string", "format": "date"}),
    record(a={"$ref": "#/$defs/pet"}) | {"$defs": {"pet": record(kind={"const": "bird"}, age=AGE)}},
    {"type": "array", "prefixItems": [AGE, WORD], "items": False, "minItems": 2},
    record(x=AGE, y=AGE) | {"required": ["y"]},
    {"type": "array", "items": {"type": "array", "items": AGE, "maxItems": 2}, "maxItems": 2},
]


@pytest.mark.slow
@pytest.mark.parametrize("number", range(len(SCHEMAS)))
def test_200_sampled_replies_from_gpt2_stop_and_validate(server, number):
    prompts = [f"Record {n} as JSON:" for n in range(20)]
    how = {"json_schema": SCHEMAS[number], "max_tokens": 200, "seed": number}
    for reply in server.generate(prompts=prompts, **how)["results"]:
        assert reply["finish_reason"] == "stop"
        jsonschema.validate(json.loads(reply["text"]), SCHEMAS[number])


@pytest.mark.parametrize("transport", TRANSPORTS)
def test_each_kind_on_each_transport(server, transport):
    def text(**constraint):
        reply = server.generate(transport, model="tiny", prompt="a", seed=1, **constraint)
        assert reply["finish_reason"] == "stop"
        return reply["text"]

    assert re.fullmatch(r"\d{3}/[a-f]{2}", text(regex=r"[0-9]{3}/[a-f]{2}"))
    jsonschema.validate(json.loads(text(json_schema=SCHEMAS[0])), SCHEMAS[0])
    for only in ('a.*"b\\/\n', "\U0001f426 |", "<|endoftext|>", CONTROLS):
        assert text(allowed_texts=[only]) == only


@pytest.mark.parametrize("transport", TRANSPORTS)
@pytest.mark.parametrize(
    ("field", "value", "cause"),
    [
        ("regex", "([", "unclosed"),
        ("json_schema", {"type": "array", "uniqueItems": True}, "uniqueItems"),
        ("json_schema", {"type": "integer", "minimum": 2, "maximum": 1}, "minimum"),
        ("json_schema", {"$ref": "file:///schema.json"}, "schema.json"),
        ("json_schema", {"const": "\ud800"}, "surrogate"),
        ("json_schema", chain_of_arrays(2000), "nested too deeply"),
        ("allowed_texts", ["x" * 1000] * 300, "the limit is 262,144"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_grammar_gets_a_400_that_says_why(server, transport, field, value, cause):
    with pytest.raises(Refused, match=f"(?s)invalid_request: `{field}`.*{cause}") as raised:
        server.generate(transport, model="tiny", prompt="a", **{field: value})
    assert raised.value.status != 200


@pytest.mark.slow
@pytest.mark.parametrize("count", [10_000, 100_000])
def test_a_pattern_that_swells_is_refused_at_the_limit(server, count):
    with pytest.raises(Refused, match=r"400.*`regex` cannot be used.*limit of (128 MiB|5 s)"):
        server.generate(model="tiny", prompts=["a"] * 8, regex="a?" * count)


def test_compiling_ends_with_its_request(server):
    server.generate(model="tiny", prompt="a", regex="a")  # so that the launcher is up
    with pytest.raises(Refused, match="deadline_exceeded"):
        server.generate(model="tiny", prompt="a", regex="a?" * 10_000, timeout=0.05)
    wait_until(lambda: not any(launcher.children() for launcher in server.worker.children()))


def test_a_reply_that_must_fit_is_not_cut_at_the_default_length(server):
    reply = server.generate(model="tiny", prompt="a", regex="(a,){50}")
    assert reply["text"] == "a," * 50
    assert reply["usage"]["completion_tokens"] > 64
